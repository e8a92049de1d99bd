"""The one way in for every loss over logits, whether those are dense, linear or DTensors."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from vcollect._ops import dtensors, planning
from vcollect._ops.autograd import apply
from vcollect._ops.dtensor_logits import has_dtensor, split_logits
from vcollect._ops.linear import function as linear
from vcollect._ops.linear import plan as linear_plan
from vcollect._ops.linear import small
from vcollect._ops.linear.logits import LinearLogits, Logits, data_of
from vcollect._ops.losses import Denominator, Formula, Loss, row_arguments
from vcollect._ops.losses import formula as formulas
from vcollect._ops.losses.function import LossFunction, without_gradient
from vcollect._ops.losses.plan import Call, by_name, facts, plan_for_logits
from vcollect._ranks import checks
from vcollect._ranks.sharding import UNSPLIT, Sharding, resolve
from vcollect._tracing import traced_whole_or_not_at_all


@traced_whole_or_not_at_all
def compute(
    name: str,
    describe: Callable[..., Loss],
    options: tuple[Any, ...],
    logits: tuple[Any, ...],
    logit_names: tuple[str, ...],
    *,
    labels: torch.Tensor | None = None,
    labels_name: str = "target",
    mask: torch.Tensor | None = None,
    reduction: str = "none",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
    formula: Formula | None = None,
) -> Any:
    """The value of a loss, the tuple of its outputs, or the result of a formula over those, with autograd.

    `describe(dtype, *options)` checks the loss's own options. `logits` are in the order of its kernels, and
    `logit_names` are what the user calls them.
    """
    like, is_linear = logits[0], False
    if type(like) is not torch.Tensor or type(logits[-1]) is not torch.Tensor:
        if has_dtensor(*logits):
            run = functools.partial(
                compute, name, describe, options, logit_names=logit_names, reduction=reduction
            )
            rows = labels_name, labels, mask, denominator, formula
            return _on_dtensors(run, logits, logit_names, reduction, sharding, *rows)
        if is_linear := isinstance(like, LinearLogits) or isinstance(logits[-1], LinearLogits):
            like = data_of(logits[logit_names.index(min(logit_names))])  # the student's
    mesh, placement = UNSPLIT if sharding is None else resolve(sharding)
    as_tensor = number = None
    own_options = options
    if denominator is not None:
        denominator = row_arguments.as_number_if_possible(denominator, like)
        as_tensor, number = row_arguments.for_plan(denominator)
    options = logit_names, formula is not None, reduction, number, placement, describe, *options
    make: Callable[..., Any] = plan_for_logits
    tensors: tuple[Any, ...] = like, logits[1] if len(logits) > 1 else None, labels, mask, as_tensor
    if is_linear:
        of_layers, settings = linear_plan.take_apart(logits)
        make, tensors, options = linear_plan.make, (*of_layers, *tensors[2:]), (settings, *options)

    if sharding is None and formula is None:
        plan = planning.find(make, tensors, options)
        if is_linear and name == "cross_entropy" and labels is not None and small.suits(plan, logits[0]):
            labels = labels.clone()  # whose memory the caller of a reduced loss may use again at once
            dense = (small.logits_of(logits[0], labels, plan.loss.params["ignore_index"]),)
            more: dict[str, Any] = {"labels": labels, "reduction": reduction, "denominator": denominator}
            return compute(name, describe, own_options, dense, logit_names, **more)
    else:
        named = by_name(logits, logit_names)
        find = functools.partial(_find_and_check, make, tensors, options, formula, like, labels)
        more = {
            "named": named,
            "labels": labels,
            "mask": mask,
            "denominator": denominator,
            "placement": placement,
        }
        plan = checks.validate(
            name, mesh, like, find, functools.partial(linear_plan.facts if is_linear else facts, **more)
        )
        _expect_shards(named, mesh[0])

    if is_linear:
        params = row_arguments.for_kernels(labels, mask, denominator, like, plan.loss.dtype)
        return linear.compute(Call(name, plan.loss, *mesh, []), plan.chunks, logits, params, formula)
    params = row_arguments.for_kernels(labels, mask, denominator, like, plan.dtype)
    if formula is None:
        return apply(LossFunction, logits, (Call(name, plan, *mesh), params), without_gradient, plan.mode)
    call = Call(name, plan, *mesh, [])
    outputs = apply(LossFunction, logits, (call, params), without_gradient, plan.mode)
    return formulas.finish(call, formula, outputs, params)


def _find_and_check(
    make: Callable[..., Any],
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    formula: Formula | None,
    like: torch.Tensor,
    labels: torch.Tensor | None,
) -> Any:
    """The plan, which knows nothing of a formula's own arguments."""
    plan = planning.find(make, tensors, options)
    if formula is not None:
        if formula.check is not None:
            formula.check(plan.loss if make is linear_plan.make else plan, labels, *formula.row_args.values())
        formulas.check_row_args(formula, like)
    return plan


def _expect_shards(named: dict[str, Logits], vocab: Any) -> None:
    for name, x in named.items():
        if isinstance(x, LinearLogits):
            checks.expect_shards(f"{linear_plan.prefix_of(name)}weight", x.weight, (0,), vocab)
        elif name != "the class weights":
            checks.expect_shards(name, x, (-1,), vocab)


def _on_dtensors(
    run: Callable[..., Any],
    logits: tuple[Any, ...],
    logit_names: tuple[str, ...],
    reduction: str,
    sharding: Sharding | None,
    labels_name: str,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator: Denominator,
    formula: Formula | None,
) -> Any:
    named = by_name(logits, logit_names)
    split = split_logits(named, sharding, reduction)
    local = dict(zip(named, split.locals, strict=True))
    labels, mask = split.local_rows(labels_name, labels), split.local_rows("mask", mask)
    if formula is not None:
        row_args = {
            name: split.local_rows(name, x) if formulas.has_rows(x) else dtensors.whole(x)
            for name, x in formula.row_args.items()
        }
        formula = formula._replace(row_args=row_args)
        is_cut = data_of(split.locals[0]).shape[:-1] != data_of(next(iter(named.values()))).shape[:-1]
        if is_cut and (sharding is None or sharding.batch is None):
            formula = formulas.without_shared_gradients(formula)
    result = run(
        tuple([local[each] for each in logit_names]),
        labels=labels,
        mask=mask,
        denominator=dtensors.whole(denominator),
        sharding=split.sharding,
        formula=formula,
    )
    wrap = split.per_row if reduction == "none" else split.replicated
    if not isinstance(result, tuple):
        return wrap(result)
    return wrap(result[0]), *[split.per_row(each) for each in result[1:]]
