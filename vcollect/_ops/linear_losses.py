"""Losses fused with the output layer: the public functions."""

from collections.abc import Callable
from typing import Any

import torch

from vcollect._ranks import checks
from vcollect._ranks.sharding import Sharding, resolve

from . import linear_chunks, planning
from .cross_entropy import cross_entropy_loss
from .divergences import kl_loss, p_and_q
from .linear_chunks import Layer
from .linear_plan import PREFIXES, Tensors, autocast_dtype, facts, make_plan
from .losses import Denominator, Loss, row_arguments
from .losses.plan import Call


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    chunk_size: int | None = None,
    reduce_hidden_grad: bool = True,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, without the whole logits ever existing.

    The arguments not listed are those of `cross_entropy`.

    Args:
        hidden: [..., H], the same on every rank of `sharding.vocab`.
        weight: [classes, H], this rank's rows of the output layer.
        target: [...], global class ids.
        bias: [classes].
        chunk_size: How many rows have their logits at once, the same on every rank of `sharding.vocab`. By
            default, those that take about 1 GiB on a GPU, and if `weight` is whole and trained, up to its
            size more. A split vocabulary with no `vocab_size` is taken to have 131072 classes.
        reduce_hidden_grad: Whether to sum the gradient of `hidden` across `sharding.vocab`. Pass False if
            `hidden` has already been through `replicate`, or the like.
    """
    return _untraced(
        "linear_cross_entropy",
        cross_entropy_loss,
        (ignore_index, label_smoothing),
        [(hidden, weight, bias)],
        0,
        target,
        None,
        chunk_size,
        reduce_hidden_grad,
        reduction,
        denominator,
        sharding,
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
    temperature: float = 1.0,
    reverse: bool = False,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`kl_div_with_logits` of two output layers, without the whole logits of either ever existing.

    **The teacher gets no gradient**, even if it requires one. Its H and dtype may differ from the student's.
    The other arguments are those of `linear_cross_entropy` and `kl_div_with_logits`.
    """
    return _untraced(
        "linear_kl_div",
        kl_loss,
        (temperature, reverse),
        [(hidden, weight, bias), (teacher_hidden, teacher_weight, teacher_bias)],
        p_and_q(hidden, teacher_hidden, reverse is True)[1].index("student"),
        None,
        mask,
        chunk_size,
        reduce_hidden_grad,
        reduction,
        denominator,
        sharding,
    )


def _untraced(*args: Any) -> torch.Tensor:
    """`_run`, at one break of a compiled graph. Traced, it breaks at many places, and crashes torch 2.11."""
    # Not as a decorator, which would import the compiler along with vcollect.
    return (torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run)(*args)


def _run(
    name: str,
    describe: Callable[..., Loss],
    options: tuple[Any, ...],
    given: list[Tensors],
    student_index: int,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    chunk_size: int | None,
    reduce_hidden_grad: bool,
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
) -> torch.Tensor:
    """`given` has the student's tensors, then any teacher's. `losses.compute` describes the rest.

    `student_index` is the place of the student's logits among those that the loss takes.
    """
    (mesh, placement), hidden, has_teacher = resolve(sharding), given[0][0], len(given) > 1
    denominator = row_arguments.as_number_if_possible(denominator, hidden)
    as_tensor, number = row_arguments.for_plan(denominator)
    tensors = *given[0], *(given[1] if has_teacher else (None, None, None)), labels, mask, as_tensor
    of_layers = has_teacher, autocast_dtype(hidden), chunk_size, reduce_hidden_grad
    options = *of_layers, reduction, number, placement, describe, *options
    plan = planning.find_agreed(
        name, mesh, make_plan, tensors, options, facts, given, labels, mask, denominator, placement
    )

    student, *teachers = [Layer(*each, dtype) for each, dtype in zip(given, plan.dtypes, strict=True)]
    for prefix, (_, weight, _) in zip(PREFIXES, given, strict=False):
        checks.expect_shards(f"{prefix}weight", weight, (0,), mesh[0])
    per_call = row_arguments.for_kernels(labels, mask, denominator, hidden, plan.loss.dtype)
    call = Call(name, plan.loss, *mesh)
    job = linear_chunks.Job(call, teachers, student_index, per_call, plan.chunk_size, reduce_hidden_grad)
    return linear_chunks.compute(job, student)
