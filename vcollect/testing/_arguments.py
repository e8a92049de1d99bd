"""Checks the arguments that both assertions have, and what the two functions of a comparison return."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor


def check(
    functions: Mapping[str, object], inputs: Any, dims: Any, world_sizes: Any, rtol: Any, atol: Any
) -> list[int | None]:
    """Returns `dims`, counted from the front."""
    for name, fn in functions.items():
        if not callable(fn):
            raise TypeError(f"{name} is {type(fn).__name__}; expected a callable")
    for name, items in (("inputs", inputs), ("dims", dims), ("world_sizes", world_sizes)):
        if not isinstance(items, tuple | list | range):
            raise TypeError(f"{name} is {type(items).__name__}; expected a tuple or a list")
    if len(dims) != len(inputs):
        raise ValueError(f"dims has {len(dims)} entries; expected one for each of the {len(inputs)} inputs")
    if not world_sizes or not all(type(size) is int and size > 0 for size in world_sizes):
        raise ValueError(f"world_sizes is {world_sizes}; expected one or more positive ints")
    for name, tolerance in (("rtol", rtol), ("atol", atol)):
        if tolerance is not None and not (isinstance(tolerance, int | float) and tolerance >= 0):
            raise ValueError(f"{name} is {tolerance!r}; expected a number of at least 0, or None")
    for i, x in enumerate(inputs):
        if isinstance(x, Tensor) and x.is_complex():
            raise TypeError(f"input {i} is {x.dtype}; expected a real dtype, as from torch.view_as_real")
    return [_dim(f"dims[{i}]", dims[i], f"input {i}", x) for i, x in enumerate(inputs)]


def out_dims(out_dim: Any, results: Sequence[Tensor]) -> list[int | None]:
    dims = out_dim if isinstance(out_dim, tuple | list) else [out_dim] * len(results)
    if len(dims) != len(results):
        raise ValueError(
            f"out_dim has {len(dims)} entries; expected one for each of the {len(results)} results"
        )
    return [_dim("out_dim", dims[i], f"result {i} of reference_fn", x) for i, x in enumerate(results)]


def results(name: str, result: object) -> list[Tensor]:
    items: list[Any] = list(result) if isinstance(result, tuple | list) and result else [result]
    for x in items:
        if not isinstance(x, Tensor) or x.is_complex():
            kind = x.dtype if isinstance(x, Tensor) else type(x).__name__
            raise TypeError(f"{name} returned {kind}; expected a real tensor, or a tuple of them")
        if type(x) not in (Tensor, torch.nn.Parameter) and hasattr(x, "to_local"):
            raise TypeError(f"{name} returned a DTensor; expected its to_local() or full_tensor()")
    return items


def _dim(name: str, dim: object, what: str, x: object) -> int | None:
    if dim is None:
        return None
    if not isinstance(x, Tensor):
        raise TypeError(f"{name} is {dim!r}, but {what} is {type(x).__name__}; expected None")
    if type(dim) is not int or not -x.ndim <= dim < x.ndim:
        raise ValueError(f"{name} is {dim!r}; expected None or a dimension of {what}, of shape {[*x.shape]}")
    return dim % x.ndim
