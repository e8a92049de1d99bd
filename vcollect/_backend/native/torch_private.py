"""The private torch API that the native backend needs. The public routes cost more than a small call."""

import torch

# These take a shape, strides and a dtype, and allocate on the current device without the dispatcher.
empty_cpu = torch._C._dynamo.guards._empty_strided_cpu  # type: ignore[attr-defined]
empty_cuda = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]

if torch.backends.cuda.is_built():
    cuda_device = torch._C._cuda_getDevice
    cuda_stream = torch._C._cuda_getCurrentRawStream
    cuda_is_capturing = torch._C._cuda_isCurrentStreamCapturing
