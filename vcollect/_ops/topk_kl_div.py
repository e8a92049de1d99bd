"""KL divergence from a teacher of which only the top k log-probabilities are known."""

import functools
from typing import Any

import torch

from vcollect._ranks.sharding import Sharding

from . import arguments
from .linear.logits import Logits
from .logit_stats import LogitStats, Wanted, run
from .losses import Denominator, Formula
from .losses.plan import LossPlan
from .schedules import Scheduled

PADDING = -100
_RESTS = "bucket", "drop", "zero", "renormalize"
_FLOOR = 1e-7  # of the bucket's mass inside a logarithm: float32 cannot tell less from 0 beside 1
_HIGHEST = 1e-4  # a log-probability that is positive by no more than this has been rounded


def topk_kl_div(
    student: Logits,
    teacher_logprobs: torch.Tensor,
    teacher_ids: torch.Tensor,
    *,
    rest: str = "bucket",
    reverse: bool = False,
    temperature: Scheduled = 1.0,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """KL(teacher ‖ student) from the teacher's log-probabilities of K classes, as a server returns them.

    The arguments not listed are those of `kl_div_with_logits`.

    Args:
        student: [..., classes], logits.
        teacher_logprobs: [..., K], the same on every rank of `sharding.vocab`.
        teacher_ids: [..., K], global class ids. -100 pads, and a row of only padding does not count. An id
            that is given twice counts once.
        rest: What becomes of the other classes. With "bucket" they form one more class on both sides, whose
            mass is taken to be at least 1e-7 inside a logarithm. "drop" leaves their terms out, so the loss
            can be negative. "zero" renormalises the teacher over the ids, and "renormalize" both sides.
        reverse: Whether to compute KL(student ‖ teacher) instead. With "zero" that is infinite, and raises.
        temperature: Divides the student's logits only.
    """
    row_args = {"teacher_logprobs": teacher_logprobs, "teacher_ids": teacher_ids}
    formula = Formula(
        functools.partial(_divergence, rest, reverse),
        row_args,
        functools.partial(_check, rest, reverse),
        fault=_fault,
    )
    wanted, names = (
        Wanted(teacher_ids, temperature=temperature, mask=mask),
        ("student", "teacher", "teacher_ids"),
    )
    return run(
        "topk_kl_div",
        student,
        wanted,
        formula,
        names,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )


def check_options(rest: str, reverse: bool) -> None:
    arguments.choice("rest", rest, _RESTS)
    arguments.flag("reverse", reverse)
    if reverse and rest == "zero":
        raise ValueError(
            "reverse is True with rest 'zero', where the teacher gives the other classes no mass and the "
            "divergence is infinite; expected 'bucket', 'drop' or 'renormalize'"
        )


def _check(rest: str, reverse: bool, plan: LossPlan, labels: Any, logprobs: Any, ids: Any) -> None:
    check_options(rest, reverse)
    arguments.floating("teacher_logprobs", logprobs)
    arguments.tensor("teacher_ids", ids)
    arguments.same_device("teacher_logprobs", logprobs, "teacher_ids", ids)
    if logprobs.shape != ids.shape or not (plan.has_picks or ids.ndim > labels.ndim):
        shapes = f"teacher_logprobs has shape {tuple(logprobs.shape)} and teacher_ids {tuple(ids.shape)}"
        raise ValueError(f"{shapes}; expected [..., K] for both, after the student's leading dimensions")


def _fault(counts: torch.Tensor, logprobs: torch.Tensor, ids: torch.Tensor) -> str | None:
    positive = ((logprobs > _HIGHEST) & (ids != PADDING) & counts[..., None]).nonzero()
    if not len(positive):
        return None
    place = positive[0].tolist()
    return (
        f"teacher_logprobs is {float(logprobs.detach()[tuple(place)]):.6g} at {place}; expected "
        "log-probabilities, which are never positive. Take the log of probabilities, or the log_softmax of "
        "logits"
    )


def _divergence(
    rest: str, reverse: bool, stats: LogitStats, logprobs: torch.Tensor, ids: torch.Tensor
) -> torch.Tensor:
    assert stats.logprob is not None
    is_padding, log_teacher = (ids == PADDING) | _repeats(ids), logprobs.to(stats.logprob.dtype)
    # Where nothing may raise, a positive value makes the loss and its gradient NaN.
    log_teacher = log_teacher + torch.where(log_teacher > _HIGHEST, torch.nan, 0.0)
    log_teacher, log_student = (x.masked_fill(is_padding, -torch.inf) for x in (log_teacher, stats.logprob))
    if rest in ("zero", "renormalize"):
        log_teacher = _renormalised(log_teacher, is_padding)
    if rest == "renormalize":
        log_student = _renormalised(log_student, is_padding)
    log_p, log_q = (log_student, log_teacher) if reverse else (log_teacher, log_student)
    p = log_p.exp()
    divergence = (p * (log_p - log_q).masked_fill(p == 0, 0)).sum(-1)
    if rest != "bucket":
        return divergence
    rest_p, rest_q = (1 - p.sum(-1)).clamp(min=0), 1 - log_q.exp().sum(-1)
    return divergence + rest_p * (rest_p.clamp(min=_FLOOR) / rest_q.clamp(min=_FLOOR)).log()


def _repeats(ids: torch.Tensor) -> torch.Tensor:
    """Which ids have come earlier in their row, as when a server puts the sampled token first."""
    ordered, order = ids.sort(stable=True)
    is_repeat = torch.nn.functional.pad(ordered[..., 1:] == ordered[..., :-1], (1, 0))
    return torch.zeros_like(is_repeat).scatter(-1, order, is_repeat)


def _renormalised(log_p: torch.Tensor, is_padding: torch.Tensor) -> torch.Tensor:
    """A row of only padding becomes uniform, since NaN would reach its gradient."""
    return log_p.masked_fill(is_padding.all(-1, keepdim=True), 0).log_softmax(-1)
