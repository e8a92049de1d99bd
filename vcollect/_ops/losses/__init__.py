"""What the losses over rows of logits share. A `Loss` says what to compute, and `compute` does the rest.

`plan` checks a call and plans its passes. `forward` runs them, `faults` explains bad data, and `function`
joins forward and backward for autograd.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vcollect._ops import arguments, dtensors, planning
from vcollect._ops.autograd import apply
from vcollect._ops.losses import row_arguments
from vcollect._ops.losses.function import LossFunction, without_gradient
from vcollect._ops.losses.loss import Loss
from vcollect._ops.losses.plan import REDUCTIONS, Call, by_name, facts, plan_for_logits
from vcollect._ops.losses.row_arguments import Denominator
from vcollect._ranks import checks
from vcollect._ranks.sharding import UNSPLIT, Sharding, resolve

__all__ = ["REDUCTIONS", "Denominator", "Loss", "compute"]


def compute(
    name: str,
    describe: Callable[..., Loss],
    options: tuple[Any, ...],
    logits: tuple[torch.Tensor, ...],
    logit_names: tuple[str, ...],
    *,
    labels: torch.Tensor | None = None,
    mask: torch.Tensor | None = None,
    reduction: str = "none",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> Any:
    """The value of a loss, or the tuple of its values, with autograd, on ordinary tensors or DTensors.

    `describe(dtype, *options)` checks the loss's own options. `logits` are in the order of its kernels, and
    `logit_names` are what the user calls them.
    """
    if arguments.is_dtensor(*logits):
        on_shards = functools.partial(
            compute, name, describe, options, logit_names=logit_names, reduction=reduction
        )
        return _on_dtensors(on_shards, logits, logit_names, labels, mask, reduction, denominator, sharding)
    mesh, placement = UNSPLIT if sharding is None else resolve(sharding)
    as_tensor = number = None
    if denominator is not None:
        denominator = row_arguments.as_number_if_possible(denominator, logits[0])
        as_tensor, number = row_arguments.for_plan(denominator)
    tensors = logits[0], logits[1] if len(logits) > 1 else None, labels, mask, as_tensor
    options = logit_names, reduction, number, placement, describe, *options
    if sharding is None:
        plan = planning.find(plan_for_logits, tensors, options)
    else:
        named = by_name(logits, logit_names)
        more = named.values(), labels, mask, denominator, placement
        plan = planning.find_agreed(name, mesh, plan_for_logits, tensors, options, facts, *more)
        for argument, x in named.items():
            checks.expect_shards(argument, x, (-1,), mesh[0])
    params = row_arguments.for_kernels(labels, mask, denominator, logits[0], plan.dtype)
    return apply(LossFunction, logits, (Call(name, plan, *mesh), params), without_gradient, plan.mode)


def _on_dtensors(
    on_shards: Callable[..., Any],
    logits: tuple[torch.Tensor, ...],
    logit_names: tuple[str, ...],
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
) -> Any:
    named = by_name(logits, logit_names)
    split = dtensors.Split(
        named, sharding, reduction, rows=("target", labels) if mask is None else ("mask", mask)
    )
    local = dict(zip(named, split.locals, strict=True))
    value = on_shards(
        tuple([local[each] for each in logit_names]),
        labels=split.rows if mask is None else None,
        mask=None if mask is None else split.rows,
        denominator=dtensors.whole(denominator),
        sharding=split.sharding,
    )
    wrap = split.per_row if reduction == "none" else split.replicated
    return tuple([wrap(each) for each in value]) if isinstance(value, tuple) else wrap(value)
