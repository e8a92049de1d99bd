"""The private torch API that the backend needs. The public routes cost more than a whole small call."""

import torch

if torch.backends.cuda.is_built():
    cuda_device = torch._C._cuda_getDevice
    cuda_stream = torch._C._cuda_getCurrentRawStream
    # Memory from torch's allocator, on the current device, without the cost of a tensor.
    cuda_allocate = torch._C._cuda_cudaCachingAllocator_raw_alloc
    cuda_free = torch._C._cuda_cudaCachingAllocator_raw_delete
