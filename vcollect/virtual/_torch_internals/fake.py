"""Gives a rank tensors that have shapes and dtypes, and no data.

Torch's ``FakeTensorMode`` does the work, but is entered only for the length of each operator. If it stayed
on, DTensor and the functional collectives would take the program for a trace, and change their ways.
"""

from __future__ import annotations

import contextlib
import math
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._pytree import tree_map_only

from .._faults import call_site, needs_data, warn_at
from .fake_cache import ShapeCache
from .modes import DEVICE_QUERY, PlainMode, device_of, has_inner_tensors, in_torchs_fake_mode, tensors_in
from .names import private
from .real_tensors import RealTensors, any_is_stale, is_bookkeeping, storage_of, written_by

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

    def __init__(self, shapes: ShapeCache, real: RealTensors, warned: threading.Event) -> None:
        """``warned`` is set once any rank has been told that a value is NaN."""
        super().__init__()
        self._shapes, self.real, self._warned = shapes, real, warned
        self.torchs_mode = fake_tensor.FakeTensorMode(allow_non_fake_inputs=True)

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is DEVICE_QUERY and type(args[0]) is FakeTensor:
            return device_of(args[0])
        kwargs = kwargs or {}
        if has_inner_tensors(types):
            return NotImplemented  # the subclass comes back with the operators on its inner tensors
        if in_torchs_fake_mode() or func.namespace == "profiler":
            return func(*args, **kwargs)
        if func.namespace in _FUNCTIONAL_COLLECTIVES and _has_native_kernel(func):
            with self:
                return func._op_dk(private._C.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if not types:
            return self._without_fakes(func, args, kwargs)
        if self.real.viewed:
            self.real.note_dropped_write(written_by(func, args, kwargs))
        return self._shapes.call(self.torchs_mode, self._on_fakes, func, args, kwargs)

    def _without_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        """An operator on real tensors, or on none."""
        inputs = tensors_in((*args, *kwargs.values()))
        if self._keeps_books(func, args, kwargs, inputs):
            # ``lift_fresh`` is how ``torch.tensor`` shows a mode what it has made.
            known = [] if func is torch.ops.aten.lift_fresh.default else list(map(storage_of, inputs))
            result = func(*args, **kwargs)
            self.real.adopt(tensors_in([result]), unless_in=known)
            return result
        result = self._shapes.call(self.torchs_mode, self._on_fakes, func, args, kwargs)
        if inputs and getattr(func, "is_view", False) and func is not torch.ops.aten.lift_fresh.default:
            self.real.note_views(inputs[0], tensors_in([result]))
        return result

    def _keeps_books(self, func: Any, args: Any, kwargs: Any, inputs: Sequence[torch.Tensor]) -> bool:
        """Whether an operator on no fake tensor is part of a module's bookkeeping."""
        if self.real.any_is_stale(inputs):
            return False
        if func is torch.ops.aten._local_scalar_dense.default and not inputs[0].is_meta:
            return True  # whoever asks, the value is there
        if not caller().startswith(_BOOKKEEPERS):
            return False
        if not all(map(self.real.is_own, written_by(func, args, kwargs))):
            return False
        return all(map(is_bookkeeping, inputs or tensors_in([self._on_fakes(func, args, kwargs)])))

    def _as_fake(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor if isinstance(tensor, FakeTensor) else self.torchs_mode.from_tensor(tensor)

    def _on_fakes(self, func: Any, args: Any, kwargs: Any) -> Any:
        inputs, written = tensors_in((*args, *kwargs.values())), written_by(func, args, kwargs)
        self.real.keep_gradients(inputs)
        # Given only real tensors and numbers, torch would compute with their data, and even write to it.
        if written or self.real.any_is_stale(inputs):
            self.real.note_dropped_write(written)
            if written and isinstance(args[0] if args else None, (list, tuple)):
                forget_constants(written)  # torch overlooks the tensors in a list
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
            warn_at(call_site(sys._getframe()), "fake tensors have no data, so .item() gives NaN")
        return math.nan


def tensors_are_fake() -> bool:
    """Whether the calling thread works for a rank of a fake run."""
    return running_mode() is not None


def any_is_fake(tensors: Sequence[torch.Tensor]) -> bool:
    return FakeTensor in map(type, tensors)


def has_no_value(tensor: torch.Tensor) -> bool:
    local = getattr(tensor, "_local_tensor", tensor)
    return local.constant is None if isinstance(local, FakeTensor) else any_is_stale([local])


def forget_values(tensors: Sequence[torch.Tensor]) -> None:
    """After a write without data, no earlier value may be read from them."""
    if RealTensors.current is not None:
        RealTensors.current.note_dropped_write(tensors)
        forget_constants(tensors)


def forget_constants(tensors: Sequence[torch.Tensor]) -> None:
    """Torch remembers the value of a fake tensor that was made from one number."""
    for tensor in tensors:
        if isinstance(tensor, FakeTensor) and tensor.constant is not None:
            tensor.fake_mode.fake_tensor_converter.invalidate_constant_aliases(tensor.constant)


@contextlib.contextmanager
def only_shapes() -> Iterator[None]:
    """Run operators in torch's own fake mode, where they take no memory and record no graph."""
    mode = running_mode()
    with torch.no_grad(), mode.torchs_mode if mode else contextlib.nullcontext():
        yield


def running_mode() -> FakeTensors | None:
    modes = private.utils._python_dispatch._get_current_dispatch_mode_stack()
    return next((mode for mode in modes if isinstance(mode, FakeTensors)), None)


def _has_native_kernel(func: Any) -> bool:
    return bool(private._C._dispatch_has_kernel_for_dispatch_key(func.name(), "CompositeExplicitAutograd"))


def caller() -> str:
    """The name of the module that has called into this package."""
    frame: Any = sys._getframe()
    while frame.f_back and str(frame.f_globals.get("__name__")).startswith(_GO_BETWEENS):
        frame = frame.f_back
    return str(frame.f_globals.get("__name__"))
