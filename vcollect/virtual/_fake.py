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

from . import _fake_attention, _torch_internals
from ._faults import needs_data

_GPU = re.compile(r"cuda(:\d+)?")
_SET_DATA = vars(torch._C.TensorBase)["data"].__set__
_ATTENTION: dict[Any, Callable[..., Any]] = {
    torch.nn.functional.scaled_dot_product_attention: _fake_attention.attention,
    torch.nn.functional.multi_head_attention_forward: _fake_attention.multi_head_attention,
}
# These read a real tensor's memory without an operator.
_READERS = {
    getattr(torch.Tensor, name) for name in ("tolist", "numpy", "__array__", "__dlpack__", "__reduce_ex__")
}
_METHODS = ("cuda", "pin_memory", "__format__", "__repr__", "__bool__", "__deepcopy__")
_SPECIAL = {
    torch.device,
    _SET_DATA,
    *_ATTENTION,
    *_READERS,
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class FakeRun:
    """`surrounding` goes around the whole run, and `on_rank` around the program of each rank."""

    def __init__(self) -> None:
        self._functions = _FakeFunctions()
        self._shapes = _torch_internals.ShapeCache()
        self._real = _torch_internals.RealTensors()
        self._warned = threading.Event()

    @contextlib.contextmanager
    def surrounding(self) -> Iterator[None]:
        functions = self._functions
        with (
            self._real.of_this_run(),
            _torch_internals.gpu_stand_ins(functions.on_cpu, lambda: functions.gpu_was_named),
            _torch_internals.backward_within(lambda: functions),
        ):
            yield

    @contextlib.contextmanager
    def on_rank(self) -> Iterator[None]:
        # Neither is a fault here: ``deepcopy`` asks for the pointer. The filters are the rank's own.
        warnings.filterwarnings("ignore", "Accessing the data pointer of FakeTensor")
        warnings.filterwarnings("ignore", "Attempted to get default timeout for nccl")
        with _torch_internals.FakeTensors(self._shapes, self._real, self._warned), self._functions:
            yield


class _FakeFunctions(TorchFunctionMode):
    """Handles what torch decides before any operator runs: devices, and conversions to Python's types."""

    inherited = True  # by the threads that a rank starts
    gpu_was_named = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func in _SPECIAL:
            return self._special(func, args, kwargs)
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self.on_cpu(kwargs["device"])}
        elif args and func is _torch_internals.PARSE_MODULE_TO:
            args = (self.on_cpu(args[0]), *args[1:])
        elif len(args) > 1 and func is torch.Tensor.to:
            args = (args[0], self.on_cpu(args[1]), *args[2:])
        if kwargs.get("pin_memory"):
            kwargs = {**kwargs, "pin_memory": False}
        return func(*args, **kwargs)

    def _special(self, func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        if func is torch.device:
            is_index = len(args) == 1 and type(args[0]) is int  # which torch refuses without a GPU
            return self.on_cpu(func("cuda") if is_index else func(*args, **kwargs))
        if func in _ATTENTION:
            return (_ATTENTION[func] if self.gpu_was_named else func)(*args, **kwargs)
        tensor = args[0]
        if func in _READERS:
            return _read(func, args, kwargs)
        if func is torch.Tensor.cuda:
            self.on_cpu("cuda")
            return tensor
        if func is torch.Tensor.pin_memory:
            return tensor
        if func is torch.Tensor.__format__ and tensor.dim() == 0 and args[1]:
            return format(tensor.item(), args[1])
        if func in (torch.Tensor.__repr__, torch.Tensor.__format__) and _torch_internals.any_is_stale(
            [tensor]
        ):
            return repr(tensor.detach())  # which is fake
        if func is torch.Tensor.__bool__ and _torch_internals.has_no_value(tensor):
            raise needs_data("a value", sys._getframe())  # it would be NaN, which is true
        if func is torch.Tensor.__deepcopy__ and type(tensor) is torch.Tensor:
            return _torch_internals.copy_of_real(tensor)
        if func == _SET_DATA and args[1] is not tensor:
            _torch_internals.refuse_to_replace(tensor)
            if _torch_internals.any_is_fake([tensor]):
                func(*args)
                return _torch_internals.forget_constants([tensor])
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


def _read(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    is_fake, is_stale = _torch_internals.any_is_fake(args[:1]), _torch_internals.any_is_stale(args[:1])
    if func is torch.Tensor.tolist:
        return args[0].detach().tolist() if is_stale else func(*args)  # what is detached is fake
    if func is torch.Tensor.__reduce_ex__:
        return _pickled(args[0]) if is_fake or is_stale else func(*args, **kwargs)
    if is_fake or is_stale:
        raise needs_data("an array", sys._getframe())
    with _torch_internals.Unobserved():  # or torch would detach it first, into a fake tensor
        return func(*args, **kwargs)


def _pickled(tensor: torch.Tensor) -> tuple[Any, ...]:
    """A fake tensor can travel in an object collective. In a file it would pass for a real one."""
    frames = traceback.walk_stack(sys._getframe())
    if not any(frame.f_code.co_name == "_object_to_tensor" for frame, _ in frames):
        raise needs_data("the content of a tensor", sys._getframe())
    return functools.partial(torch.empty, tensor.shape, dtype=tensor.dtype), ()
