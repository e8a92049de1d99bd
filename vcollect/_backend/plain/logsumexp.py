"""The twin of kernels/states/logsumexp.h."""

from vcollect._backend.kernels import Options, Tensors
from vcollect._backend.plain import max_sum


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return max_sum.of(inputs[0])


def merge(fields: Tensors, options: Options) -> Tensors:
    return max_sum.merge(fields[0], fields[1])


def finish(fields: Tensors, options: Options) -> Tensors:
    top, total = fields
    return [top + total.log()]


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    state, upstream = row_data
    top, total = state.view(-1, 2, 1).unbind(1)
    return [(inputs[0] - top).exp() * max_sum.per_weight(upstream.view(-1, 1), total)]
