"""The private torch API that the backend needs. The public routes cost more than a whole small call."""

import torch
from torch.autograd import forward_ad

_DENSE = (torch.Tensor, torch.nn.Parameter)

if torch.backends.cuda.is_built():
    cuda_device = torch._C._cuda_getDevice
    cuda_stream = torch._C._cuda_getCurrentRawStream
    # Memory from torch's allocator, on the current device, without the cost of a tensor.
    cuda_allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    cuda_free = torch._C._cuda_cudaCachingAllocator_raw_delete


def needs_dispatcher(tensors: tuple[torch.Tensor, ...]) -> bool:
    """Whether a tracer, a mode or a tensor's own type has to see the call, which raw pointers would hide."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return True
    if torch._C._are_functorch_transforms_active():
        return True
    for tensor in tensors:  # noqa: SIM110 (a generator would double the cost)
        if type(tensor) not in _DENSE or tensor.is_neg() or tensor._is_zerotensor():
            return True
    return False


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a graph is being recorded, or the tensor has no values, so that nothing may branch on them."""
    if torch.compiler.is_compiling() or type(tensor) is not torch.Tensor or torch._C._is_tracing():
        return True
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY) is not None


def in_forward_ad() -> bool:
    """Whether a tensor may carry a tangent, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0
