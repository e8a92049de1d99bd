"""The plain-torch backend, for float64, other devices, and machines with no compiler.

Each module here is the twin of a header in kernels/states/, with the same passes and the same state, so ranks
may differ in their backend. A twin sees its inputs as [rows, length] in the dtype of the state, and a state
as a sequence of fields. It has `local_state`, `merge` and `finish`, and a function for each map.
"""

import importlib
import math
from collections.abc import Sequence

import torch

from vcollect._backend.kernels import KERNELS, Options, RowData, Tensors, state_dtype
from vcollect._backend.layout import result_shape

_TWINS = {kernel: importlib.import_module(f"{__name__}.{kernel}") for kernel in KERNELS}


def local_state(
    kernel: str, inputs: Tensors, dims: tuple[int, ...], row_data: RowData, options: Options
) -> Tensors:
    """The fields of the inputs' state, each [rows]."""
    return list(_TWINS[kernel].local_state(_as_rows(inputs, dims), row_data, options))


def merge(kernel: str, states: torch.Tensor, options: Options) -> Tensors:
    """The fields, each [rows], of the merge of states [parts, *rows, fields]."""
    flat = states.view(len(states), states.shape[1:-1].numel(), states.shape[-1])
    return list(_TWINS[kernel].merge(flat.permute(2, 1, 0).contiguous().unbind(), options))


def finish(kernel: str, fields: Tensors, options: Options) -> list[torch.Tensor]:
    """The values of a state, each [rows]."""
    return list(_TWINS[kernel].finish(fields, options))


def map_into(
    kernel: str,
    name: str,
    inputs: Tensors,
    outputs: Sequence[torch.Tensor | None],
    dims: tuple[int, ...],
    row_data: RowData,
    options: Options,
) -> None:
    """Fills the outputs that are not None."""
    results = getattr(_TWINS[kernel], name)(_as_rows(inputs, dims), row_data, options)
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            reordered = _reduced_last(output, dims)
            reordered.copy_(result.reshape(reordered.shape))


def _reduced_last(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    return x.permute([dim for dim in range(x.ndim) if dim not in dims] + list(dims))


def _as_rows(inputs: Tensors, dims: tuple[int, ...]) -> list[torch.Tensor]:
    shape = inputs[0].shape
    rows, length = math.prod(result_shape(shape, dims)), math.prod(shape[dim] for dim in dims)
    dtype = state_dtype(*[x.dtype for x in inputs])
    # Contiguous, because torch sums pairwise only along a dense dimension.
    return [_reduced_last(x, dims).to(dtype).contiguous().view(rows, length) for x in inputs]
