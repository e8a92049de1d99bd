"""What a rank costs, and what a run leaves behind. These count things; benchmarks/virtual_ranks.py times."""

import ctypes
import gc
import sys
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensorMode

from vcollect.virtual import _futex, _torch_internals, run

libc = ctypes.CDLL(None)


def small_test():
    dist.all_reduce(torch.ones(4))


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


@pytest.mark.skipif(not hasattr(libc, "mallinfo2"), reason="needs glibc 2.33")
def test_ranks_leave_nothing_on_the_native_heap():
    libc.mallinfo2.restype = Mallinfo

    def growth():
        before = libc.mallinfo2().counts[7]  # the bytes in use
        for _ in range(25):
            run(small_test, 8)
        gc.collect()
        return libc.mallinfo2().counts[7] - before

    # Caches fill in some rounds and empty in others, but a leak shows in most.
    assert sorted(growth() for _ in range(5))[2] < 25 * 8 * 32


def lines_run_by_ranks(world_size):
    lines = 0

    def count(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return count if frame.f_code.co_filename != dist.distributed_c10d.__file__ else None

    before = threading.gettrace()
    threading.settrace(count)
    try:
        run(small_test, world_size)
    finally:
        threading.settrace(before)
    return lines


def test_a_rank_runs_no_more_python_in_a_larger_world():
    """Apart from torch's own listing of a group's members, which a real rank makes too."""
    run(small_test, 2)  # fills caches
    assert lines_run_by_ranks(256) / 256 < 1.02 * lines_run_by_ranks(16) / 16


def test_ranks_share_the_members_of_a_group():
    def fn():
        tables = dist.distributed_c10d._world.pg_group_ranks
        return tables[dist.group.WORLD], tables[dist.new_group([0, 1, 2])], dist.group.WORLD.size()

    worlds, groups, sizes = zip(*run(fn, 3), strict=True)
    assert (worlds[0], groups[0], sizes) == ({0: 0, 1: 1, 2: 2}, {0: 0, 1: 1, 2: 2}, (3, 3, 3))
    assert len(set(map(id, worlds))) == len(set(map(id, groups))) == 1


@pytest.mark.skipif(sys.platform != "linux" or _futex.slots() < 0, reason="needs Linux 6.17")
def test_the_kernel_has_a_slot_for_each_waiting_rank():
    assert run(lambda: dist.barrier() or _futex.slots(), 300)[0] >= 300


def test_a_run_with_data_skips_the_checks_of_a_fake_run():
    def checks(fake):
        with (
            mock.patch.object(_torch_internals, "any_is_stale", wraps=_torch_internals.any_is_stale) as stale,
            mock.patch.object(_torch_internals, "may_write", wraps=_torch_internals.may_write) as write,
        ):
            run(lambda: dist.all_gather_object([None, None], 1), 2, fake=fake)
        return stale.call_count, write.call_count

    assert checks(fake=False) == (0, 0)
    assert min(checks(fake=True)) > 0


def test_a_run_with_data_still_takes_the_programs_own_fake_tensors():
    def fn():
        with FakeTensorMode():
            x = torch.ones(3)
            dist.all_reduce(x)
        return x.shape

    assert run(fn, 2) == [(3,), (3,)]
