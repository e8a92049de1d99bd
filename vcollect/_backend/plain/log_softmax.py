"""The twin of kernels/states/log_softmax.h."""

import torch

from vcollect._backend.kernels import Options, Tensors

from . import max_sum


def forward(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    top, total = max_sum.columns(row_data[0])
    return [(inputs[0] - top) - max_sum.normaliser(total).log()]


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    x, upstream = inputs
    top, total = max_sum.columns(row_data[0])
    factor = row_data[1].view(-1, 1) / max_sum.normaliser(total)
    return [torch.where(total == 0, 0.0, upstream - (x - top).exp() * factor)]
