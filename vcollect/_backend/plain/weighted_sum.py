"""The twin of kernels/states/weighted_sum.h."""

from vcollect._backend.kernels import Options, Tensors

from .max_sum import weigh
from .sum import finish, merge

__all__ = ["finish", "local_state", "merge", "terms"]


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return merge(terms(inputs, row_data, options), options)


def terms(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return [weigh(inputs[1], inputs[0])]
