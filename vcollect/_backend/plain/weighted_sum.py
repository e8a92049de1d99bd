"""The twin of kernels/states/weighted_sum.h."""

import torch

from vcollect._backend.kernels import Options, Tensors

from .max_sum import weigh, weights
from .sum import finish, merge

__all__ = ["finish", "local_state", "merge", "terms"]


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return merge(terms(inputs, row_data, options), options)


def terms(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    x, log_weight, top, total = inputs
    return [weigh(torch.where(total == 0, 0.0, weights(log_weight, top, options[0]) / total), x)]
