"""Cross-entropy and token statistics of logits against labels."""

from typing import NamedTuple

import torch

from vcollect._ranks.sharding import Sharding

from . import arguments, losses
from .losses import Denominator, Loss
from .losses.loss import temperature_params


class TokenStats(NamedTuple):
    """What `token_stats` returns. Each has the shape of the labels, and is 0 where the label is ignored."""

    logprob: torch.Tensor
    entropy: torch.Tensor
    logsumexp: torch.Tensor


def cross_entropy(
    logits: torch.Tensor,
    target: torch.Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`F.cross_entropy` over the whole vocabulary and batch, from this rank's logits.

    Args:
        logits: [..., classes]. The classes are on the last dimension.
        target: [...], global class ids, the same on every rank of `sharding.vocab`.
        ignore_index: A row with this label may hold NaN. Its loss and gradient are 0.
        label_smoothing: As in torch, over the global vocabulary without its padding.
        reduction: "mean" divides by the global number of rows that count, and is 0 if none does. "sum" does
            not divide, and "none" returns the loss of each of this rank's rows.
        denominator: What "mean" divides by instead, for gradient accumulation. The same on every rank.
        sharding: `vocab` splits the classes, and `batch` the rows.

    Returns:
        The loss in float32, or in float64 if the logits are.
    """
    return losses.compute(
        "cross_entropy",
        cross_entropy_loss,
        (ignore_index, label_smoothing),
        (logits,),
        ("logits",),
        labels=target,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )


def cross_entropy_loss(dtype: torch.dtype, ignore_index: int, label_smoothing: float) -> Loss:
    return _with_any_smoothing(dtype, ignore_index, arguments.fraction("label_smoothing", label_smoothing))


def _with_any_smoothing(dtype: torch.dtype, ignore_index: int, label_smoothing: float) -> Loss:
    ignore_index = arguments.integer("ignore_index", ignore_index)
    options = {"label_smoothing": arguments.constant(label_smoothing), "ignore_index": ignore_index}
    return Loss(("cross_entropy",), {**options, "ignore_index": _as_label(ignore_index)}, options)


def _as_label(ignore_index: int) -> int:
    """One that no int64 can equal becomes the lowest int64."""
    return ignore_index if torch.compiler.is_compiling() or -(2**63) <= ignore_index < 2**63 else -(2**63)


def cross_entropy_unbounded(
    logits: torch.Tensor, target: torch.Tensor, label_smoothing: float, sharding: Sharding | None
) -> torch.Tensor:
    """The loss of each row, with a smoothing that may exceed 1, as other conventions for it can."""
    options = -100, label_smoothing
    return losses.compute(
        "cross_entropy",
        _with_any_smoothing,
        options,
        (logits,),
        ("logits",),
        labels=target,
        sharding=sharding,
    )


def token_stats(
    logits: torch.Tensor,
    target: torch.Tensor,
    *,
    temperature: float = 1.0,
    ignore_index: int = -100,
    sharding: Sharding | None = None,
) -> TokenStats:
    """The label's log-probability, the entropy and the logsumexp of each row of `logits / temperature`.

    All three come from one read, and are differentiable. They make no collective across `sharding.batch`.

    Args:
        logits: [..., classes].
        target: [...], global class ids, the same on every rank of `sharding.vocab`.
        temperature: Divides the logits.
        ignore_index: A row with this label may hold NaN. Its results and gradient are 0.
        sharding: `vocab` splits the classes.
    """
    options = temperature, ignore_index
    return TokenStats(
        *losses.compute(
            "token_stats",
            _token_stats_loss,
            options,
            (logits,),
            ("logits",),
            labels=target,
            sharding=sharding,
        )
    )


def _token_stats_loss(dtype: torch.dtype, temperature: float, ignore_index: int) -> Loss:
    ignore_index, temperature = (
        arguments.integer("ignore_index", ignore_index),
        arguments.temperature(temperature),
    )
    return Loss(
        ("token_stats",),
        params={**temperature_params(temperature), "ignore_index": _as_label(ignore_index)},
        options={"temperature": temperature, "ignore_index": ignore_index},
        upstream=("grad_logprob", "grad_entropy", "grad_logsumexp"),
    )
