"""Where virtual ranks differ from processes. Each test backs a statement in docs/virtual-ranks.md."""

import signal
import threading
import time
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.tensor.debug import CommDebugMode

from vcollect import VirtualRankWarning
from vcollect.virtual import run, trace


def test_thread_locals_are_a_ranks_own_but_can_reach_a_later_run():
    local = threading.local()

    def fn():
        local.rank = dist.get_rank()
        dist.barrier()
        return local.rank

    assert run(fn, 2) == [0, 1]
    assert sorted(run(lambda: dist.barrier() or local.rank, 2)) == [0, 1]


def test_a_rank_cannot_set_a_signal_handler():
    with pytest.raises(ValueError, match="main thread"):
        run(signal.signal, 1, (signal.SIGUSR1, print))


def test_timeouts_of_groups_and_of_waits_are_ignored():
    def fn():
        group, x = dist.new_group(timeout=timedelta(milliseconds=1)), torch.ones(())
        time.sleep(0.01 * dist.get_rank())
        dist.all_reduce(x, group=group, async_op=True).wait(timedelta(milliseconds=1))
        return x.item()

    assert run(fn, 2) == [2, 2]


def test_the_name_nccl_does_not_rule_out_tags_or_any_source():
    def fn():
        group, x = dist.new_group(backend="nccl", timeout=timedelta(hours=1)), torch.tensor(dist.get_rank())
        if dist.get_rank() == 0:
            dist.recv(x, group=group, tag=7)
        else:
            dist.send(x, 0, group, tag=7)
        return dist.get_backend(group), x.item()

    assert run(fn, 2) == [("nccl", 1)] * 2


def test_comm_debug_mode_misses_the_plain_collectives_that_a_trace_counts():
    def fn():
        with CommDebugMode() as mode, trace() as record:
            dist.all_reduce(torch.ones(1))
            funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
        return mode.get_total_counts(), len(record)

    assert run(fn, 1) == [(1, 2)]


def test_a_backend_of_the_programs_own_is_not_called_and_that_is_reported():
    graphs = []

    def fn(backend):
        return torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(())).item()

    with warnings.catch_warnings():
        warnings.simplefilter("error", VirtualRankWarning)
        assert [run(fn, 1, (name,)) for name in ("eager", "aot_eager")] == [[1], [1]]
    with pytest.warns(VirtualRankWarning, match="own backend is never called") as caught:
        assert run(fn, 2, (lambda graph, inputs: graphs.append(graph),)) == [1, 1]
    assert (graphs, caught[0].filename) == ([], __file__)
