"""The memory that a stream's kernels share, which is the only state between calls.

It begins with the counters that tell a kernel's blocks which of them is last (kernels/cuda/last_block.cuh). A
kernel needs them at 0 and leaves them so, and the kernels of one stream never overlap. So no launch is spent
on clearing them. The rest is scratch for small calls, which saves those an allocation.
"""

from vcollect._backend import driver
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda.grids import MOST_GROUPS

COUNTERS = 3 * MOST_GROUPS
SCRATCH_OFFSET = 4 * COUNTERS
SCRATCH_BYTES = (64 << 10) - SCRATCH_OFFSET

_PER_THREAD_STREAM = 2  # a handle that means another stream on each thread

_addresses: dict[tuple[int, int], int] = {}


def of_stream(device: int, stream: int) -> int:
    """The address of the current stream's workspace, or 0 for a graph, which may replay on any stream."""
    if torch_private.cuda_is_capturing() or stream == _PER_THREAD_STREAM:
        return 0
    address = _addresses.get((device, stream))
    if address is None:
        # Not from torch's allocator, which would take it from a graph's pool during its warm-up.
        address = _addresses[device, stream] = driver.allocate_zeros(
            SCRATCH_OFFSET + SCRATCH_BYTES, device, stream
        )
    return address
