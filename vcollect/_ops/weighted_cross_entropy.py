"""Cross-entropy with weights for the tokens or the classes, as a formula over what the kernels give."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.columns import columns_of
from vcollect._ranks.sharding import Sharding, resolve

from . import arguments, dtensors, logit_stats, schedules
from .dtensor_logits import has_dtensor, split_logits
from .exchange import raises_on_data
from .linear.layers import check_layer
from .linear.logits import LinearLogits, Logits, data_of
from .logit_stats import LogitStats, Wanted
from .losses import Denominator, Formula, row_arguments
from .losses.plan import LossPlan
from .schedules import Scheduled


def token_weighted(token_weight: torch.Tensor) -> Formula:
    """For the outputs of the cross-entropy pass."""
    return Formula(_times_token_weight, {"token_weight": token_weight}, _check_token_weight)


def _times_token_weight(outputs: Sequence[torch.Tensor], token_weight: torch.Tensor) -> torch.Tensor:
    return outputs[0] * token_weight


def _check_token_weight(plan: LossPlan, labels: torch.Tensor, token_weight: Any, *_: object) -> None:
    if token_weight is None:
        return
    arguments.tensor("token_weight", token_weight)
    if token_weight.is_complex():
        raise TypeError(f"token_weight has dtype {token_weight.dtype}; expected real numbers")
    row_arguments.check_per_row("token_weight", token_weight, torch.Size((*labels.shape, 1)), labels)


def class_weighted(
    logits: Logits,
    target: torch.Tensor,
    class_weight: torch.Tensor,
    token_weight: torch.Tensor | None,
    options: tuple[int, Scheduled, Scheduled],
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
) -> torch.Tensor:
    """`options` are `ignore_index`, `label_smoothing` and `z_loss`.

    Smoothing adds the sum over the classes of weight * -log q. That is a cross-entropy against the weights as
    a distribution, and so comes from the KL with those as the teacher of every row.
    """
    if has_dtensor(logits):
        split = split_logits({"logits": logits}, sharding, reduction)
        rows = (
            split.local_rows("target", target),
            dtensors.whole(class_weight),
            split.local_rows("token_weight", token_weight),
        )
        loss = class_weighted(
            split.locals[0], *rows, options, reduction, dtensors.whole(denominator), split.sharding
        )
        return split.per_row(loss) if reduction == "none" else split.replicated(loss)
    like = data_of(logits)
    smoothing, z_loss, start = checks.validate(
        "cross_entropy",
        resolve(sharding)[0],
        like,
        lambda: _check(logits, target, class_weight, *options[1:], sharding),
        lambda found: [{"class_weight": class_weight, "label_smoothing": found[0], "z_loss": found[1]}] * 2,
    )
    classes = class_weight.shape[0]
    if sharding is not None and sharding.vocab_start is not None:
        sharding = dataclasses.replace(sharding, vocab_size=classes)  # so that the shards have to cover it
    weights = class_weight.detach().to(backend.state_dtype(like.dtype))
    weights = weights.where(weights >= 0, torch.nan)
    teacher, total, offset = None, None, None
    if isinstance(smoothing, torch.Tensor) or smoothing:
        total = weights.sum()
        log_shares = (weights / total).log().masked_fill(total == 0, 0)
        offset = -(weights * log_shares.masked_fill(weights == 0, 0)).sum()
        mine = log_shares[start : start + logits.shape[-1]]
        teacher = torch.nn.functional.pad(mine, (0, logits.shape[-1] - mine.shape[0])).expand(logits.shape)

    def row_losses(stats: LogitStats, token_weight: Any, label_weight: torch.Tensor) -> torch.Tensor:
        assert stats.logprob is not None
        losses = -stats.logprob * label_weight
        if stats.kl is not None:
            # A smoothing of 0 has to cancel a KL that is infinite.
            kl = stats.kl.masked_fill(smoothing == 0, 0) if isinstance(smoothing, torch.Tensor) else stats.kl
            losses = (1 - smoothing) * losses + smoothing / classes * (total * kl + offset)  # type: ignore[operator]
        if isinstance(z_loss, torch.Tensor) or z_loss:
            losses = losses + z_loss * stats.logsumexp.square()
        return losses if token_weight is None else losses * token_weight

    row_args = {"token_weight": token_weight, "label_weight": weights[target.long().clamp(0, classes - 1)]}
    formula = Formula(row_losses, row_args, _check_token_weight, "label_weight")
    run = functools.partial(logit_stats.run, reduction=reduction, denominator=denominator, sharding=sharding)
    wanted = Wanted(target, teacher=teacher, ignore_index=options[0])
    return run("cross_entropy", logits, wanted, formula, ("logits", "the class weights", "target"))


def _check(
    logits: Logits,
    target: Any,
    class_weight: Any,
    smoothing: Scheduled,
    z_loss: Scheduled,
    sharding: Sharding | None,
) -> tuple[Scheduled, Scheduled, int]:
    """Returns the two options, and this rank's first class."""
    if isinstance(logits, LinearLogits):
        check_layer("logits", logits)
    else:
        arguments.floating("logits", logits)
    like, placement = data_of(logits), resolve(sharding)[1]
    if not logits.ndim:
        raise ValueError("logits is a scalar; expected the classes on the last dimension")
    row_arguments.check_labels("target", target, logits.shape, like)
    arguments.floating("class_weight", class_weight)
    arguments.same_device("class_weight", class_weight, "the logits", like)
    if class_weight.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            "class_weight requires a gradient, which it would not get; expected a detached tensor"
        )
    columns = columns_of(placement, logits.shape[-1])
    classes = columns.vocab_size or columns.width * placement.vocab_ranks
    if columns.vocab_size is None and not columns.guessed and placement.vocab_ranks > 1:
        classes = max(
            class_weight.numel(), columns.start + columns.width
        )  # only the collective can tell more
    if class_weight.shape != (classes,) or not classes:
        raise ValueError(
            f"class_weight has shape {tuple(class_weight.shape)}; expected ({classes},), a weight for each "
            "class of the whole vocabulary, on every rank"
        )
    if raises_on_data(like) and (class_weight < 0).any():
        raise ValueError(f"class_weight holds {float(class_weight.min()):.6g}; expected no negative weight")
    smoothing = schedules.check("label_smoothing", schedules.placed(smoothing, like))
    return smoothing, schedules.check("z_loss", schedules.placed(z_loss, like)), columns.start
