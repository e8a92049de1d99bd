"""A small cross-entropy is not fused: on a GPU, the host's work for its plan would outlast the products."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _tracing
from vcollect._ops.autograd import Mode, apply, first_order, save
from vcollect._ops.linear.logits import LinearLogits
from vcollect._ops.linear.plan import EARLY, LinearPlan
from vcollect._ops.products import add_product, aligned_parts, linear

_MOST_LOGITS = {"cuda": 1 << 27}  # with their gradient, these take less than a default chunk
_UNTRACED = Mode(untraced=True, recorded=True)


def suits(plan: LinearPlan, layer: LinearLogits) -> bool:
    """For a cross-entropy with no formula or sharding."""
    chunks, hidden, weight = plan.chunks, layer.hidden, layer.weight
    if chunks.when != EARLY or _tracing.needs_dispatcher((hidden, weight, layer.bias)):
        return False
    rows = hidden.shape[:-1].numel()
    return (
        0 < rows * len(weight) <= _MOST_LOGITS.get(hidden.device.type, 0)
        and rows <= chunks.whole_size
        and layer.chunk_size is None
        and not chunks.skip_ignored
        and plan.loss.loss.transform is None
        and chunks.dtypes[0] == (hidden.dtype, weight.dtype)
        and hidden.dtype is weight.dtype
        and (layer.bias is None or layer.bias.dtype is weight.dtype)
        and len(aligned_parts(hidden, len(weight))) == 1
    )


def logits_of(layer: LinearLogits, labels: torch.Tensor, ignore_index: int) -> torch.Tensor:
    return apply(_Linear, (layer.hidden, layer.weight, layer.bias), (labels, ignore_index), mode=_UNTRACED)


class _Linear(torch.autograd.Function):
    """`F.linear`, but that an ignored row, which may hold NaN, adds nothing to the weight's gradient."""

    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: Any,
        labels: torch.Tensor,
        ignore_index: int,
    ) -> torch.Tensor:
        save(ctx, hidden, weight, labels)
        ctx.ignore_index = ignore_index
        return linear(hidden, weight, bias, hidden.dtype)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], grad_logits: torch.Tensor) -> tuple[Any, ...]:
        hidden, weight, labels = saved
        needs_hidden, needs_weight, needs_bias = ctx.needs_input_grad[:3]
        grad = grad_logits.reshape(-1, len(weight))
        grad_hidden = grad_weight = None
        if needs_weight:
            harmless = hidden.masked_fill((labels == ctx.ignore_index).unsqueeze(-1), 0)
            grad_weight = weight.new_empty(weight.shape)
            add_product(grad_weight, grad.T, harmless.reshape(len(grad), weight.shape[1]), first=True)
            del harmless
        if needs_hidden:
            grad_hidden = hidden.new_empty(hidden.shape)
            add_product(grad_hidden.view(len(grad), weight.shape[1]), grad, weight, first=True)
        return grad_hidden, grad_weight, grad.sum(0) if needs_bias else None, None, None
