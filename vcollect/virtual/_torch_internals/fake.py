"""Gives a rank tensors that have shapes and dtypes, and no data.

Torch's ``FakeTensorMode`` does the work, but is entered only for the length of each operator. If it stayed
on, DTensor and the functional collectives would take the program for a trace, and change their ways.
"""

from __future__ import annotations

import copy
import math
import sys
import threading
from collections.abc import Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from vcollect._warnings import VirtualRankWarning, warn_once

from .._faults import call_site, needs_data
from .fake_cache import ShapeCache
from .modes import DEVICE_QUERY, PlainMode, device_of, has_inner_tensors, in_torchs_fake_mode, tensors_in
from .names import private

T = TypeVar("T")

# These modules keep their own books in small tensors: pickled objects, the ranks of a mesh, the sizes
# of DDP's buckets, a sampler's indices, an optimizer's steps. Those stay real.
_BOOKKEEPERS = (
    "torch.autograd.graph",
    "torch.distributed._mesh_layout",
    "torch.distributed.device_mesh",
    "torch.distributed.distributed_c10d",
    "torch.distributed.pipelining",
    "torch.distributed.tensor._random",
    "torch.distributed.tensor._utils",
    "torch.distributed.tensor.placement_types",
    "torch.distributed.utils",
    "torch.nn.parallel.distributed",
    "torch.optim",
    "torch.utils.data",
    "vcollect._ops.dtensors",
    "vcollect._ops.slices",
    "vcollect._ranks",
)
# What lies between the code that calls an operator and a mode.
_GO_BETWEENS = ("vcollect.virtual", "torch._ops", "torch._tensor", "torch.overrides", "torch.utils._device")

# Their native kernels call the process group. Torch's fake kernels would skip it.
_FUNCTIONAL_COLLECTIVES = ("_c10d_functional", "_dtensor")


class FakeTensors(PlainMode):
    """One rank's mode."""

    inherited = True  # by the threads that a rank starts

    def __init__(self, shapes: ShapeCache, warned: threading.Event) -> None:
        """``warned`` is set once any rank has been told that a value is NaN."""
        super().__init__()
        self._shapes, self._warned = shapes, warned
        self.torchs_mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY and type(args[0]) is FakeTensor:
            return device_of(args[0])
        kwargs = kwargs or {}
        if has_inner_tensors(types):
            return NotImplemented  # the subclass comes back with the operators on its inner tensors
        if in_torchs_fake_mode():
            return func(*args, **kwargs)
        if func.namespace in _FUNCTIONAL_COLLECTIVES and _has_native_kernel(func):
            with self:
                return func._op_dk(private._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if not types and self._keeps_books(func, args, kwargs):
            return func(*args, **kwargs)
        return self._shapes.call(self.torchs_mode, self._on_fakes, func, args, kwargs)

    def _keeps_books(self, func: Any, args: Any, kwargs: Any) -> bool:
        """Whether an operator on no fake tensor is part of a module's bookkeeping."""
        if not _caller().startswith(_BOOKKEEPERS):
            return False
        inputs = tensors_in((*args, *kwargs.values()))
        return all(map(_is_bookkeeping, inputs or tensors_in([self._on_fakes(func, args, kwargs)])))

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.torchs_mode.from_tensor(tensor)

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        # Given only real tensors and numbers, torch would carry out some writes, on the caller's own data.
        if getattr(getattr(func, "_schema", None), "is_mutable", False):
            args, kwargs = tree_map_only(torch.Tensor, self._as_fake, (args, kwargs))
        try:
            with self.torchs_mode:
                return func(*args, **kwargs)
        except fake_tensor.DataDependentOutputException:
            if func is not torch.ops.aten._local_scalar_dense.default or not args[0].is_floating_point():
                raise needs_data("a value", sys._getframe()) from None
        except fake_tensor.DynamicOutputShapeException:
            raise needs_data(f"the shape of the result of {func}", sys._getframe()) from None
        if not self._warned.is_set():
            self._warned.set()
            file, _, line = call_site(sys._getframe()).rpartition(":")
            message = "fake tensors have no data, so .item() gives NaN"
            warn_once(message, VirtualRankWarning, (file, int(line)) if line.isdigit() else None)
        return math.nan


def tensors_are_fake() -> bool:
    """Whether the calling thread works for a rank of a fake run."""
    return _mode() is not None


def any_is_fake(*lists: Sequence[torch.Tensor]) -> bool:
    return any(FakeTensor in map(type, tensors) for tensors in lists)


def has_no_value(tensor: torch.Tensor) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    return isinstance(local, FakeTensor) and local.constant is None


def forget_values(tensors: Iterable[torch.Tensor]) -> None:
    """Torch remembers the value of a fake tensor that was made from one number. A collective changes it."""
    for tensor in tensors:
        if isinstance(tensor, FakeTensor) and tensor.constant is not None:
            tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


def fake_copy(value: T) -> T:
    """A deep copy, with fake tensors of the calling rank in place of all tensors."""
    mode = _mode()
    assert mode is not None
    with private.utils._python_dispatch._disable_current_modes(), fake_tensor.FakeCopyMode(mode.torchs_mode):
        return copy.deepcopy(value)


def _mode() -> FakeTensors | None:
    modes = private.utils._python_dispatch._get_current_dispatch_mode_stack()
    return next((mode for mode in modes if isinstance(mode, FakeTensors)), None)


def _has_native_kernel(func: Any) -> bool:
    return bool(private._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeExplicitAutograd"))


def _is_bookkeeping(tensor: torch.Tensor) -> bool:
    return tensor.dim() == 0 or not (tensor.dtype.is_floating_point or tensor.dtype.is_complex)


def _caller() -> str:
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
