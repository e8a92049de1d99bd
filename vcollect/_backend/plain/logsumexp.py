"""The twin of kernels/states/logsumexp.h."""

import torch

from vcollect._backend.kernels import Options, Tensors

from . import max_sum


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return max_sum.merge(inputs[0], 1.0, options[0])


def merge(fields: Tensors, options: Options) -> Tensors:
    return max_sum.merge(fields[0], fields[1], options[0])


def finish(fields: Tensors, options: Options) -> Tensors:
    top, total = fields
    return [top + total.log2() / options[0]]


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    top, total = max_sum.columns(row_data[0])
    factor = torch.where(total == 0, 0.0, row_data[1].view(-1, 1) / total)
    return [max_sum.weights(inputs[0], top, options[0]) * factor]
