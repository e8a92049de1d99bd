"""Cross-entropy and token statistics of logits against labels."""

from typing import NamedTuple

import torch

from vcollect._ranks.sharding import Sharding

from . import arguments
from .class_arguments import Denominator, run
from .class_loss import Loss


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
    return run(
        "cross_entropy",
        lambda: cross_entropy_loss(ignore_index, label_smoothing),
        {"logits": logits},
        target,
        reduction,
        denominator,
        sharding,
    )[0]


def cross_entropy_loss(ignore_index: int, label_smoothing: float) -> Loss:
    """Checks the options of cross-entropy."""
    smoothing = arguments.fraction("label_smoothing", label_smoothing)
    ignored = arguments.integer("ignore_index", ignore_index)
    return Loss("cross_entropy", ("cross_entropy",), option=smoothing, ignore_index=ignored)


def cross_entropy_unbounded(
    logits: torch.Tensor, target: torch.Tensor, label_smoothing: float, sharding: Sharding | None
) -> torch.Tensor:
    """The loss of each row, with a smoothing that may exceed 1, as other conventions for it can."""
    loss = cross_entropy_loss(-100, 0)._replace(option=arguments.constant(label_smoothing))
    return run("cross_entropy", lambda: loss, {"logits": logits}, target, "none", None, sharding)[0]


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

    def loss() -> Loss:
        ignored = arguments.integer("ignore_index", ignore_index)
        return Loss("token_stats", ("token_stats",), arguments.temperature(temperature), ignore_index=ignored)

    return TokenStats(*run("token_stats", loss, {"logits": logits}, target, "none", None, sharding))
