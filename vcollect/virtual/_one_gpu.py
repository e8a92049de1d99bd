"""Makes every CUDA index that a script names, such as ``cuda:{local_rank}``, mean the same GPU."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import _torch_internals

_INDEXED_GPU = re.compile(r"cuda:\d+")


class OneGpu(TorchFunctionMode):
    """Redirects the device arguments of tensor functions and of ``torch.device``, on the threads of a script.

    Torch parses those in C++, where only a function mode sees them. `elsewhere` covers what it does not see.
    """

    inherited = True  # by the threads that a rank starts

    def __init__(self, index: int) -> None:
        super().__init__()
        self._index = index

    @contextlib.contextmanager
    def elsewhere(self) -> Iterator[None]:
        """Also redirect backward, and the functions that take a plain index, such as ``set_device``."""
        with (
            _torch_internals.device_indices_through(self._redirect),
            _torch_internals.backward_within(lambda: self),
        ):
            yield

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.device:
            return self._redirect(func(*args, **kwargs))
        if "device" in kwargs:
            kwargs = {**kwargs, "device": self._redirect(kwargs["device"])}
        elif len(args) > 1 and (func is torch.Tensor.to or func is torch.Tensor.cuda):
            args = (args[0], self._redirect(args[1]), *args[2:])
        return func(*args, **kwargs)

    def _redirect(self, device: Any) -> Any:
        """The one GPU, spelled as ``device`` is, if that names a GPU by its index. Otherwise ``device``."""
        if type(device) is int and device >= 0:
            return self._index
        if isinstance(device, str) and _INDEXED_GPU.fullmatch(device):
            return f"cuda:{self._index}"
        if isinstance(device, torch.device) and device.type == "cuda" and device.index is not None:
            return torch.device("cuda", self._index)
        return device
