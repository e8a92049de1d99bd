"""Statistics of each row of logits, and losses that are formulas over them."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from vcollect._ranks.sharding import Sharding
from vcollect._tracing import traced_whole_or_not_at_all

from . import arguments, schedules
from .compute import compute
from .linear.logits import Logits, data_of
from .losses import Denominator, Formula, Loss
from .losses.loss import temperature_params
from .losses.row_arguments import as_label
from .schedules import Scheduled

_VALUES = "logprob", "entropy", "logsumexp", "argmax", "kl"


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class LogitStats:
    """What `logit_stats` returns, with None for what was not asked. A row that does not count has zeros.

    Attributes:
        logsumexp: Of logits / temperature, for each row.
        logprob: The log-probability of each of `ids`, in their shape.
        entropy: For each row.
        argmax: The global id of each row's largest logit, or -1 where the row does not count.
        kl: KL(teacher ‖ student), for each row.
    """

    logsumexp: torch.Tensor
    logprob: torch.Tensor | None = None
    entropy: torch.Tensor | None = None
    argmax: torch.Tensor | None = None
    kl: torch.Tensor | None = None


class TokenStats(NamedTuple):
    """What `token_stats` returns. Each has the shape of the labels, and is 0 where the label is ignored."""

    logprob: torch.Tensor
    entropy: torch.Tensor
    logsumexp: torch.Tensor


def logit_stats(
    logits: Logits,
    ids: torch.Tensor | None = None,
    *,
    entropy: bool = False,
    argmax: bool = False,
    teacher: Logits | None = None,
    kl_temperature: Scheduled | None = None,
    temperature: Scheduled = 1.0,
    mask: torch.Tensor | None = None,
    ignore_index: int = -100,
    sharding: Sharding | None = None,
) -> LogitStats:
    """Statistics of each row of `logits / temperature`, from one read and one collective.

    All but `argmax` are differentiable. They make no collective across `sharding.batch`.

    Args:
        logits: [..., classes].
        ids: [...] or [..., K], global class ids, the same on every rank of `sharding.vocab`. They may repeat.
        entropy: Whether to give the entropy.
        argmax: Whether to give the id of the largest logit. Ties go to the lower id, and NaN is the largest.
        teacher: [..., classes], logits for KL(teacher ‖ student). Dense ones can get a gradient.
        kl_temperature: Divides both logits for the KL. By default it is `temperature`.
        temperature: Divides the logits. Like `kl_temperature`, it is a number or a 0-d tensor.
        mask: [...], True or 1 where the row counts.
        ignore_index: An id that has log-probability 0 and no gradient. A row whose ids are all ignored does
            not count. Such a row, like one that `mask` excludes, is never read and may hold NaN.
        sharding: `vocab` splits the classes.
    """
    wanted = Wanted(ids, entropy, argmax, teacher, kl_temperature, temperature, mask, ignore_index)
    return run("logit_stats", logits, wanted, sharding=sharding)


def token_loss(
    fn: Callable[..., Any],
    logits: Logits,
    ids: torch.Tensor | None = None,
    *row_args: Any,
    reduction: str = "mean",
    denominator: Denominator = None,
    entropy: bool = False,
    argmax: bool = False,
    teacher: Logits | None = None,
    kl_temperature: Scheduled | None = None,
    temperature: Scheduled = 1.0,
    mask: torch.Tensor | None = None,
    ignore_index: int = -100,
    sharding: Sharding | None = None,
) -> Any:
    """Reduces `fn(stats, *row_args)` over the rows that count, where `stats` is what `logit_stats` gives.

    The arguments not listed are those of `logit_stats`.

    Args:
        fn: Returns each row's loss, or a tuple of that and metrics for each row. It has to treat the rows
            independently, since it may see them flattened and in chunks. A tensor in its closure gets a
            gradient if it requires one.
        row_args: Tensors whose shape starts with that of the rows, which are cut as the statistics are, and
            get gradients too. A 0-d tensor, or anything but a tensor, is passed on as it is.
        reduction: "mean" divides by the global number of rows that count, and is 0 if none does. "sum" does
            not divide, and "none" returns the loss of each of this rank's rows.
        denominator: What "mean" divides by instead, for gradient accumulation. The same on every rank.
        sharding: `vocab` splits the classes, and `batch` the rows.

    Returns:
        The loss, or if `fn` returns a tuple `(loss, *metrics)`. The metrics are detached and not reduced, and
        are 0 in the rows that do not count.
    """

    def check(*_: object) -> None:
        if not callable(fn):
            raise TypeError(f"fn is {type(fn).__name__}; expected a function of the statistics")

    wanted = Wanted(ids, entropy, argmax, teacher, kl_temperature, temperature, mask, ignore_index)
    formula = Formula(fn, {f"row_args[{index}]": x for index, x in enumerate(row_args)}, check)
    return run(
        "token_loss", logits, wanted, formula, reduction=reduction, denominator=denominator, sharding=sharding
    )


def token_stats(
    logits: Logits,
    target: torch.Tensor,
    *,
    temperature: Scheduled = 1.0,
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
    options = "target", False, True, False, False, None, temperature, ignore_index
    return TokenStats(
        *compute("token_stats", stats_loss, options, (logits,), ("logits",), labels=target, sharding=sharding)
    )


class Wanted(NamedTuple):
    """The arguments of `logit_stats` that say what to find."""

    ids: Any = None
    entropy: bool = False
    argmax: bool = False
    teacher: Any = None
    kl_temperature: Scheduled | None = None
    temperature: Scheduled = 1.0
    mask: torch.Tensor | None = None
    ignore_index: int = -100


@traced_whole_or_not_at_all
def run(
    name: str,
    logits: Logits,
    wanted: Wanted,
    formula: Formula | None = None,
    names: tuple[str, str, str] = ("logits", "teacher", "ids"),
    **options: Any,
) -> Any:
    """The `LogitStats`, or the result of a formula over them. `options` are those of `compute`."""
    ids, has_teacher = wanted.ids, wanted.teacher is not None
    # One id a row is a label, which keeps more digits.
    squeezed = (
        isinstance(ids, torch.Tensor)
        and isinstance(data := data_of(logits), torch.Tensor)
        and data.ndim > 0
        and ids.shape == (*data.shape[:-1], 1)
    )

    def as_stats(outputs: Sequence[torch.Tensor]) -> LogitStats:
        found = dict(
            zip(_outputs(ids is not None, wanted.entropy, wanted.argmax, has_teacher), outputs, strict=True)
        )
        if squeezed:
            found["logprob"] = found["logprob"].unsqueeze(-1)
        if wanted.argmax:  # the kernel counts from 1, and gives 0 or NaN where the row does not count
            found["argmax"] = found["argmax"].nan_to_num(0).long() - 1
        return LogitStats(**found)

    if formula is not None:
        fn = formula.fn
        formula = formula._replace(fn=lambda outputs, *row_args: fn(as_stats(outputs), *row_args))
    of_rows = None if ids is None else names[2], not squeezed, wanted.entropy, wanted.argmax, has_teacher
    result = compute(
        name,
        stats_loss,
        (*of_rows, wanted.kl_temperature, wanted.temperature, wanted.ignore_index),
        (logits, wanted.teacher) if has_teacher else (logits,),
        names[: 1 + has_teacher],
        labels=ids.squeeze(-1) if squeezed else ids,
        labels_name=names[2],
        mask=wanted.mask,
        formula=formula,
        **options,
    )
    return as_stats(result) if formula is None else result


def stats_loss(
    dtype: torch.dtype,
    labels_name: str | None,
    takes_picks: bool,
    entropy: bool,
    argmax: bool,
    has_teacher: bool,
    kl_temperature: Scheduled | None,
    temperature: Scheduled,
    ignore_index: int,
) -> Loss:
    arguments.flag("entropy", entropy)
    arguments.flag("argmax", argmax)
    ignore_index, temperature = (
        arguments.integer("ignore_index", ignore_index),
        schedules.check("temperature", temperature),
    )
    outputs = _outputs(labels_name is not None, entropy, argmax, has_teacher)
    params: dict[str, Any] = {f"grad_{name}": None for name in _VALUES if name not in outputs}
    params.update(temperature_params(temperature), ignore_index=as_label(ignore_index), wants_argmax=argmax)
    options = {"temperature": temperature, "ignore_index": ignore_index, "the statistics": outputs}
    if has_teacher:
        options["kl_temperature"] = kl = (
            temperature if kl_temperature is None else schedules.check("kl_temperature", kl_temperature)
        )
        params.update(temperature_params(kl, "kl_"))
    elif kl_temperature is not None:
        raise ValueError("kl_temperature is given without a teacher; expected both, or temperature alone")
    passes = ("teacher_stats" if has_teacher else "logit_stats",)
    values = _VALUES[: 4 + has_teacher]
    upstream = tuple([f"grad_{name}" for name in outputs if name != "argmax"])
    return Loss(
        passes, params, options, labels_name, values, outputs, upstream, takes_picks, p_index=int(has_teacher)
    )


def _outputs(has_ids: bool, entropy: bool, argmax: bool, has_teacher: bool) -> tuple[str, ...]:
    wanted = {"logprob": has_ids, "entropy": entropy, "logsumexp": True, "kl": has_teacher, "argmax": argmax}
    return tuple([name for name, is_wanted in wanted.items() if is_wanted])
