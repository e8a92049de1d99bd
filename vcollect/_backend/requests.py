"""What a call asks of a pass, and the tensors that it gets back."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from vcollect._backend.layout import result_shape
from vcollect._backend.passes import PASSES, Tensors, state_dtype

Results = dict[str, torch.Tensor]

OF_ALL_ROWS = frozenset(("totals", "loss", "divisor"))
"""The results for which a loss is summed over its rows."""


class Reduction(NamedTuple):
    """Reads the inputs once, and gives something for each row: what is left when `dims` are reduced."""

    name: str
    dims: tuple[int, ...]
    results: tuple[str, ...]
    """The wanted fields of `Results` in kernels/job.h."""
    dtype: torch.dtype | None = None
    """That of "values", by default the state's."""
    transform: str | None = None
    merges: bool = False
    """Whether the one input holds states, as [parts, *rows, fields], and not elements."""


class Map(NamedTuple):
    """Writes one element of each output for each element of the inputs. `dims` tell it the rows."""

    name: str
    dims: tuple[int, ...]
    dtypes: tuple[torch.dtype | None, ...]
    """Those of the outputs. One whose dtype is None is not computed."""
    transform: str | None = None
    width: int | None = None
    """If given, only this much of each last dimension is read, and the rest of each output is 0."""
    overwrite: bool = False
    """Whether an output may take the memory of the input in its position, whose elements are as large."""


def result_types(request: Reduction, inputs: Tensors) -> dict[str, tuple[Sequence[int], torch.dtype]]:
    """The shape and dtype of each wanted result. One that the pass does not give is a KeyError."""
    spec, rows = PASSES[request.name], result_shape(inputs[0].shape, request.dims)
    dtype = state_dtype(*[x.dtype for x in inputs])
    every: dict[str, tuple[Sequence[int], torch.dtype]] = {
        "state": ((*rows, spec.state_fields), dtype),
        "values": (rows if spec.values == 1 else (spec.values, *rows), request.dtype or dtype),
    }
    if spec.saved_fields:
        every |= {"saved": ((*rows, spec.saved_fields), dtype), "row_status": (rows, dtype)}
    if spec.saved_fields and spec.values == 1:
        every |= {"totals": ((3,), torch.float64), "loss": ((), dtype), "divisor": ((), dtype)}
    return {name: every[name] for name in request.results}


def allocate_results(request: Reduction, inputs: Tensors) -> Results:
    types = result_types(request, inputs)
    return {name: inputs[0].new_empty(shape, dtype=dtype) for name, (shape, dtype) in types.items()}


def allocate_outputs(request: Map, inputs: Tensors) -> list[torch.Tensor | None]:
    """Each output lies in memory as the input in its position does, as a gradient should."""
    return [
        None
        if dtype is None
        else like.view(dtype)
        if request.overwrite
        else torch.empty_like(like, dtype=dtype)
        for like, dtype in zip(inputs, request.dtypes, strict=False)
    ]


def zero_padding(request: Map, outputs: Sequence[torch.Tensor | None]) -> None:
    for output in outputs:
        if output is not None:
            output[..., request.width :].zero_()
