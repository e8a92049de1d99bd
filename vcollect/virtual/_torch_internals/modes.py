"""What the dispatch modes of this package have in common."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode

from .names import private

# A fake tensor is asked for its device through this operator, more often than all others are called.
DEVICE_QUERY = torch.ops.prim.device.default

_NO_DISPATCH = torch.Tensor.__torch_dispatch__
_META = torch.device("meta")


class PlainMode(TorchDispatchMode):
    """A mode that lets operators such as ``flex_attention`` through, and does not import the compiler."""

    supports_higher_order_operators = True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # the compiler is off on virtual ranks anyway


def device_of(tensor: FakeTensor) -> torch.device:
    """The answer to `DEVICE_QUERY`. Kernels see that the tensor has no data."""
    return _META if tensor.fake_mode.in_kernel_invocation else tensor.fake_device


def has_inner_tensors(types: Iterable[type]) -> bool:
    """Whether one of the types is a subclass that handles operators itself, as DTensor does."""
    for kind in types:
        if kind is not FakeTensor and getattr(kind, "__torch_dispatch__", _NO_DISPATCH) is not _NO_DISPATCH:
            return True
    return False


def in_torchs_fake_mode() -> bool:
    """Whether torch is only working out shapes, as DTensor does with tensors of the global size."""
    return private._C._get_dispatch_mode(private._C._TorchDispatchModeKey.FAKE) is not None


def tensors_in(values: Iterable[Any]) -> list[torch.Tensor]:
    """The tensors among an operator's arguments or results, which hold lists but nothing deeper."""
    found = []
    for value in values:
        if isinstance(value, torch.Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)):
            found += tensors_in(value)
    return found
