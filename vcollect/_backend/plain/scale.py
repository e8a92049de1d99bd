"""The twin of kernels/states/scale.h."""

from vcollect._backend.kernels import Options, Tensors


def forward(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return [inputs[0] * row_data[0]]
