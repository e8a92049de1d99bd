"""KL and Jensen-Shannon divergence between a student's and a teacher's logits."""

from typing import TypeVar

import numpy as np
import torch

from vcollect._ranks.sharding import Sharding

from . import arguments, schedules
from .compute import compute
from .linear.logits import Logits
from .losses import Denominator, Loss
from .losses.loss import temperature_params
from .schedules import Scheduled

T = TypeVar("T")


def kl_div_with_logits(
    student: Logits,
    teacher: Logits,
    *,
    temperature: Scheduled = 1.0,
    reverse: bool = False,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """KL(teacher ‖ student) of the softmaxes over the whole vocabulary, from this rank's logits.

    Either input gets a gradient if it requires one, but for a linear teacher. Columns of -inf are safe.

    Args:
        student: [..., classes].
        teacher: [..., classes].
        temperature: Divides the logits: a number or a 0-d tensor. The loss is not multiplied by its square.
        reverse: Whether to compute KL(student ‖ teacher) instead.
        mask: [...], True or 1 where the row counts. Any other row may hold NaN; its loss and gradient are 0.
        reduction: "mean" divides by the global number of rows that count, and is 0 if none does. "sum" does
            not divide, and "none" returns the loss of each of this rank's rows.
        denominator: What "mean" divides by instead, for gradient accumulation. The same on every rank.
        sharding: `vocab` splits the classes, and `batch` the rows.

    Returns:
        The loss in float32, or in float64 if an input is. It is never negative.
    """
    return compute(
        "kl_div_with_logits",
        kl_loss,
        (temperature, reverse),
        *p_and_q(student, teacher, reverse is True),
        mask=mask,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )


def jsd_with_logits(
    student: Logits,
    teacher: Logits,
    *,
    beta: Scheduled = 0.5,
    temperature: Scheduled = 1.0,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """β·KL(teacher ‖ M) + (1 - β)·KL(student ‖ M), where M = β·teacher + (1 - β)·student.

    `beta=0` means KL(teacher ‖ student), and `beta=1` the reverse. Between them the logits are read
    twice, with two collectives. `beta` may be a 0-d tensor. The other arguments are those of
    `kl_div_with_logits`.
    """
    return compute(
        "jsd_with_logits",
        jsd_loss,
        (temperature, beta),
        *p_and_q(student, teacher, _is_one(beta)),
        mask=mask,
        reduction=reduction,
        denominator=denominator,
        sharding=sharding,
    )


def p_and_q(student: T, teacher: T, reverse: bool) -> tuple[tuple[T, T], tuple[str, str]]:
    """The two sides of KL(p ‖ q), and their names. From here to the kernel they stay in this order."""
    if reverse:
        return (student, teacher), ("student", "teacher")
    return (teacher, student), ("teacher", "student")


def kl_loss(dtype: torch.dtype, temperature: Scheduled, reverse: bool) -> Loss:
    arguments.flag("reverse", reverse)
    temperature = schedules.check("temperature", temperature)
    return Loss(
        ("kl_logits",), temperature_params(temperature), {"temperature": temperature, "reverse": reverse}
    )


def jsd_loss(dtype: torch.dtype, temperature: Scheduled, beta: Scheduled) -> Loss:
    beta, temperature = schedules.check("beta", beta), schedules.check("temperature", temperature)
    params, options = temperature_params(temperature), {"temperature": temperature, "beta": beta}
    if not isinstance(beta, torch.Tensor) and (beta == 0 or beta == 1):
        return Loss(("kl_logits",), params, options)
    share_p, share_q = _shares(beta, dtype)
    mixture = {"share_p": share_p, "share_q": share_q, "lowest_logit": -1e4 / params["rate"]}
    return Loss(("kl_logits", "jsd"), {**params, **mixture}, options)


def _is_one(beta: object) -> bool:
    """As `jsd_loss` will find, which checks it."""
    beta = schedules.at_hand(beta)
    if isinstance(beta, (np.integer, np.floating)):
        beta = float(beta)
    return isinstance(beta, (int, float)) and beta == 1


def _shares(beta: Scheduled, dtype: torch.dtype) -> tuple[Scheduled, Scheduled]:
    """beta and 1 - beta, such that they still add up to 1 once they are rounded to `dtype`."""
    if isinstance(beta, torch.Tensor):
        least = beta.minimum(1 - beta)
        least = least.clamp(min=1e-37).masked_fill(least == 0, 0).to(dtype)
        return least.where(beta < 0.5, 1 - least), (1 - least).where(beta < 0.5, least)
    small = min(beta, 1 - beta)
    if dtype is torch.float32:
        small = max(small, 1e-37)
        scaled = small * (2**29 + 1)
        small = scaled - (
            scaled - small
        )  # Veltkamp's rounding to 24 bits, in plain arithmetic for torch.compile
    return (small, 1 - small) if beta < 0.5 else (1 - small, small)
