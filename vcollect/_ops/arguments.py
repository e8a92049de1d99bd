"""Checks of single arguments. An error names the argument, what it was and what is expected."""

from collections.abc import Callable, Sequence

import numpy as np
import torch

from vcollect import _tracing

from .autograd import NO_TRANSFORMS

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FLOAT_NAMES = "float32, bfloat16, float16 or float64"


def is_dtensor(*values: object) -> bool:
    """Whether any is one. It goes by the attributes, since importing DTensor takes about a second."""
    for x in values:
        if type(x) is not torch.Tensor and isinstance(x, torch.Tensor) and hasattr(x, "placements"):
            return True
    return False


def tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a tensor")
    if is_dtensor(value):
        raise TypeError(
            f"{name} is a DTensor; expected an ordinary tensor here: its full_tensor() for the whole of it, "
            "or its to_local() for this rank's part alone"
        )
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")
    if _tracing.in_transform() and _tracing.is_batched(value):
        raise NotImplementedError(NO_TRANSFORMS)
    if _tracing.in_jit_trace():
        raise NotImplementedError(
            "vcollect does not support torch.jit.trace. Use torch.compile or torch.export"
        )


def floating(name: str, value: torch.Tensor) -> None:
    tensor(name, value)
    if value.dtype not in FLOAT_DTYPES:
        raise TypeError(f"{name} has dtype {value.dtype}; expected {_FLOAT_NAMES}")


def result_dtype(value: object) -> None:
    if value is not None and value not in FLOAT_DTYPES:
        raise TypeError(f"dtype is {value}; expected {_FLOAT_NAMES}")


def same_device(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    if value.device != other.device:
        raise ValueError(
            f"{name} is on {value.device} and {other_name} on {other.device}; expected one device"
        )


def vectors_of(name: str, value: torch.Tensor, other_name: str, other: torch.Tensor) -> None:
    """`value` has one vector for each element of `other`."""
    if value.ndim == 0 or value.shape[:-1] != other.shape:
        shapes = f"{name} has shape {tuple(value.shape)} and {other_name} {tuple(other.shape)}"
        raise ValueError(f"{shapes}; expected [..., D] and [...]")


def flag(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} is {value!r}; expected True or False")


def number(name: str, value: float, expected: str, allowed: Callable[[float], bool]) -> float:
    """A real number that is `allowed`, which `expected` puts in words."""
    if isinstance(value, bool) or not isinstance(
        value, (int, float, torch.SymInt, torch.SymFloat, np.number)
    ):
        raise TypeError(f"{name} is {type(value).__name__}; expected a number")
    if not allowed(value):
        raise ValueError(f"{name} is {value}; expected {expected}")
    return float(value)


def constant(value: float) -> float:
    """Makes torch.compile specialise on a kernel's option. Its operators cannot take a symbolic float."""
    return (
        torch.fx.experimental.symbolic_shapes.guard_scalar(value) if torch.compiler.is_compiling() else value
    )


def integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not isinstance(value, (int, torch.SymInt, np.integer)):
        raise TypeError(f"{name} is {type(value).__name__}; expected an int")
    return int(value) if isinstance(value, np.integer) else value


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join([repr(c) for c in choices])}")


def dim(value: int, ndim: int) -> int:
    """A dimension, counted from the front."""
    value = integer("dim", value)
    if not -ndim <= value < ndim:
        raise IndexError(f"dim is {value}, which is out of range for a tensor with {ndim} dimensions")
    return int(value) % ndim


def dims(value: int | Sequence[int], ndim: int) -> tuple[int, ...]:
    """One dimension or several, counted from the front and sorted."""
    if not isinstance(value, (tuple, list)):
        return (dim(value, ndim),)  # type: ignore[arg-type]
    found = sorted([dim(each, ndim) for each in value])
    if not found or len(set(found)) != len(found):
        raise ValueError(f"dim is {value}; expected at least one dimension, and none twice")
    return tuple(found)
