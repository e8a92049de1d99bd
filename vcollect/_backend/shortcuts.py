"""Repeats a small reduction without checking or planning it again.

A small call is all overhead: checks and planning take several times as long as the launch. Both depend only
on the options and on the tensors' shapes, strides, dtypes and devices, so a call that matches an earlier one
in all of these goes straight to its plan.
"""

from collections.abc import Hashable
from typing import NamedTuple

import torch

from vcollect._backend import memory, native
from vcollect._backend.kernels import Options
from vcollect._backend.selection import setting
from vcollect._tracing import in_forward_ad, needs_dispatcher

_CAPACITY = 4096
_SMALL = 1 << 16  # elements of the result


class _Shortcut(NamedTuple):
    plan: native.Plan
    options: Options
    template: torch.Tensor
    """Like the result, but with no memory. `empty_like` costs half as much as `empty`."""


_known: dict[Hashable, _Shortcut] = {}


def attempt(
    call: tuple[object, ...], inputs: tuple[torch.Tensor, ...]
) -> tuple[torch.Tensor | None, Hashable]:
    """The result if an equal call was remembered, and otherwise the key to `remember` this one under.

    `call` is the operation's name and options, with no tuples among them. The key is None if anything has to
    watch the call.
    """
    if needs_dispatcher(inputs) or in_forward_ad():
        return None, None
    key = (*call, *map(type, call), setting())  # 1, 1.0 and True are equal, but not all are valid
    try:
        for x in inputs:
            if (x.requires_grad and torch.is_grad_enabled()) or not memory.is_readable(x):
                return None, None
            key += (x.shape, x.stride(), x.dtype, x.device)
        shortcut = _known.get(key)
    except (TypeError, RuntimeError):  # an option with no hash, or a tensor with no strides or memory
        return None, None
    if shortcut is None:
        return None, key
    plan, options, template = shortcut
    value = torch.empty_like(template)
    plan.run(inputs, (), options, value)
    return value, None


def remember(
    key: Hashable,
    kernel: str,
    inputs: tuple[torch.Tensor, ...],
    dims: tuple[int, ...],
    options: Options,
    value: torch.Tensor,
) -> None:
    """Notes that the call under `key` is just this reduction of its own inputs, and that it gave `value`."""
    plan = native.plan(kernel, "reduce", inputs, dims)
    if plan is None or value.numel() > _SMALL:
        return
    template = torch.empty_like(value)
    template.untyped_storage().resize_(0)
    if len(_known) >= _CAPACITY:
        _known.clear()
    _known[key] = _Shortcut(plan, options, template)
