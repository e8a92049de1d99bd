"""A run on fake tensors. They all live on the CPU, which stands in for every GPU that the program names."""

from __future__ import annotations

import contextlib
import functools
import re
import sys
import threading
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import _torch_internals
from ._faults import needs_data

_GPU = re.compile(r"cuda(:\d+)?")


class FakeRun:
    """`surrounding` goes around the whole run, and `on_rank` around the program of each rank."""

    def __init__(self) -> None:
        self._functions = _FakeFunctions()
        self._shapes = _torch_internals.ShapeCache()
        self._warned = threading.Event()

    @contextlib.contextmanager
    def surrounding(self) -> Iterator[None]:
        functions = self._functions
        with (
            _torch_internals.gpu_stand_ins(functions.on_cpu, lambda: functions.gpu_was_named),
            _torch_internals.backward_within(lambda: functions),
        ):
            yield

    @contextlib.contextmanager
    def on_rank(self) -> Iterator[None]:
        # Neither is a fault here: ``deepcopy`` asks for the pointer. The filters are the rank's own.
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl")
        with _torch_internals.FakeTensors(self._shapes, self._warned), self._functions:
            yield


class _FakeFunctions(TorchFunctionMode):
    """Handles what torch decides before any operator runs: devices, and conversions to Python's types."""

    inherited = True  # by the threads that a rank starts
    gpu_was_named = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            is_index = len(args) == 1 and type(args[0]) is int  # which torch refuses without a GPU
            return self.on_cpu(func("cuda") if is_index else func(*args, **kwargs))
        if func is torch.Tensor.cuda:
            self.on_cpu("cuda")
            return args[0]
        if func is torch.Tensor.pin_memory:
            return args[0]
        if func is torch.Tensor.__format__ and args[0].dim() == 0 and args[1]:
            return format(args[0].item(), args[1])
        if func is torch.Tensor.__bool__ and _torch_internals.has_no_value(args[0]):
            raise needs_data("a value", sys._getframe())  # it would be NaN, which is true
        if func is torch.Tensor.numpy or func is torch.Tensor.__array__:
            if _torch_internals.any_is_fake(args):
                raise needs_data("an array", sys._getframe())
            with _torch_internals.Unobserved():  # or torch would detach it first, into a fake tensor
                return func(*args, **kwargs)
        if func is torch.Tensor.__reduce_ex__ and _torch_internals.any_is_fake(args[:1]):
            return _pickled(args[0])
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.on_cpu(kwargs["device"])}
        elif args and func is _torch_internals.PARSE_MODULE_TO:
            args = (self.on_cpu(args[0]), *args[1:])
        elif len(args) > 1 and func is torch.Tensor.to:
            args = (args[0], self.on_cpu(args[1]), *args[2:])
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def on_cpu(self, device: Any) -> Any:
        """The CPU, spelled as ``device`` is, if that names a GPU. Otherwise ``device``."""
        is_object = isinstance(device, torch.device)
        if type(device) is not int and not (
            (is_object or isinstance(device, str)) and _GPU.fullmatch(str(device))
        ):
            return device
        self.gpu_was_named = True
        return torch.device("cpu") if is_object else "cpu"


def _pickled(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A fake tensor can travel in an object collective. In a file it would pass for a real one."""
    frames = traceback.walk_stack(sys._getframe())
    if not any(frame.f_code.co_name == "_object_to_tensor" for frame, _ in frames):
        raise needs_data("the content of a tensor", sys._getframe())
    return functools.partial(torch.empty, tensor.shape, dtype=tensor.dtype), ()
