"""TRL's per-token log-probabilities and metrics, from `logit_stats`."""

import dataclasses
import math

import torch
import torch.nn.functional as F

from vcollect._ops.cross_entropy import cross_entropy
from vcollect._ops.linear.logits import LinearLogits
from vcollect._ops.logit_stats import logit_stats, token_stats
from vcollect.compat._trl.layer import linear_logits

_IGNORED = -100


def chunked_log_probs(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    targets: torch.Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = ("entropy", "log_sum_sq_probs", "mean_logits", "is_top1"),
    support_ids: torch.Tensor | None = None,
    score_ids: torch.Tensor | None = None,
) -> tuple[torch.Tensor | None, ...]:
    """`ChunkedLogProbFunction.apply`, whose `chunk_size` changes no result and is not used.

    Returns:
        For each row the target's log-probability, the entropy, log Σ p², the mean logit, whether the target
        is the argmax, and the log-probabilities of `score_ids`. What was not asked for is None.
    """
    logits = linear_logits(hidden, weight, bias, logit_scale, final_logit_softcapping, round_logits=True)
    # All the ids go into one call, in this order, so that they share its products.
    support = None if support_ids is None else _as_set(support_ids, weight.shape[0])
    scored = None if score_ids is None else score_ids.masked_fill(score_ids < 0, _IGNORED)
    groups = [targets.unsqueeze(1), *[ids for ids in (support, scored) if ids is not None]]
    stats = logit_stats(
        logits,
        torch.cat(groups, 1),
        entropy="entropy" in outputs,
        argmax="is_top1" in outputs,
        temperature=temperature,
    )
    assert stats.logprob is not None
    log_probs = of_target = stats.logprob[:, 0]
    of_scored = None if scored is None else stats.logprob[:, stats.logprob.shape[1] - scored.shape[1] :]
    if support is not None:
        of_support = stats.logprob[:, 1 : 1 + support.shape[1]].masked_fill(support < 0, -math.inf)
        log_probs = _within_support(of_target, of_support, support == targets.unsqueeze(1), stats.logsumexp)
        if scored is not None and of_scored is not None:
            of_scored = (of_scored - of_support.logsumexp(1, keepdim=True)).masked_fill(scored < 0, 0)

    log_sum_sq_probs = mean_logits = None
    with torch.no_grad():
        if "log_sum_sq_probs" in outputs:
            # At half the temperature, a class has the probability p² / Σ p².
            sharpened = token_stats(logits, targets, temperature=temperature / 2).logprob
            log_sum_sq_probs = 2 * of_target - sharpened
        if "mean_logits" in outputs:
            mean_logits = _mean_logits(logits, targets, temperature, stats.logsumexp)
    is_top1 = None if stats.argmax is None else stats.argmax == targets
    results = log_probs, stats.entropy, log_sum_sq_probs, mean_logits, is_top1, of_scored
    # TRL's results are float32 for a float64 layer too.
    return tuple([x.float() if x is not None and x.is_floating_point() else x for x in results])


def _as_set(ids: torch.Tensor, classes: int) -> torch.Tensor:
    """Each row's ids, with padding in the place of repeats and of those that are no class."""
    ids = ids.sort(1).values
    repeats = ids == F.pad(ids, (1, 0), value=_IGNORED)[:, :-1]
    return ids.masked_fill(repeats | (ids < 0) | (ids >= classes), _IGNORED)


def _within_support(
    of_target: torch.Tensor, of_support: torch.Tensor, is_target: torch.Tensor, logsumexp: torch.Tensor
) -> torch.Tensor:
    """The target's log-probability among the support, from log-probabilities among all classes."""
    of_others = of_support.masked_fill(is_target, -math.inf).logsumexp(1)
    log_probs = -F.softplus(of_others - of_target)  # which keeps the digits of a confident row
    # If the support lacks the target, TRL's value counts the target as a member, but its gradient gives the
    # others their probabilities without it. This term is 0, and its gradient is that difference.
    lacks_target = ~is_target.any(1) & (of_others > -math.inf)
    total = (of_others + logsumexp).where(lacks_target, 0)
    return log_probs - log_probs.detach().exp() * (total - total.detach())


def _mean_logits(
    logits: LinearLogits, targets: torch.Tensor, temperature: float, logsumexp: torch.Tensor
) -> torch.Tensor:
    """The mean over the classes of logits / temperature, whose `logsumexp` is known."""
    scale = logits.scale / temperature
    if logits.softcap is not None:
        # With all of the label smoothed away, cross-entropy is the logsumexp less the mean logit.
        cooled = dataclasses.replace(logits, scale=scale, softcap=logits.softcap / temperature)
        return logsumexp - cross_entropy(cooled, targets, label_smoothing=1.0, reduction="none")
    # The mean of a linear layer is the layer of the mean weight. Autocast would round a matrix product.
    mean = (logits.hidden * logits.weight.mean(0, dtype=logsumexp.dtype)).sum(1)
    return scale * (mean if logits.bias is None else mean + logits.bias.mean(dtype=logsumexp.dtype))
