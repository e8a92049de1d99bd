"""The twin of kernels/states/centred_dot.h."""

from vcollect._backend.kernels import Options, Tensors

from .sum import finish, merge

__all__ = ["finish", "local_state", "merge"]


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    x, g, centre = inputs
    return merge([g * (x - centre)], options)
