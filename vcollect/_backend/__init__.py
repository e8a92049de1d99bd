"""Runs passes on one rank's tensors. Nothing here knows about ranks or autograd.

A request (`Reduction` or `Map`) names a pass and what is wanted of it. The inputs of a pass share one shape
and may have any strides. Its parameters go by the names that its header in kernels/passes/ gives them.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vcollect import _build
from vcollect._backend import eager, native, operators, plans, selection
from vcollect._backend import stored_graphs as stored_graphs  # it registers operators
from vcollect._backend.layout import result_shape
from vcollect._backend.native.catalog import all_units, backend_name, has_own_products, probe_unit
from vcollect._backend.native.cuda import accumulate, product
from vcollect._backend.native.cuda.folded import Factors
from vcollect._backend.native.cuda.product import Layer
from vcollect._backend.native.cuda.product_tiles import properties as gpu_properties
from vcollect._backend.native.read_all import read_all
from vcollect._backend.passes import Params, Tensors, saved_fields, state_dtype
from vcollect._backend.plain.totals import average, totals_of
from vcollect._backend.requests import Map, Reduction, Results
from vcollect._tracing import needs_dispatcher

__all__ = [
    "Factors",
    "Layer",
    "Map",
    "Params",
    "Planned",
    "Reduction",
    "Results",
    "Tensors",
    "accumulate",
    "all_units",
    "average",
    "backend_name",
    "forget",
    "gpu_properties",
    "has_own_products",
    "merge",
    "plan",
    "plan_by_address",
    "plans",
    "probe_unit",
    "product",
    "read_all",
    "result_shape",
    "run",
    "run_into",
    "saved_fields",
    "state_dtype",
    "totals_of",
]


def run(request: Reduction | Map, inputs: Tensors, params: Params) -> Any:
    """Runs a pass. A reduction returns its `Results` by name, and a map the list of its outputs."""
    if needs_dispatcher((*inputs, *params.values())):
        return operators.run(request, inputs, params)
    return eager.run(request, inputs, params)


def run_into(request: Map, x: torch.Tensor, params: Params, output: torch.Tensor) -> None:
    """A map of one input, into an output that does not overlap it. Both are contiguous."""
    if needs_dispatcher((x, output, *params.values())) or output.data_ptr() % plans.ALIGNMENT:
        (found,) = run(request, (x,), params)
    else:
        (found,) = eager.run(request, (x,), params, (output,))
        if found.data_ptr() == output.data_ptr():
            return
    output.copy_(found)


def merge(
    name: str,
    states: torch.Tensor,
    params: Params,
    results: tuple[str, ...],
    dtype: torch.dtype | None = None,
) -> Results:
    """Merges states [parts, *rows, fields] of the reduction `name`, in a fixed order."""
    request = Reduction(name, (0, states.ndim - 1), results, dtype, merges=True)
    return run(request, (states.contiguous(),), params)


class Planned(NamedTuple):
    """A request that an operation keeps in its own plan."""

    request: Reduction | Map
    run: Callable[[Tensors, Params], Any]
    """It takes the inputs, and the parameters that are not among the plan's constants."""


def plan(request: Reduction | Map, inputs: Tensors | None, constants: Params) -> Planned:
    """Plans a request for untraced calls whose inputs have the `plans.key_of` these, or for None, for any.

    The former have to give, as parameters, only ordinary tensors that are readable and contiguous.
    """
    found = None if inputs is None else native.plan(request, inputs, constants)
    return Planned(request, functools.partial(_run_with, request, constants) if found is None else found.run)


def plan_by_address(
    request: Map, inputs: Tensors, constants: Params, params: Params
) -> Callable[[Sequence[int]], list[torch.Tensor | None]] | None:
    """As `plan`, for a caller that has the addresses at hand, or None if no native kernel serves it.

    The addresses are those of the inputs, and then of tensors like the `params`, in their order.
    """
    found = native.plan(request, inputs, constants)
    if not isinstance(found, native.MapPlan):
        return None
    found.check({**constants, **params})
    return found.by_address(params)


def _run_with(request: Reduction | Map, constants: Params, inputs: Tensors, params: Params) -> Any:
    return run(request, inputs, {**constants, **params})


def forget() -> None:
    """Drops every plan and loaded kernel, so that the next call builds or finds its own again."""
    plans.forget()
    selection.forget()
    _build.forget()
