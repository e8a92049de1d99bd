"""Lets graphs load and run that `torch.export.save` stored while the operators had numbered slots.

Only `logsumexp`, `merge_states` and the terms of `kl_div` could be stored in that form. Their three operators
are translated here into today's requests, and nothing in vcollect calls them.
"""

from collections.abc import Sequence

import torch

from vcollect._backend import operators
from vcollect._backend.passes import Params
from vcollect._backend.requests import Map, Reduction

Tensors = list[torch.Tensor]


def _reduce(
    kernel: str,
    inputs: Tensors,
    dims: Sequence[int],
    row_data: object,
    options: Sequence[float],
    dtype: torch.dtype | None,
    keep_state: bool,
    _: bool = False,
) -> Tensors:
    request = Reduction(kernel, tuple(dims), _results(dtype, keep_state), dtype)
    return list(operators.run(request, tuple(inputs), _rate(kernel, options)).values())


def _merge(
    kernel: str,
    states: torch.Tensor,
    input_dtypes: object,
    options: Sequence[float],
    dtype: torch.dtype | None,
) -> Tensors:
    request = Reduction(kernel, (0, states.ndim - 1), _results(dtype, True), dtype, merges=True)
    return list(operators.run(request, (states.contiguous(),), _rate(kernel, options)).values())


def _map(
    kernel: str,
    name: str,
    inputs: Tensors,
    dtypes: Sequence[int],
    dims: Sequence[int],
    row_data: object,
    options: Sequence[float],
    width: int | None,
) -> Tensors:
    _require((kernel, name) == ("kl_div", "terms"), kernel)
    request = Map("kl_div.terms", tuple(dims), (operators.DTYPES[dtypes[0]],))
    return operators.run(request, tuple(inputs), {"log_input": options[0], "log_target": options[1]})


def _results(dtype: torch.dtype | None, keep_state: bool) -> tuple[str, ...]:
    return ("values",) * (dtype is not None) + ("state",) * keep_state


def _rate(kernel: str, options: Sequence[float]) -> Params:
    _require(kernel in ("logsumexp", "weighted_sum"), kernel)
    return {"rate": float(options[0]), "inverse_rate": 1 / options[0]}


def _require(is_known: bool, kernel: str) -> None:
    if not is_known:
        raise NotImplementedError(
            f"this graph holds {kernel} as an earlier vcollect traced it: trace it again"
        )


_library = torch.library.Library("vcollect", "FRAGMENT")
for _schema, _translate in (
    (
        "reduce(str kernel, Tensor[] inputs, int[] dims, Tensor?[] row_data, Scalar[] options,"
        " ScalarType? dtype, bool keep_state, bool brief=False)",
        _reduce,
    ),
    ("merge(str kernel, Tensor states, int[] input_dtypes, Scalar[] options, ScalarType? dtype)", _merge),
    (
        "map(str kernel, str name, Tensor[] inputs, int[] dtypes, int[] dims, Tensor?[] row_data,"
        " Scalar[] options, SymInt? width)",
        _map,
    ),
):
    _library.impl(_library.define(f"{_schema} -> Tensor[]"), _translate, "CompositeImplicitAutograd")
