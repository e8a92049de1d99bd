"""The counters that tell a kernel's blocks which of them is last (kernels/cuda/last_block.cuh).

They are the only state between calls. A kernel needs them at 0 and leaves them so. The kernels of one stream
never overlap, so each stream has one set, and no launch is spent on clearing it.
"""

import torch

from vcollect._backend import driver
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda.grids import MOST_GROUPS

CAPACITY = 3 * MOST_GROUPS
_PER_THREAD_STREAM = 2  # a handle that means another stream on each thread

_of_stream: dict[tuple[int, int], int] = {}


def zeroed(count: int, device: int, stream: int) -> tuple[int, torch.Tensor | None]:
    """The address of counters for a kernel on `stream`, and the tensor that holds them if they are new."""
    # A graph may be replayed on any stream, so it gets its own, and clears them on each replay.
    if torch_private.cuda_is_capturing() or stream == _PER_THREAD_STREAM:
        own = torch.zeros(count, dtype=torch.int32, device=torch.device("cuda", device))
        return own.data_ptr(), own
    address = _of_stream.get((device, stream))
    if address is None:
        # Not from torch's allocator, which would take them from a graph's pool during its warm-up.
        address = _of_stream[device, stream] = driver.allocate_zeros(CAPACITY, device, stream)
    return address, None
