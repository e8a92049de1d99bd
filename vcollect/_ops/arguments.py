"""Checks of single arguments. An error names the argument, what it was and what is expected."""

from collections.abc import Sequence

import numpy as np
import torch

FLOAT_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_FLOAT_NAMES = "float32, bfloat16, float16 or float64"


def tensor(name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{name} is {type(value).__name__}; expected a tensor")
    if value.layout is not torch.strided or value.is_nested:
        raise TypeError(f"{name} is a sparse or nested tensor; expected a dense one")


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


def flag(name: str, value: object) -> None:
    if value is not True and value is not False:
        raise TypeError(f"{name} is {value!r}; expected True or False")


def choice(name: str, value: object, choices: tuple[str, ...]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} is {value!r}; expected one of {', '.join([repr(c) for c in choices])}")


def dim(value: int, ndim: int) -> int:
    """A dimension, counted from the front."""
    if type(value) is not int and not isinstance(value, np.integer):
        raise TypeError(f"dim is {type(value).__name__}; expected an int")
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
