"""Versions of those of torch's training utilities that need data, with the same shapes and collectives."""

from __future__ import annotations

import copy
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.modules.batchnorm import _BatchNorm

from .identity import Identity


def always_step(
    identity: Identity, original: Any, scaler: Any, optimizer: Any, state: Any, *args: Any, **kwargs: Any
) -> Any:
    # The count of infinite gradients would be NaN, which skips the step and so the optimizer's memory.
    return optimizer.step(*args, **kwargs)


def without_workers(identity: Identity, original: Any, loader: Any) -> Any:
    # A fake tensor cannot travel between processes.
    if loader.num_workers:
        loader = copy.copy(loader)
        vars(loader).update(num_workers=0, timeout=0, persistent_workers=False, prefetch_factor=None)
    return original(loader)


def trunc_normal(identity: Identity, original: Any, tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    # Torch draws again until all values are within the bounds.
    with torch.no_grad():
        return tensor.normal_()


def sync_batch_norm(identity: Identity, original: Any, module: Any, input: torch.Tensor) -> Any:
    if module.training and dist.is_initialized() and dist.get_world_size(module.process_group) > 1:
        input = _ExchangeStatistics.apply(input, module.process_group)
    return _BatchNorm.forward(module, input)


class _ExchangeStatistics(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any) -> torch.Tensor:
        ctx.group, ctx.dtype = group, torch.promote_types(x.dtype, torch.float32)
        own = x.new_empty(2 * x.size(1) + 1, dtype=ctx.dtype)  # means, deviations and a count
        dist.all_gather([torch.empty_like(own) for _ in range(dist.get_world_size(group))], own, group)
        return x.view_as(x)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        (gradient,) = gradients
        dist.all_reduce(gradient.new_empty(2 * gradient.size(1), dtype=ctx.dtype), group=ctx.group)
        return gradient, None
