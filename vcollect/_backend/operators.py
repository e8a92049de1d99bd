"""The passes as torch operators, for torch.compile and whatever else watches the dispatcher.

A schema has no optional results and no lists of optional dtypes. So an operator returns only the results that
were asked for, and dtypes cross as their positions in `_DTYPES`.
"""

from collections.abc import Iterable, Sequence

import torch

from vcollect._backend import eager
from vcollect._backend.kernels import NATIVE_DTYPES, Options, Reduced, RowData, Tensors, state_dtype
from vcollect._backend.layout import result_shape

_DTYPES = (None, *NATIVE_DTYPES, torch.float64)


def reduce(
    kernel: str,
    inputs: Tensors,
    dims: tuple[int, ...],
    row_data: RowData,
    options: Options,
    dtype: torch.dtype | None,
    keep_state: bool,
    brief: bool,
) -> Reduced:
    results = torch.ops.vcollect.reduce(
        kernel, list(inputs), list(dims), list(row_data), list(options), dtype, keep_state, brief
    )
    return None if dtype is None else results[0], results[-1] if keep_state else None


def merge(
    kernel: str,
    states: torch.Tensor,
    input_dtypes: tuple[torch.dtype, ...],
    options: Options,
    dtype: torch.dtype | None,
) -> Reduced:
    codes = [_DTYPES.index(input_dtype) for input_dtype in input_dtypes]
    results = torch.ops.vcollect.merge(kernel, states, codes, list(options), dtype)
    return None if dtype is None else results[0], results[-1]


def map(
    kernel: str,
    name: str,
    inputs: Tensors,
    dtypes: Sequence[torch.dtype | None],
    dims: tuple[int, ...],
    row_data: RowData,
    options: Options,
    width: int | None,
) -> list[torch.Tensor | None]:
    codes = [_DTYPES.index(dtype) for dtype in dtypes]
    results = list(
        torch.ops.vcollect.map(
            kernel, name, list(inputs), codes, list(dims), list(row_data), list(options), width
        )
    )
    return [None if dtype is None else results.pop(0) for dtype in dtypes]


def _present(results: Iterable[torch.Tensor | None]) -> list[torch.Tensor]:
    return [result for result in results if result is not None]


def _decode(codes: Sequence[int]) -> tuple:
    return tuple(_DTYPES[code] for code in codes)


def _reduce(
    kernel: str,
    inputs: Tensors,
    dims: Sequence[int],
    row_data: RowData,
    options: Options,
    dtype: torch.dtype | None,
    keep_state: bool,
    brief: bool = False,
) -> list[torch.Tensor]:
    return _present(eager.reduce(kernel, inputs, tuple(dims), row_data, options, dtype, keep_state, brief))


def _fake_reduce(
    kernel: str,
    inputs: Tensors,
    dims: Sequence[int],
    row_data: RowData,
    options: Options,
    dtype: torch.dtype | None,
    keep_state: bool,
    brief: bool = False,
) -> list[torch.Tensor]:
    state = state_dtype(*[x.dtype for x in inputs]) if keep_state else None
    return _present(
        eager.allocate(kernel, inputs[0], result_shape(inputs[0].shape, dims), dtype, state, brief)
    )


def _merge(
    kernel: str, states: torch.Tensor, codes: Sequence[int], options: Options, dtype: torch.dtype | None
) -> list[torch.Tensor]:
    return _present(eager.merge(kernel, states, _decode(codes), options, dtype))


def _fake_merge(
    kernel: str, states: torch.Tensor, codes: Sequence[int], options: Options, dtype: torch.dtype | None
) -> list[torch.Tensor]:
    return _present(eager.allocate(kernel, states, states.shape[1:-1], dtype, states.dtype))


def _map(
    kernel: str,
    name: str,
    inputs: Tensors,
    codes: Sequence[int],
    dims: Sequence[int],
    row_data: RowData,
    options: Options,
    width: int | None,
) -> list[torch.Tensor]:
    return _present(eager.map(kernel, name, inputs, _decode(codes), tuple(dims), row_data, options, width))


def _fake_map(
    kernel: str, name: str, inputs: Tensors, codes: Sequence[int], *_: object
) -> list[torch.Tensor]:
    return _present(eager.allocate_outputs(inputs, _decode(codes)))


_library = torch.library.Library("vcollect", "DEF")
for _schema, _real, _fake in (
    (
        "reduce(str kernel, Tensor[] inputs, int[] dims, Tensor?[] row_data, Scalar[] options,"
        " ScalarType? dtype, bool keep_state, bool brief=False)",
        _reduce,
        _fake_reduce,
    ),
    (
        "merge(str kernel, Tensor states, int[] input_dtypes, Scalar[] options, ScalarType? dtype)",
        _merge,
        _fake_merge,
    ),
    (
        "map(str kernel, str name, Tensor[] inputs, int[] dtypes, int[] dims, Tensor?[] row_data,"
        " Scalar[] options, SymInt? width)",
        _map,
        _fake_map,
    ),
):
    _name = _library.define(f"{_schema} -> Tensor[]", tags=(torch.Tag.needs_exact_strides,))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vcollect::{_name}", _fake, lib=_library)
