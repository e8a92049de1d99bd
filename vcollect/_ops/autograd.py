"""What every operation's autograd.Function shares."""

from collections.abc import Callable
from typing import Any

import torch

from vcollect import _backend as backend


def is_recorded(first: torch.Tensor, second: torch.Tensor | None = None) -> bool:
    """Whether autograd has to see the call. If not, skipping the Function saves a third of a small call."""
    wanted = first.requires_grad or (second is not None and second.requires_grad)
    return (wanted and torch.is_grad_enabled()) or backend.in_forward_ad()


def first_order(backward: Callable[..., tuple[Any, ...]]) -> Callable[..., tuple[Any, ...]]:
    """Wraps `backward(ctx, saved_tensors, *upstream)` so that differentiating its result raises.

    `once_differentiable` does not do: under a constant upstream gradient it returns a result with no graph,
    and a gradient penalty would then silently contribute nothing.
    """

    def wrapped(ctx: Any, *upstream: torch.Tensor | None) -> tuple[Any, ...]:
        saved = ctx.saved_tensors
        if not torch.is_grad_enabled():
            return backward(ctx, saved, *upstream)
        with torch.no_grad():
            gradients = backward(ctx, saved, *upstream)
        return tuple(None if g is None else _Final.apply(g, *saved, *upstream) for g in gradients)

    return wrapped


def as_row_data(upstream: torch.Tensor, dtype: torch.dtype) -> tuple[torch.Tensor, int]:
    """An upstream gradient for a kernel, and its stride: 0 if it is one number, as after `.sum()`."""
    if upstream.numel() > 1 and not torch.compiler.is_compiling() and not any(upstream.stride()):
        return upstream.as_strided((1,), (1,)).to(dtype), 0
    return upstream.to(dtype).contiguous(), 1


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        raise RuntimeError(
            "vcollect does not support double backward: its gradients cannot be differentiated"
        )
