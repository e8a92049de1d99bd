"""A run on fake tensors. They all live on the CPU, which stands in for every GPU that the program names."""

from __future__ import annotations

import contextlib
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import _torch_internals
from ._faults import needs_data

_GPU = re.compile(r"cuda(:\d+)?")


def fake_run() -> contextlib.AbstractContextManager[None]:
    """Surrounds the whole run."""
    return _torch_internals.gpu_stand_ins(_on_cpu)


@contextlib.contextmanager
def fake_rank() -> Iterator[None]:
    """Surrounds the program of one rank."""
    with _torch_internals.FakeTensors(), _FakeFunctions():
        yield


class _FakeFunctions(TorchFunctionMode):
    """Handles what torch decides before any operator runs: devices, and conversions to Python's types."""

    inherited = True  # by the threads that a rank starts

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return _on_cpu(func(*args, **kwargs))
        if func is torch.Tensor.cuda:
            _on_cpu("cuda")
            return args[0]
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.__format__ and args[0].dim() == 0 and args[1]:
            return format(args[0].item(), args[1])
        if func is torch.Tensor.__bool__ and args[0].is_floating_point():
            if (value := args[0].item()) != value and _torch_internals.any_is_fake(args):
                raise needs_data("a value", sys._getframe())
        if func in (torch.Tensor.numpy, torch.Tensor.__array__) and _torch_internals.any_is_fake(args):
            raise needs_data("an array", sys._getframe())
        if "device" in kwargs:
            kwargs = {**kwargs, "device": _on_cpu(kwargs["device"])}
        elif len(args) > 1 and (func is torch.Tensor.to or func is torch._C._nn._parse_to):
            args = (args[0], _on_cpu(args[1]), *args[2:])
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)


def _on_cpu(device: Any) -> Any:
    """The CPU, spelled as ``device`` is, if that names a GPU. Otherwise ``device``."""
    if (type(device) is int and device >= 0) or (isinstance(device, str) and _GPU.fullmatch(device)):
        return "cpu"
    if isinstance(device, torch.device) and device.type == "cuda":
        return torch.device("cpu")
    return device
