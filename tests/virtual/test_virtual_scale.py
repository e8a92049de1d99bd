"""What a rank costs, and what a run leaves behind. These count things; benchmarks/virtual_ranks.py times."""

import ctypes
import gc

import pytest
import torch
import torch.distributed as dist

from vcollect.virtual import run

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
