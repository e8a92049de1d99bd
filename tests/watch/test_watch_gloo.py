"""The watcher on four real gloo ranks. A job runs many programs, and one test judges them all.

The job is not a fixture, since each of xdist's workers would then run it again. The parity programs
run watched in tests/virtual/test_virtual_parity.py.
"""

import contextlib
import json
import sys

import pytest
import torch
import torch.distributed as dist
from faulty_programs import DEADLOCKS, MISMATCHES, RETURNING_RANKS, SIZE
from real_ranks import TESTS, free_port, run_launcher
from watched_job import outcomes_of

import vcollect as vc
from vcollect.virtual import CollectiveMismatch, Deadlock


def test_each_fault_gets_the_report_of_virtual_ranks(tmp_path):
    outcomes = outcomes_of("faulty_programs", "PROGRAMS", tmp_path)
    for program, words in (MISMATCHES | DEADLOCKS).items():
        with pytest.raises(CollectiveMismatch if program in MISMATCHES else Deadlock) as virtual:
            vc.virtual.run(program, SIZE)
        report = str(virtual.value)
        assert words in report
        assert "faulty_programs.py:" in report
        for rank, outcome in enumerate(outcomes[program.__name__]):
            if rank not in RETURNING_RANKS.get(program, ()):
                assert (outcome.get("raised"), outcome.get("text")) == (virtual.typename, report), outcome


def test_correct_programs_raise_no_alarm_and_do_not_fill_the_store(tmp_path):
    outcomes = outcomes_of("sound_programs", "PROGRAMS", tmp_path)
    for name, ranks in outcomes.items():
        for outcome in ranks:
            assert "returned" in outcome, f"{name}: {outcome['traceback']}"
    logs = [outcome["returned"] for outcome in outcomes["a_slow_rank_and_a_suspected_deadlock"]]
    assert list(map(len, logs)) == [0, 0, 1, 0]
    for words in ["suspected deadlock", "rank 2: waits in recv(", "rank 3: waits in recv("]:
        assert words in logs[2][0]
    for outcome in outcomes["a_long_job"]:
        early, late = outcome["returned"]
        # Between the two there were 360 calls. A rank may have written its first status, or be in a call.
        assert late["keys"] <= early["keys"] + 3 * SIZE
        assert late["counts"] == early["counts"] != {}
        assert late["largest"] <= early["largest"] + 4  # the calls' numbers have more digits


def test_a_rank_that_is_killed_and_a_store_that_ends_with_rank_0():
    done = run_launcher([sys.executable, TESTS / "watch" / "own_processes.py", free_port(), free_port()])
    killed, returned = (json.loads(line) for line in done.stdout.splitlines())
    waits = "waits in all_reduce(shape=[1], dtype=float32, device=cpu, op=SUM) on group 0 (ranks 0, 1) at"
    assert killed[:2] == returned[:2] == ["Deadlock", "no rank can continue:"], done.stderr
    assert killed[2].startswith(f"  rank 0: {waits} {TESTS / 'watch' / 'own_processes.py'}:")
    assert killed[3] == "  rank 1: has ended"
    assert returned[2] == "  rank 0: returned"
    assert returned[3].startswith(f"  rank 1: {waits}")


def test_a_watch_leaves_torch_as_it_was():
    def patched():
        return vars(dist.Work)["wait"], dist.destroy_process_group, dist.distributed_c10d._update_default_pg

    def has_kernel():
        return torch._C._dispatch_has_kernel_for_dispatch_key("c10d::allreduce_", "BackendSelect")

    before = patched()
    with contextlib.suppress(KeyError), vc.testing.watch():
        assert has_kernel()
        raise KeyError
    assert not has_kernel()
    assert patched() == before


def test_a_watch_on_virtual_ranks_does_nothing():
    def program():
        with vc.testing.watch():
            dist.all_reduce(x := torch.ones(1))
        return x.item()

    assert vc.virtual.run(program, 2) == [2, 2]
