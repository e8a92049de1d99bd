"""Remembers the shapes that operators give on fake tensors.

Ranks and layers repeat the same few calls. Torch has a cache for that too, but a hit there takes ten times as
long, which for a large job is most of the run.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .modes import tensors_in
from .names import private

_MAX_ENTRIES = 100_000
_PLAIN = {int, float, bool, str, type(None), torch.dtype, torch.device, torch.layout, torch.memory_format}


class _Uncacheable(Exception):
    pass


class _Input(NamedTuple):
    """A result that is one of the call's tensors, as that of an operator in place."""

    position: int


class _New(NamedTuple):
    """A result with memory of its own, or a view of the call's tensor at ``base``."""

    base: int | None
    shape: torch.Size
    stride: tuple[int, ...]
    offset: int
    dtype: torch.dtype
    device: torch.device


class ShapeCache:
    """Serves all ranks of a run."""

    def __init__(self) -> None:
        self._results: dict[Hashable, Any] = {}

    def call(
        self, mode: Any, compute: Callable[..., Any], func: Any, args: Any, kwargs: dict[str, Any]
    ) -> Any:
        """``compute(func, args, kwargs)``, or an equal result in torch's fake ``mode``."""
        if func.namespace not in ("aten", "fsdp") or torch.is_inference_mode_enabled():
            return compute(func, args, kwargs)
        with torch._C.DisableTorchFunction():
            try:
                key = _key(func, args, kwargs)
            except _Uncacheable:
                key = None
            inputs = tensors_in((*args, *kwargs.values()))
            if key in self._results:
                return _build(self._results[key], inputs, mode)
            result = compute(func, args, kwargs)
            with contextlib.suppress(_Uncacheable):
                # Some operators change the shape of an argument, which a hit would not do.
                if key == _key(func, args, kwargs) and torch.Tag.inplace_view not in func.tags:
                    if len(self._results) >= _MAX_ENTRIES:
                        self._results.clear()
                    self._results[key] = _describe(result, inputs)
            return result


def _key(func: Any, args: Any, kwargs: dict[str, Any]) -> Hashable:
    return func, torch.get_default_dtype(), _signature(args), *kwargs, _signature(kwargs.values())


def _signature(values: Any) -> tuple[Any, ...]:
    parts: list[Any] = []
    for value in values:
        kind = type(value)
        if kind is FakeTensor and _is_ordinary(value):
            parts.append(
                (value.shape, value.stride(), value.storage_offset(), value.dtype, value.fake_device)
            )
        elif kind in _PLAIN:
            parts += kind, value  # 1, 1.0 and True are equal, but promote differently
        elif kind is list or kind is tuple:
            parts.append(_signature(value))
        else:
            raise _Uncacheable
    return tuple(parts)


def _is_ordinary(tensor: FakeTensor) -> bool:
    """Whether shape, strides, dtype and device are all there is to it."""
    return (
        tensor.constant is None
        and tensor.layout == torch.strided
        and not (tensor.is_conj() or tensor.is_neg())
    )


def _describe(result: Any, inputs: Sequence[torch.Tensor]) -> Any:
    if result is None:
        return None
    if type(result) in (list, tuple):
        return type(result)(_describe(each, inputs) for each in result)
    if type(result) is not FakeTensor or not _is_ordinary(result):
        raise _Uncacheable
    storage = result.untyped_storage()
    shared = [position for position, tensor in enumerate(inputs) if tensor.untyped_storage() is storage]
    if len(shared) > 1:  # in another call the tensors may not share memory
        raise _Uncacheable
    if shared and inputs[shared[0]] is result:
        return _Input(shared[0])
    base = shared[0] if shared else None
    return _New(
        base, result.shape, result.stride(), int(result.storage_offset()), result.dtype, result.fake_device
    )


def _build(description: Any, inputs: Sequence[torch.Tensor], mode: Any) -> Any:
    kind = type(description)
    if kind is _New:
        base, shape, stride, offset, dtype, device = description
        tensor = torch.empty_strided(shape, stride, dtype=dtype, device="meta")
        if base is not None:
            tensor.set_(inputs[base].untyped_storage(), offset, shape, stride)
        return _as_fake(tensor, device, mode)
    if kind is _Input:
        return inputs[description.position]
    return description and kind(_build(each, inputs, mode) for each in description)


# By device, the attributes that torch gives a new fake tensor, besides its mode.
_attributes: dict[torch.device, dict[str, Any]] = {}


def _as_fake(meta: torch.Tensor, device: torch.device, mode: Any) -> FakeTensor:
    """``FakeTensor(mode, meta, device)``, without working out the same attributes every time."""
    if (attributes := _attributes.get(device)) is None:
        tensor = FakeTensor(mode, meta, device)
        attributes = {name: value for name, value in vars(tensor).items() if name != "fake_mode"}
        if all(type(value) in _PLAIN for value in attributes.values()):
            _attributes[device] = attributes
        return tensor
    tensor = private.Tensor._make_subclass(
        FakeTensor, meta, dispatch_device=True, device_for_backend_keys=device
    )
    vars(tensor).update(attributes, fake_mode=mode)
    return tensor
