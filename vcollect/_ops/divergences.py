"""KL and Jensen-Shannon divergence between a student's and a teacher's logits."""

import torch

from vcollect._ranks.sharding import Sharding

from . import arguments
from .class_arguments import Denominator, run
from .class_loss import Loss


def kl_div_with_logits(
    student: torch.Tensor,
    teacher: torch.Tensor,
    *,
    temperature: float = 1.0,
    reverse: bool = False,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """KL(teacher ‖ student) of the softmaxes over the whole vocabulary, from this rank's logits.

    Either input gets a gradient if it requires one. Columns of -inf are safe.

    Args:
        student: [..., classes].
        teacher: [..., classes].
        temperature: Divides the logits. The loss is not multiplied by its square.
        reverse: Whether to compute KL(student ‖ teacher) instead.
        mask: [...], True or 1 where the row counts. Any other row may hold NaN; its loss and gradient are 0.
        reduction: "mean" divides by the global number of rows that count, and is 0 if none does. "sum" does
            not divide, and "none" returns the loss of each of this rank's rows.
        denominator: What "mean" divides by instead, for gradient accumulation. The same on every rank.
        sharding: `vocab` splits the classes, and `batch` the rows.

    Returns:
        The loss in float32, or in float64 if an input is. It is never negative.
    """
    logits = {"student": student, "teacher": teacher}
    return run(
        "kl_div_with_logits",
        lambda: kl_loss(temperature, reverse),
        logits,
        mask,
        reduction,
        denominator,
        sharding,
    )[0]


def jsd_with_logits(
    student: torch.Tensor,
    teacher: torch.Tensor,
    *,
    beta: float = 0.5,
    temperature: float = 1.0,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """β·KL(teacher ‖ M) + (1 - β)·KL(student ‖ M), where M = β·teacher + (1 - β)·student.

    `beta=0` means KL(teacher ‖ student), and `beta=1` the reverse. Between them the logits are read
    twice, with two collectives. The other arguments are those of `kl_div_with_logits`.
    """
    logits = {"student": student, "teacher": teacher}
    return run(
        "jsd_with_logits", lambda: jsd_loss(temperature, beta), logits, mask, reduction, denominator, sharding
    )[0]


def kl_loss(temperature: float, reverse: bool) -> Loss:
    """Checks the options of KL. The kernels take first the side that weights the sum."""
    arguments.flag("reverse", reverse)
    return Loss("kl_div_with_logits", ("kl_logits",), arguments.temperature(temperature), swapped=not reverse)


def jsd_loss(temperature: float, beta: float) -> Loss:
    """Checks the options of JSD."""
    beta = arguments.fraction("beta", beta)
    stages = ("kl_logits",) if beta == 0 or beta == 1 else ("kl_logits", "jsd")
    return Loss("jsd_with_logits", stages, arguments.temperature(temperature), beta, swapped=beta != 1)
