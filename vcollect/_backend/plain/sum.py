"""The twin of kernels/states/sum.h."""

from vcollect._backend.kernels import Options, Tensors


def merge(fields: Tensors, options: Options) -> Tensors:
    return [field.sum(-1) for field in fields]


def finish(fields: Tensors, options: Options) -> Tensors:
    return fields
