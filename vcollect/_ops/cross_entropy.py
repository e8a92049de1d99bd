"""Cross-entropy of logits against labels."""

import torch

from vcollect._ranks.sharding import Sharding

from . import arguments, schedules
from .compute import compute
from .linear.logits import Logits
from .logit_stats import TokenStats as TokenStats  # pickles name it here
from .losses import Denominator, Loss
from .losses.row_arguments import as_label
from .schedules import Scheduled
from .weighted_cross_entropy import class_weighted, token_weighted


def cross_entropy(
    logits: Logits,
    target: torch.Tensor,
    *,
    ignore_index: int = -100,
    label_smoothing: Scheduled = 0.0,
    z_loss: Scheduled = 0.0,
    token_weight: torch.Tensor | None = None,
    class_weight: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`F.cross_entropy` over the whole vocabulary and batch, from this rank's logits.

    Args:
        logits: [..., classes]. The classes are on the last dimension.
        target: [...], global class ids, the same on every rank of `sharding.vocab`.
        ignore_index: A row with this label may hold NaN. Its loss and gradient are 0.
        label_smoothing: As in torch, over the global vocabulary without its padding. Like `z_loss`, it is
            a number or a 0-d tensor.
        z_loss: Adds this times the square of the logsumexp to each row's loss.
        token_weight: [...], which multiplies each row's loss. "mean" still divides by the rows that count.
        class_weight: [all classes], whole on every rank. It is torch's `weight`, so "mean" divides by the sum
            of the labels' weights. It does not multiply the z-loss.
        reduction: "mean" divides by the global number of rows that count, and is 0 if none does. "sum" does
            not divide, and "none" returns the loss of each of this rank's rows.
        denominator: What "mean" divides by instead, for gradient accumulation. The same on every rank.
        sharding: `vocab` splits the classes, and `batch` the rows.

    Returns:
        The loss in float32, or in float64 if the logits are.
    """
    options = ignore_index, label_smoothing, z_loss
    if class_weight is not None:
        return class_weighted(
            logits, target, class_weight, token_weight, options, reduction, denominator, sharding
        )
    return compute(
        "cross_entropy",
        cross_entropy_loss,
        options,
        (logits,),
        ("logits",),
        labels=target,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
        formula=None if token_weight is None else token_weighted(token_weight),
    )


def cross_entropy_loss(
    dtype: torch.dtype, ignore_index: int, label_smoothing: Scheduled, z_loss: Scheduled = 0.0
) -> Loss:
    label_smoothing = schedules.check("label_smoothing", label_smoothing)
    return _with_any_smoothing(dtype, ignore_index, label_smoothing, schedules.check("z_loss", z_loss))


def _with_any_smoothing(
    dtype: torch.dtype, ignore_index: int, label_smoothing: Scheduled, z_loss: Scheduled = 0.0
) -> Loss:
    ignore_index = arguments.integer("ignore_index", ignore_index)
    options = {"label_smoothing": label_smoothing, "z_loss": z_loss, "ignore_index": ignore_index}
    return Loss(("cross_entropy",), {**options, "ignore_index": as_label(ignore_index)}, options, "target")


def cross_entropy_unbounded(
    logits: Logits, target: torch.Tensor, label_smoothing: Scheduled, sharding: Sharding | None
) -> torch.Tensor:
    """The loss of each row, with a smoothing that may exceed 1, as other conventions for it can."""
    options = -100, label_smoothing
    return compute(
        "cross_entropy",
        _with_any_smoothing,
        options,
        (logits,),
        ("logits",),
        labels=target,
        sharding=sharding,
    )
