"""The plain-torch backend, for float64, other devices, and machines that cannot build the kernels.

Each module here is the twin of a header in kernels/passes/, with the same parameters and the same state, so
ranks may differ in their backend. A twin sees its inputs as [rows, length] in the dtype of the state, and a
state as a sequence of fields. A reduction has `local_state`, `merge` and `finish`, a loss also `row_status`
and `save`, and each map is a function of its name.
"""

import importlib
import math
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import torch

from vcollect._backend.layout import result_shape
from vcollect._backend.passes import PASSES, Params, Tensors, is_gradient, state_dtype
from vcollect._backend.plain import totals, transforms
from vcollect._backend.plain.fields import Fields
from vcollect._backend.plain.loss import if_row_counts
from vcollect._backend.plain.max_sum import weigh
from vcollect._backend.requests import (
    OF_ALL_ROWS,
    Map,
    Reduction,
    Results,
    allocate_outputs,
    allocate_results,
    zero_padding,
)

_TWINS = {name: importlib.import_module(f"{__name__}.{name.partition('.')[0]}") for name in PASSES}


def run(request: Reduction | Map, inputs: Tensors, params: Params) -> Any:
    return (_run_map if isinstance(request, Map) else _run_reduction)(request, inputs, params)  # type: ignore[arg-type]


def _run_reduction(request: Reduction, inputs: Tensors, params: Params) -> Results:
    twin, named = _TWINS[request.name], SimpleNamespace(**params)
    if request.merges:
        (states,) = inputs
        flat = states.reshape(len(states), states.shape[1:-1].numel(), states.shape[-1])
        state = twin.merge(flat.permute(2, 1, 0).contiguous().unbind(), named)
    else:
        rows = _as_rows(inputs, request.dims)
        if request.transform is not None:
            rows = [x for x, _ in _transformed(request.transform, rows, named)]
        state = twin.local_state(rows, named)
    found, results = _finish(request, state, params), allocate_results(request, inputs)
    return {name: result.copy_(found[name].view(result.shape)) for name, result in results.items()}


def _finish(request: Reduction, state: Fields, params: Params) -> Results:
    """At least the wanted results, with the rows flattened."""
    twin, named = _TWINS[request.name], SimpleNamespace(**params)
    found = {"state": torch.stack(list(state), -1)}
    if request.results == ("state",):
        return found
    found["values"] = torch.stack(list(twin.finish(state, named)))
    if not PASSES[request.name].saved_fields:
        return found
    found["row_status"] = status = twin.row_status(state, named)
    (found["values"],) = if_row_counts(status, found["values"])
    found["saved"] = torch.stack(list(twin.save(state, status, named)), -1)
    if not OF_ALL_ROWS.isdisjoint(request.results):
        wide = torch.float64 if "totals" in request.results else status.dtype  # which not every device has
        found["totals"] = totals.totals_of(found["values"].to(wide), status.to(wide))
        found["loss"], found["divisor"] = totals.average(found["totals"], params)
    return found


def _run_map(request: Map, inputs: Tensors, params: Params) -> list[torch.Tensor | None]:
    outputs, named = allocate_outputs(request, inputs), SimpleNamespace(**params)
    rows = _as_rows([_without_padding(x, request) for x in inputs], request.dims)
    formula = getattr(_TWINS[request.name], request.name.partition(".")[2])
    if request.transform is None:
        results = formula(rows, named)
    else:
        transformed = _transformed(request.transform, rows, named)
        results = formula([x for x, _ in transformed], named)
        if is_gradient(request.name):
            results = [weigh(grad, slope) for grad, (_, slope) in zip(results, transformed, strict=False)]
    for output, result in zip(outputs, results, strict=True):
        if output is not None:
            reordered = _reduced_last(_without_padding(output, request), request.dims)
            reordered.copy_(result.reshape(reordered.shape))
    if request.width is not None:
        zero_padding(request, outputs)
    return outputs


def _transformed(
    name: str, inputs: Fields, params: SimpleNamespace
) -> list[tuple[torch.Tensor, torch.Tensor]]:
    return [getattr(transforms, name)(index, x, params) for index, x in enumerate(inputs)]


def _without_padding(x: torch.Tensor, request: Map) -> torch.Tensor:
    return x if request.width is None else x[..., : request.width]


def _reduced_last(x: torch.Tensor, dims: tuple[int, ...]) -> torch.Tensor:
    return x.permute([dim for dim in range(x.ndim) if dim not in dims] + list(dims))


def _as_rows(inputs: Sequence[torch.Tensor], dims: tuple[int, ...]) -> list[torch.Tensor]:
    shape = inputs[0].shape
    rows, length = math.prod(result_shape(shape, dims)), math.prod(shape[dim] for dim in dims)
    dtype = state_dtype(*[x.dtype for x in inputs])
    # Contiguous, because torch sums pairwise only along a dense dimension.
    return [_reduced_last(x, dims).to(dtype).contiguous().view(rows, length) for x in inputs]
