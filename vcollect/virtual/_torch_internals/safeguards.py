"""Keeps a fake run from destroying the caller's models."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensor

from .fake import caller, forget_constants
from .identity import Identity
from .names import require
from .real_tensors import refuse_to_replace


def convert_module(
    identity: Identity, original: Any, module: Any, fn: Callable[[Any], Any], *args: Any, **kwargs: Any
) -> Any:
    """For ``Module._apply``, which is behind ``to``, ``cuda`` and ``to_empty``."""

    def checked(tensor: torch.Tensor) -> Any:
        converted = fn(tensor)
        if converted is not tensor:
            refuse_to_replace(tensor)
        return converted

    return original(module, checked, *args, **kwargs)


def registering(table: str, keyword: str) -> Callable[..., None]:
    """For ``Module.register_parameter`` and ``register_buffer``, which assignments also go through."""

    def register(
        identity: Identity, original: Any, module: Any, name: str, *args: Any, **kwargs: Any
    ) -> None:
        present = vars(module).get(table, {}).get(name)
        if present is not (args[0] if args else kwargs.get(keyword)):
            refuse_to_replace(present)
        original(module, name, *args, **kwargs)

    return register


def validate_for_sharding(identity: Identity, original: Any, module: Any, *args: Any, **kwargs: Any) -> Any:
    """For the first thing that ``fully_shard`` calls."""
    roots = [module] if isinstance(module, torch.nn.Module) else module
    try:
        for root in roots:
            for parameter in root.parameters():
                refuse_to_replace(parameter)
    except RuntimeError:
        # Its decorator has already marked the modules as sharded, which would forbid a later attempt.
        contract = sys.modules["torch.distributed._composable.contract"]
        for root in roots:
            for key in ("STATE_KEY", "REGISTRY_KEY"):
                vars(root)[require(contract, key)].popitem()
        raise
    return original(module, *args, **kwargs)


def swap_tensors(identity: Identity, original: Any, t1: torch.Tensor, t2: torch.Tensor) -> None:
    refuse_to_replace(t1)
    refuse_to_replace(t2)
    if type(t1) is FakeTensor and type(t2) is FakeTensor and caller() == torch.nn.Module.__module__:
        # A module swaps only because they are fake, and fails if anything else refers to the parameter.
        forget_constants([t1])
        t1.data, t1.fake_device = t2, t2.fake_device
        return
    for tensor in (t1, t2):
        if isinstance(tensor, FakeTensor):  # the weak references in torch's memo would forbid the swap
            tensor.fake_mode.fake_tensor_converter.tensor_memo.clear()
    original(t1, t2)
