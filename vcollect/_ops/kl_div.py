"""KL divergence of probabilities or log-probabilities that may be split by rows, by columns or both."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives
from vcollect._ranks.columns import Coverage
from vcollect._ranks.headers import Mesh
from vcollect._ranks.sharding import UNSPLIT, Sharding, resolve

from . import arguments, dtensors, planning
from .autograd import UNOBSERVED, apply, first_order, save
from .exchange import raises_on_data
from .kl_div_plan import Plan, facts, make_plan, restore_padding, views


def kl_div(
    input: torch.Tensor,
    target: torch.Tensor,
    *,
    reduction: str = "batchmean",
    log_target: bool = False,
    log_input: bool = True,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`F.kl_div` of the whole tensors, from this rank's shards: the terms `target * log(target / input)`.

    Both inputs get gradients. A target of probability 0 contributes 0, with gradient 0.

    Args:
        input: Log-probabilities, or probabilities if `log_input` is False.
        target: Probabilities, or log-probabilities if `log_target` is True. The two broadcast if they are
            not split, and otherwise have one shape.
        reduction: "batchmean" divides the sum by the global size of dimension 0, and "mean" by the global
            number of terms. "sum" does not divide, and "none" returns this rank's terms.
        log_target: Whether `target` holds logarithms.
        log_input: Whether `input` holds logarithms.
        sharding: `batch` splits dimension 0, and `vocab` the last.

    Returns:
        The loss in float32, or in float64 if an input is. A reduced one is the same on every rank.
    """
    if arguments.is_dtensor(input, target):
        split = dtensors.Split({"input": input, "target": target}, sharding, reduction, batch_dims=1)
        value = kl_div(
            *split.locals,
            reduction=reduction,
            log_target=log_target,
            log_input=log_input,
            sharding=split.sharding,
        )
        return split.pointwise(value) if reduction == "none" else split.replicated(value)
    mesh, placement = UNSPLIT if sharding is None else resolve(sharding)
    inputs, options = (input, target), (reduction, log_target, log_input, placement)
    if sharding is None:
        plan = planning.find(make_plan, inputs, options)
        if plan.mode == UNOBSERVED and not plan.needs_views and reduction != "none":
            return plan.read.run(inputs, {})["values"]
    else:
        plan = planning.find_agreed("kl_div", mesh, make_plan, inputs, options, facts, *inputs, placement)
    value = apply(_KlDiv, views(*inputs, plan, mesh[0]), (plan, mesh), _without_gradient, plan.mode)
    return restore_padding(value, plan)


def sum_across(
    total: torch.Tensor, plan: Plan, mesh: Mesh, *, may_wait: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss from each rank's sum, and the global divisor, which is NaN if the shards do not fit."""
    (vocab, batch), columns = mesh, plan.columns
    # After the sum and the divisor come the rows, and then each rank's start and width.
    slots = 0 if vocab is None else 1 if columns is None else 1 + 2 * vocab.size()
    sums = total.new_zeros(2 + slots, dtype=torch.float64)
    sums[0] = total
    sums[1].fill_(plan.divisor)
    fault, raises = None, slots and (may_wait or raises_on_data(total))
    if vocab is not None:
        sums[2].fill_(plan.rows)
        if columns is not None:
            sums[3 + 2 * vocab.rank()].fill_(columns.start)
            sums[4 + 2 * vocab.rank()].fill_(columns.width)
        sums = collectives.total(sums, vocab)
        fits = sums[2] == plan.rows * vocab.size()
        fault = collectives.DIFFERENT_ROWS if raises and not fits else None
        if columns is not None:
            coverage = Coverage(sums[3::2], sums[4::2], columns, vocab)
            fits, fault = fits & coverage.fits(), fault or (coverage.coverage_error() if raises else None)
        sums = torch.where(fits, sums[:2], torch.nan)
    if batch is not None:
        sums = collectives.total(sums, batch)
    if raises and sums[1].isnan():
        raise ValueError(fault or "on another rank of batch, the shards do not tile or differ in their rows")
    divisor = sums[1] * 0 + 1 if plan.reduction == "sum" else sums[1]
    return (sums[0] / divisor).to(plan.dtype), divisor


def check_coverage(
    plan: Plan, mesh: Mesh, device: torch.device, *, may_wait: bool = False
) -> torch.Tensor | None:
    """For pointwise terms: 1, or NaN if the shards do not tile. None if their columns do not matter."""
    vocab, batch = mesh
    if vocab is None or plan.columns is None:
        return None
    nothing, mesh = torch.zeros((), device=device), (vocab, batch if checks.active() else None)
    return sum_across(nothing, plan._replace(reduction="sum"), mesh, may_wait=may_wait)[1]


def _forward(
    input: torch.Tensor, target: torch.Tensor, plan: Plan, mesh: Mesh
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The value, and the divisor if only the device knows it."""
    results = plan.read.run((input, target), {})
    if plan.reduction == "none":
        covered = check_coverage(plan, mesh, input.device)
        return results[0] if covered is None else results[0].mul_(covered), covered
    if mesh[0] is None and mesh[1] is None:
        return results["values"], None
    return sum_across(results["values"], plan, mesh)


def _without_gradient(input: torch.Tensor, target: torch.Tensor, plan: Plan, mesh: Mesh) -> torch.Tensor:
    return _forward(input, target, plan, mesh)[0]


class _KlDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, target: torch.Tensor, plan: Plan, mesh: Mesh) -> torch.Tensor:
        value, divisor = _forward(input, target, plan, mesh)
        save(ctx, input, target, divisor)
        ctx.plan = plan
        ctx.checked = () if plan.reduction == "none" else checks.mesh_to_check(*mesh)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor) -> tuple[Any, ...]:
        input, target, global_divisor = saved
        plan: Plan = ctx.plan
        checks.same_upstream("kl_div", ctx.checked, upstream)
        if global_divisor is not None:
            upstream = (upstream / global_divisor * plan.gradient_scale).to(plan.dtype)
        needs_input, needs_target = ctx.needs_input_grad[:2]
        dims = plan.read.request.dims
        dtypes = input.dtype if needs_input else None, target.dtype if needs_target else None
        params = {**plan.params, "needs_grad_input": needs_input, "needs_grad_target": needs_target}
        if plan.reduction == "none":
            grads = backend.run(
                backend.Map("kl_div.terms_gradient", dims, dtypes), (input, target, upstream), params
            )
        else:
            params["grad_loss"] = upstream
            grads = backend.run(backend.Map("kl_div.gradient", dims, dtypes), (input, target), params)
        return *grads, None, None
