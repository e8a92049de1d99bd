"""Losses that take an output layer's tensors one by one. Each is another spelling of a `LinearLogits`."""

import torch

from vcollect._ranks.sharding import Sharding

from .cross_entropy import cross_entropy
from .divergences import kl_div_with_logits
from .linear.logits import LinearLogits
from .losses import Denominator
from .schedules import Scheduled


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    chunk_size: int | None = None,
    reduce_hidden_grad: bool = True,
    ignore_index: int = -100,
    label_smoothing: Scheduled = 0.0,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`cross_entropy(LinearLogits(hidden, weight, bias, ...), target, ...)`. Those describe the arguments."""
    return cross_entropy(
        LinearLogits(hidden, weight, bias, chunk_size=chunk_size, reduce_hidden_grad=reduce_hidden_grad),
        target,
        ignore_index=ignore_index,
        label_smoothing=label_smoothing,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )


def linear_kl_div(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    teacher_hidden: torch.Tensor,
    teacher_weight: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    teacher_bias: torch.Tensor | None = None,
    chunk_size: int | None = None,
    reduce_hidden_grad: bool = True,
    temperature: Scheduled = 1.0,
    reverse: bool = False,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`kl_div_with_logits` of two `LinearLogits`. Those describe the arguments.

    **The teacher gets no gradient**, even if it requires one. Its H and dtype may differ from the student's.
    """
    return kl_div_with_logits(
        LinearLogits(hidden, weight, bias, chunk_size=chunk_size, reduce_hidden_grad=reduce_hidden_grad),
        LinearLogits(teacher_hidden, teacher_weight, teacher_bias),
        temperature=temperature,
        reverse=reverse,
        mask=mask,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )
