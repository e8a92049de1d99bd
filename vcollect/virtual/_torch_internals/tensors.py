"""Reads and writes tensors as a native backend does, unseen by the program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from .names import private


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Counters that rise with each write in place. Inference tensors have none."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Unobserved:
    """Hides tensor operations from autograd, autocast and dispatch modes, as a native backend's are."""

    # A class around the native guard: every call enters it twice, and ``torch.inference_mode`` in a generator
    # costs more than the copy that it guards.
    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards: list[Any] = []
        self._hold(private._C._InferenceMode(True))
        if private._C._is_any_autocast_enabled():
            self._hold(private._C._DisableAutocast())
        if private._C._len_torch_dispatch_stack():
            self._hold(private.utils._python_dispatch._disable_current_modes())

    def _hold(self, guard: Any) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)
