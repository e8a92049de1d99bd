"""Runs a pass on real tensors: natively where there is a plan for it, and otherwise in plain torch.

Every tensor passes through `memory` here, whether it comes straight from an operation or from torch's
dispatcher. The package's `reduce`, `merge` and `map` document the arguments.
"""

import ctypes
from collections.abc import Sequence

import torch

from vcollect._backend import memory, native, plain
from vcollect._backend.kernels import KERNELS, Options, Reduced, RowData, Tensors
from vcollect._backend.layout import result_shape
from vcollect._backend.selection import setting


def allocate(
    kernel: str,
    like: torch.Tensor,
    kept: Sequence[int],
    dtype: torch.dtype | None,
    state: torch.dtype | None,
    brief: bool = False,
) -> Reduced:
    """A reduction's value and state, each None if its dtype is."""
    spec = KERNELS[kernel]
    shape = kept if spec.values == 1 else (spec.values, *kept)
    return (
        None if dtype is None else like.new_empty(shape, dtype=dtype),
        None
        if state is None
        else like.new_empty((*kept, spec.brief_fields if brief else spec.fields), dtype=state),
    )


def allocate_outputs(
    inputs: Tensors, dtypes: Sequence[torch.dtype | None], overwrite: bool = False
) -> list[torch.Tensor | None]:
    """A map's outputs. Each lies in memory as the input in its position does, as a gradient should."""
    return [
        None if dtype is None else like if overwrite else torch.empty_like(like, dtype=dtype)
        for like, dtype in zip(inputs, dtypes, strict=False)
    ]


def reduce(
    kernel: str,
    inputs: Tensors,
    dims: tuple[int, ...],
    row_data: RowData,
    options: Options,
    dtype: torch.dtype | None,
    keep_state: bool,
    brief: bool,
    to_sum: bool = False,
) -> Reduced:
    inputs, row_data = memory.operands(inputs, row_data)
    first = inputs[0]
    plan = native.plan(kernel, "reduce", inputs, dims)
    if plan is None:
        fields = plain.local_state(kernel, inputs, dims, row_data, options)
        return _finish_plain(
            kernel, fields, result_shape(first.shape, dims), options, dtype, keep_state, brief
        )
    value, state = allocate(kernel, first, plan.kept, dtype, torch.float32 if keep_state else None, brief)
    partial_sums = ctypes.c_int64() if to_sum else None
    plan.run(inputs, row_data, options, value, state, partial_sums)
    if partial_sums and value is not None:
        value = value.as_strided((KERNELS[kernel].values, partial_sums.value), (partial_sums.value, 1))
    return value, state


def merge(
    kernel: str,
    states: torch.Tensor,
    input_dtypes: tuple[torch.dtype, ...],
    options: Options,
    dtype: torch.dtype | None,
) -> Reduced:
    states = memory.readable(states).contiguous()
    kept = states.shape[1:-1]
    plan = native.merge_plan(kernel, input_dtypes, states.device, setting(), len(states), kept.numel())
    if plan is None:
        return _finish_plain(kernel, plain.merge(kernel, states, options), kept, options, dtype, True)
    value, state = allocate(kernel, states, kept, dtype, torch.float32)
    plan.run((states,), (), options, value, state)
    return value, state


def map(
    kernel: str,
    name: str,
    inputs: Tensors,
    dtypes: Sequence[torch.dtype | None],
    dims: tuple[int, ...],
    row_data: RowData,
    options: Options,
    width: int | None,
    overwrite: bool = False,
) -> list[torch.Tensor | None]:
    inputs, row_data = memory.operands(inputs, row_data)
    results = outputs = allocate_outputs(inputs, dtypes, overwrite)
    if width is not None:
        for padded in results:
            if padded is not None:
                padded[..., width:].zero_()
        inputs, outputs = (
            [x[..., :width] for x in inputs],
            [y if y is None else y[..., :width] for y in results],
        )
    first = inputs[0]
    tensors = (*inputs, *outputs)
    plan = native.plan(kernel, name, [first if x is None else x for x in tensors], dims)
    if plan is None:
        plain.map_into(kernel, name, inputs, outputs, dims, row_data, options)
    elif first.numel():
        plan.run(tensors, row_data, options)
    return results


def _finish_plain(
    kernel: str,
    fields: Tensors,
    kept: Sequence[int],
    options: Options,
    dtype: torch.dtype | None,
    keep_state: bool,
    brief: bool = False,
) -> Reduced:
    value, state = allocate(kernel, fields[0], kept, dtype, fields[0].dtype if keep_state else None, brief)
    if value is not None:
        value.copy_(torch.stack(plain.finish(kernel, fields, options)).view(value.shape))
    if state is not None:
        state.copy_(torch.stack(list(fields[: state.shape[-1]]), -1).view(state.shape))
    return value, state
