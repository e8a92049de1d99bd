"""The memory that a stream's kernels share, which is the only device state between calls.

It begins with the counters that tell a kernel's blocks which of them is last (kernels/cuda/last_block.cuh). A
kernel needs them at 0 and leaves them so, and the kernels of one stream never overlap. So no launch is spent
on clearing them. The rest is scratch for small calls, which saves those an allocation.
"""

from vcollect._backend import driver
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda.grids import MOST_GROUPS

COUNTERS = 2 * MOST_GROUPS  # for a merge or the lowest level of a sum tree, and for the levels above
SCRATCH_OFFSET = 4 * COUNTERS
SCRATCH_BYTES = (64 << 10) - SCRATCH_OFFSET

_MOST_STREAMS = 256
_DEFAULT_STREAMS = (0, 1)  # two handles of the one stream that is never destroyed
_PER_THREAD_STREAM = 2  # a handle that means another stream on each thread

_addresses: dict[tuple[int, int], int] = {}


def of_stream(device: int, stream: int) -> int:
    """The address of the current stream's workspace, or 0 if a call has to bring its own.

    A graph has none, since it may be replayed on any stream.
    """
    if torch_private.cuda_is_capturing() or stream == _PER_THREAD_STREAM:
        return 0
    key = device, -1 if stream in _DEFAULT_STREAMS else driver.stream_id(stream)
    address = _addresses.get(key, 0)
    if not address and len(_addresses) < _MOST_STREAMS:
        # Not from torch's allocator, which would take it from a graph's pool during its warm-up.
        address = _addresses[key] = driver.allocate_zeros(SCRATCH_OFFSET + SCRATCH_BYTES, device, stream)
    return address
