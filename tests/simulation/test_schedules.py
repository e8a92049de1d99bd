"""Seeded schedules repeat, change no correct result, and show programs that depend on the order of ranks."""

import sys

import pytest
import rank_programs
import torch
import torch.distributed as dist
from real_ranks import ROOT, run_launcher

from vcollect.virtual import Deadlock, run

SEEDS = range(8)


def order_of_turns(schedule):
    turns = []

    def fn():
        for _ in range(3):
            turns.append(dist.get_rank())
            dist.barrier()

    run(fn, 4, schedule=schedule)
    return tuple(turns)


def test_a_seed_repeats_its_order_and_seeds_differ():
    orders = [order_of_turns(seed) for seed in SEEDS]
    assert orders == [order_of_turns(seed) for seed in SEEDS]
    assert len(set(orders)) == len(SEEDS)
    assert order_of_turns(None) == (0, 1, 2, 3) * 3


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("name", ["gathers_and_scatters", "async_work_in_subgroups", "messages", "fsdp"])
def test_a_correct_program_gives_the_same_bits_under_any_schedule(name):
    program, args = getattr(rank_programs, name), ("cpu",) if name == "fsdp" else ()
    expected = run(program, 4, args)
    for seed in range(3):
        torch.testing.assert_close(run(program, 4, args, schedule=seed), expected, rtol=0, atol=0)


def failures(fn, size):
    """The errors under the seeds, after a run in rank order has passed."""
    run(fn, size, (None,))
    errors = {}
    for seed in SEEDS:
        try:
            run(fn, size, (seed,), schedule=seed)
        except (AssertionError, FileNotFoundError) as error:
            errors[seed] = error
    return errors


@pytest.mark.parametrize("with_barrier", [False, True])
def test_a_missing_barrier_before_a_checkpoint_is_read_is_found(with_barrier, tmp_path):
    def fn(seed):
        if dist.get_rank() == 0:
            torch.save(torch.ones(1), tmp_path / f"{seed}.pt")
        if with_barrier:
            dist.barrier()
        torch.load(tmp_path / f"{seed}.pt")

    errors = failures(fn, 2)
    assert bool(errors) != with_barrier
    for seed, error in errors.items():
        assert f"the ranks ran in the order of schedule={seed}" in error.__notes__


def test_a_dependence_on_the_order_of_senders_is_found():
    def fn(seed):
        x = torch.tensor(dist.get_rank())
        dist.barrier()
        if dist.get_rank():
            dist.send(x, 0)
        else:
            assert [dist.recv(x) for _ in range(2)] == [1, 2]

    assert 0 < len(failures(fn, 3)) < len(SEEDS)


def test_a_receive_draws_among_waiting_senders_and_keeps_the_order_of_each():
    def fn():
        rank, x = dist.get_rank(), torch.tensor(0)
        works = [dist.isend(torch.tensor(10 * rank + n), 0) for n in range(2) if rank]
        dist.barrier()
        for work in works:
            work.wait()
        return tuple(dist.recv(x) and x.item() for _ in range(4) if not rank)

    orders = {run(fn, 3, schedule=seed)[0] for seed in SEEDS}
    assert len(orders) > 2
    assert all(order.index(10) < order.index(11) and order.index(20) < order.index(21) for order in orders)


@pytest.mark.parametrize("seed", range(3))
def test_a_result_that_is_read_before_its_wait_is_not_there(seed):
    def fn():
        x = torch.ones(())
        work = dist.all_reduce(x, async_op=True)
        dist.barrier()
        early = x.item()
        work.wait()
        return early, x.item()

    assert run(fn, 2, schedule=seed) == [(1, 2)] * 2


def test_a_fault_names_the_seed():
    with pytest.raises(Deadlock) as raised:
        run(lambda: dist.get_rank() or dist.barrier(), 2, schedule=5)
    assert raised.value.__notes__ == ["the ranks ran in the order of schedule=5"]


@pytest.mark.parametrize(
    ("options", "error"),
    [
        ({"schedule": -1}, ValueError),
        ({"schedule": 1.5}, TypeError),
        ({"schedule": True}, TypeError),
        ({"kill": {2: 1}}, ValueError),
        ({"kill": {-1: 1}}, ValueError),
        ({"kill": {0: 0}}, ValueError),
        ({"kill": {0: "1"}}, TypeError),
        ({"kill": [0]}, TypeError),
        ({"fake": "yes"}, TypeError),
    ],
    ids=str,
)
def test_bad_options_raise_before_any_rank_starts(options, error):
    with pytest.raises(error, match=next(iter(options))):
        run(lambda: pytest.fail("a rank has started"), 2, **options)


RACY_TEST = """
import pytest, torch.distributed as dist

@pytest.mark.ranks(2)
def test_race(tmp_path):
    if dist.get_rank() == 0:
        (tmp_path / "saved").touch()
    assert (tmp_path / "saved").exists()

def test_unmarked():
    pass
"""


def test_pytest_runs_each_marked_test_under_several_schedules_and_repeats_one(pytest_output):
    several = pytest_output("--rank-schedules=6")
    failed = [
        seed for seed in range(6) if f"FAILED test_racy.py::test_race[schedule{seed}-2ranks]" in several
    ]
    assert 0 < len(failed) < 6
    assert f"{len(failed)} failed, {7 - len(failed)} passed" in several
    assert f"schedule={failed[0]}" in several
    assert "1 failed, 1 passed" in pytest_output(f"--rank-schedule={failed[0]}")
    assert "do not work with --real-ranks" in pytest_output("--rank-schedules=2", "--real-ranks")


@pytest.fixture
def pytest_output(tmp_path, monkeypatch):
    (tmp_path / "test_racy.py").write_text(RACY_TEST)
    monkeypatch.chdir(tmp_path)

    def session(*options):
        command = [sys.executable, "-m", "pytest", "-q", "-p", "pytest_vcollect", *options]
        done = run_launcher(command, env={"PYTHONPATH": str(ROOT), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"})
        return done.stdout + done.stderr

    return session
