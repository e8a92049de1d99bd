"""Runs the kernels on one rank's tensors. Nothing here knows about ranks or autograd.

A kernel has one reduction and any number of maps. The inputs of a pass share one shape and may have any
strides. A *row* is what is left when `dims` are reduced. `row_data` are tensors with one entry for each
row, and `options` are numbers; the kernel's header says what they mean.
"""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect._backend import build, eager, native, operators, shortcuts
from vcollect._backend.kernels import KERNELS, Options, RowData, Tensors, state_dtype
from vcollect._backend.layout import result_shape
from vcollect._backend.selection import backend_name
from vcollect._tracing import needs_dispatcher

__all__ = [
    "KERNELS",
    "backend_name",
    "map",
    "merge",
    "read_all",
    "reduce",
    "result_shape",
    "shortcuts",
    "state_dtype",
]


def reduce(
    kernel: str,
    inputs: tuple[torch.Tensor, ...],
    dims: tuple[int, ...],
    *,
    row_data: RowData = (),
    options: Options = (),
    dtype: torch.dtype | None = None,
    keep_state: bool = False,
    brief: bool = False,
    to_sum: bool = False,
) -> tuple[Any, Any]:
    """Reads the inputs once, and returns `(value, state)`.

    The finished value is [*rows], or [values, *rows] for a kernel with several; it is None unless `dtype` is
    given. The state is [*rows, fields]; it is None unless `keep_state` is set. With `brief` it has
    only the kernel's `brief_fields`. With `to_sum`, the value may be [values, fewer] with the same sums.
    """
    if needs_dispatcher(_with_row_data(inputs, row_data)):
        return operators.reduce(kernel, inputs, dims, row_data, options, dtype, keep_state, brief)
    return eager.reduce(kernel, inputs, dims, row_data, options, dtype, keep_state, brief, to_sum)


def merge(
    kernel: str,
    states: torch.Tensor,
    inputs: Tensors,
    *,
    options: Options = (),
    dtype: torch.dtype | None = None,
) -> tuple[Any, torch.Tensor]:
    """Merges states [parts, *rows, fields] in a fixed order, and returns `(value, state)` as `reduce` does.

    The dtypes of `inputs` choose the library, so that a merge builds none of its own.
    """
    run = operators.merge if needs_dispatcher((states,)) else eager.merge
    value, state = run(kernel, states, tuple(x.dtype for x in inputs), options, dtype)
    assert state is not None
    return value, state


def map(
    kernel: str,
    name: str,
    inputs: tuple[torch.Tensor, ...],
    dtypes: Sequence[torch.dtype | None],
    dims: tuple[int, ...],
    *,
    row_data: RowData = (),
    options: Options = (),
    width: int | None = None,
    overwrite: bool = False,
) -> list[Any]:
    """Runs the map `name`, and returns its outputs in `dtypes`. One whose dtype is None is not computed.

    With `width`, only that much of each last dimension is read, and the rest of each output is 0. With
    `overwrite`, an output may take the memory of the input in its position, which has its dtype.
    """
    if needs_dispatcher(_with_row_data(inputs, row_data)):
        return operators.map(kernel, name, inputs, dtypes, dims, row_data, options, width)
    return eager.map(kernel, name, inputs, dtypes, dims, row_data, options, width, overwrite)


def read_all(tensor: torch.Tensor) -> None:
    """Reads a freshly allocated tensor once and computes nothing: the limit for any reduction."""
    floats = tensor.view(-1).view(torch.float32)
    library = build.load("read_all", (torch.float32,), floats.device)
    native.flat_plan(library, floats).run((floats,), (), (), floats.new_empty(()))


def _with_row_data(inputs: Tensors, row_data: RowData) -> tuple[torch.Tensor, ...]:
    return (*inputs, *[data for data in row_data if data is not None])
