"""The tensors of a fake run that do have data: the caller's, and those in which torch keeps its books."""

from __future__ import annotations

import contextlib
import functools
import sys
import weakref
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .._faults import call_site
from .modes import has_inner_tensors, tensors_in


class RealTensors:
    """Knows which storages a run has made and so may write to, and which have missed a write."""

    current: RealTensors | None = None  # a process has one run at a time

    def __init__(self) -> None:
        self._own: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self._stale: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        # From the storage of a fake view to that of the real tensor which it was taken of.
        self.viewed: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
        self._gradients: dict[int, tuple[torch.Tensor, torch.Tensor | None]] = {}

    @contextlib.contextmanager
    def of_this_run(self) -> Iterator[None]:
        RealTensors.current = self
        try:
            yield
        finally:
            RealTensors.current = None
            while self._gradients:
                leaf, gradient = self._gradients.popitem()[1]
                leaf.grad = gradient

    def adopt(self, tensors: Iterable[torch.Tensor], unless_in: Sequence[Any] = ()) -> None:
        """Take the storages for the run's own. One that cannot be resized is borrowed, as from NumPy."""
        for storage in map(storage_of, tensors):
            if storage is not None and storage.resizable() and not any(storage is s for s in unless_in):
                self._own.add(storage)

    def is_own(self, tensor: torch.Tensor) -> bool:
        return storage_of(tensor) in self._own

    def any_is_stale(self, tensors: Iterable[torch.Tensor]) -> bool:
        return bool(self._stale) and any(storage_of(tensor) in self._stale for tensor in tensors)

    def note_views(self, base: torch.Tensor, views: Iterable[torch.Tensor]) -> None:
        for storage in map(storage_of, views):
            if storage is not None:
                self.viewed[storage] = storage_of(base)

    def note_dropped_write(self, tensors: Iterable[torch.Tensor]) -> None:
        for tensor in tensors:
            storage = storage_of(tensor)
            if storage is not None and isinstance(tensor, FakeTensor):
                storage = self.viewed.get(storage)
            if storage is not None:
                self._stale.add(storage)

    def keep_gradients(self, tensors: Iterable[torch.Tensor]) -> None:
        """The caller's parameters among them get their present ``grad`` back after the run."""
        for tensor in tensors:
            if not isinstance(tensor, FakeTensor) and tensor.requires_grad and tensor.is_leaf:
                self._gradients.setdefault(id(tensor), (tensor, tensor.grad))


def storage_of(tensor: torch.Tensor) -> torch.UntypedStorage | None:
    with torch._C.DisableTorchFunction():
        return tensor.untyped_storage() if tensor.layout == torch.strided else None


def is_bookkeeping(tensor: torch.Tensor) -> bool:
    """Whether it is of a kind that can stay real."""
    return tensor.dim() == 0 or not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def written_by(func: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[torch.Tensor]:
    """The arguments that an operator writes to."""
    return tensors_in(args[i] if i < len(args) else kwargs.get(name) for i, name in _outputs(func))


@functools.lru_cache(4096)
def _outputs(func: Any) -> list[tuple[int, str]]:
    if func is torch.ops.aten.native_batch_norm.default:  # its schema does not admit to it
        return [(3, "running_mean"), (4, "running_var")]
    arguments = func._schema.arguments if hasattr(func, "_schema") else ()
    return [(i, a.name) for i, a in enumerate(arguments) if a.alias_info and a.alias_info.is_write]


def may_write(tensor: torch.Tensor) -> bool:
    """Whether a collective may put data into a real tensor. In a fake run, the caller's are off limits."""
    return RealTensors.current is None or RealTensors.current.is_own(tensor)


def any_is_stale(tensors: Iterable[torch.Tensor]) -> bool:
    """Whether a fake run has dropped a write to one of them."""
    return RealTensors.current is not None and RealTensors.current.any_is_stale(tensors)


def refuse_to_replace(tensor: torch.Tensor | None) -> None:
    """Raise if the tensor is the caller's, who would be left with a fake one."""
    if tensor is not None and has_inner_tensors([type(tensor)]) and hasattr(tensor, "__tensor_flatten__"):
        for name in tensor.__tensor_flatten__()[0]:
            refuse_to_replace(getattr(tensor, name))
    elif isinstance(tensor, torch.Tensor) and not isinstance(tensor, FakeTensor) and not may_write(tensor):
        raise RuntimeError(
            f"at {call_site(sys._getframe())}, a fake run would replace a tensor from outside the run by one "
            "without data. Build the model in the function, or pass it in args, which gives each rank a copy"
        )
