"""The passes as torch operators, for torch.compile and whatever else watches the dispatcher.

A schema has no dicts. So the parameters cross as one list for each kind, beside a string of their names, and
an operator returns a list of only the results that were asked for.
"""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect._backend import eager
from vcollect._backend.passes import TYPE_NAMES, Params, Tensors
from vcollect._backend.requests import Map, Reduction, allocate_outputs, allocate_results

DTYPES = (None, *TYPE_NAMES, torch.float64)
"""A schema has no lists of optional dtypes either, so those cross as their positions here."""


def run(request: Reduction | Map, inputs: Tensors, params: Params) -> Any:
    common = request.name, list(inputs), list(request.dims), request.transform
    if isinstance(request, Reduction):
        wanted = " ".join(request.results), request.dtype, request.merges
        results = torch.ops.vcollect.run_reduction(*common, *wanted, *_flatten(params))
        return {name: results[index] for index, name in enumerate(request.results)}
    codes = [DTYPES.index(dtype) for dtype in request.dtypes]
    outputs = list(torch.ops.vcollect.run_map(*common, codes, request.width, *_flatten(params)))
    return [None if dtype is None else outputs.pop(0) for dtype in request.dtypes]


def _flatten(params: Params) -> tuple[str, list[torch.Tensor | None], list[int], list[float]]:
    tensors = {name: x for name, x in params.items() if x is None or isinstance(x, torch.Tensor)}
    floats = {name: x for name, x in params.items() if isinstance(x, float)}
    integers = {name: x + 0 for name, x in params.items() if name not in tensors and name not in floats}
    names = " ".join([*tensors, *integers, *floats])
    return names, list(tensors.values()), list(integers.values()), list(floats.values())


def _params(
    names: str, tensors: Sequence[object], integers: Sequence[int], floats: Sequence[float]
) -> Params:
    return dict(zip(names.split(), [*tensors, *integers, *floats], strict=True))


def _reduction(
    name: str,
    inputs: Sequence[torch.Tensor],
    dims: Sequence[int],
    transform: str | None,
    results: str,
    dtype: torch.dtype | None,
    merges: bool,
    *params: Any,
) -> tuple[Reduction, Tensors, Params]:
    request = Reduction(name, tuple(dims), tuple(results.split()), dtype, transform, merges)
    return request, tuple(inputs), _params(*params)


def _map(
    name: str,
    inputs: Sequence[torch.Tensor],
    dims: Sequence[int],
    transform: str | None,
    codes: Sequence[int],
    width: int | None,
    *params: Any,
) -> tuple[Map, Tensors, Params]:
    request = Map(name, tuple(dims), tuple(DTYPES[code] for code in codes), transform, width)
    return request, tuple(inputs), _params(*params)


def _run_reduction(*arguments: Any) -> list[torch.Tensor]:
    request, inputs, params = _reduction(*arguments)
    results = eager.run(request, inputs, params)
    return [results[name] for name in request.results]


def _fake_reduction(*arguments: Any) -> list[torch.Tensor]:
    return list(allocate_results(*_reduction(*arguments)[:2]).values())


def _run_map(*arguments: Any) -> list[torch.Tensor]:
    return [x for x in eager.run(*_map(*arguments)) if x is not None]


def _fake_map(*arguments: Any) -> list[torch.Tensor]:
    return [x for x in allocate_outputs(*_map(*arguments)[:2]) if x is not None]


_COMMON = "str name, Tensor[] inputs, int[] dims, str? transform"
_PARAMS = "str param_names, Tensor?[] tensors, SymInt[] integers, float[] floats"

_library = torch.library.Library("vcollect", "DEF")
for _name, _wanted, _real, _fake in (
    ("run_reduction", "str results, ScalarType? dtype, bool merges", _run_reduction, _fake_reduction),
    ("run_map", "int[] dtypes, SymInt? width", _run_map, _fake_map),
):
    _library.define(
        f"{_name}({_COMMON}, {_wanted}, {_PARAMS}) -> Tensor[]", tags=(torch.Tag.needs_exact_strides,)
    )
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vcollect::{_name}", _fake, lib=_library)
