"""Brings tensors that have data into a fake run."""

from __future__ import annotations

import copy
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch._subclasses import fake_tensor

from .fake import FakeTensors, has_no_value, running_mode
from .names import private
from .real_tensors import is_bookkeeping

T = TypeVar("T")


def fake_copy(value: T) -> T:
    """A deep copy, with fake tensors of the calling rank in place of all tensors."""
    mode = running_mode()
    assert mode is not None
    with private.utils._python_dispatch._disable_current_modes(), fake_tensor.FakeCopyMode(mode.torchs_mode):
        return copy.deepcopy(value)


def copy_of_real(tensor: torch.Tensor) -> torch.Tensor:
    """A copy for the calling rank, which stays real if it is of the kind that books are kept in."""
    mode = running_mode()
    if mode is not None and (not is_bookkeeping(tensor) or tensor.requires_grad or has_no_value(tensor)):
        return tensor.detach().clone().requires_grad_(tensor.requires_grad)
    with private.utils._python_dispatch._disable_current_modes():
        result = tensor.detach().clone().requires_grad_(tensor.requires_grad)
    if mode is not None:
        mode.real.adopt([result])
    return result


def loaded_as_fake(load: Callable[[], T]) -> T:
    """What ``load`` really reads, with fake tensors in place of all but single numbers and integers."""
    mode = running_mode()
    if mode is None:
        return load()
    with private.utils._python_dispatch._disable_current_modes():
        value = load()
        with _CopyOfLoaded(mode):
            return copy.deepcopy(value)


class _CopyOfLoaded(fake_tensor.FakeCopyMode):
    def __init__(self, mode: FakeTensors) -> None:
        super().__init__(mode.torchs_mode)
        self._real = mode.real

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and is_bookkeeping(args[0]) and not args[0].requires_grad:
            result = args[0].clone()
            self._real.adopt([result])
            return result
        return super().__torch_function__(func, types, args, kwargs)
