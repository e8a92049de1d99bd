"""A loss over logits as autograd sees it."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.autograd import per_row, run_backward, save
from vcollect._ops.losses import faults, picks
from vcollect._ops.losses.forward import average_over_batch, outputs_of, read_rows
from vcollect._ops.losses.plan import Call, LossPlan
from vcollect._ranks import checks


class LossFunction(torch.autograd.Function):
    """Its arguments are the logits, the `Call`, and the parameters from `row_arguments.for_kernels`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        logits, call, per_call = arguments[:-2], arguments[-2], arguments[-1]
        value, kept = _forward(call, logits, per_call)
        if "labels" in per_call:
            kept["labels"] = per_call["labels"]
        ctx.call, ctx.kept_names, ctx.checked = call, tuple(kept), ()
        if call.plan.mode.untraced:
            call.plan.gradient.save(ctx, (*logits, *kept.values()))
        else:
            save(ctx, *logits, *kept.values())
        if call.vocab is not None or call.batch is not None:
            ctx.checked = checks.mesh_to_check(call.vocab, None if call.plan.per_row else call.batch)
        if type(value) is tuple and len(value) > len(call.plan.loss.upstream):
            ctx.mark_non_differentiable(*value[len(call.plan.loss.upstream) :])
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        plan, saved = ctx.call.plan, ctx.saved_tensors
        if len(upstream) > 1:
            upstream = upstream[: len(plan.loss.upstream)]
        if plan.mode.untraced and not ctx.checked:
            if not plan.has_picks:
                if (grads := plan.gradient.run_if_known(saved + upstream)) is not None:
                    return *grads, None, None
                plan.gradient.learn(saved, upstream, ctx.kept_names + plan.loss.upstream)
            elif (steps := plan.gradient.steps_if_known(saved, upstream)) is not None:
                logits, params = _for_gradient(ctx, saved, upstream)
                return *picks.gradient(plan, plan.gradient.request, logits, params, steps), None, None
        return run_backward(_backward, ctx, saved, upstream)


# Torch's own `apply` finds out on each call which kind of backward a Function has.
LossFunction._backward_cls.apply = LossFunction.backward  # type: ignore[attr-defined]


def without_gradient(*arguments: Any) -> Any:
    return _forward(arguments[-2], arguments[:-2], arguments[-1])[0]


def _forward(
    call: Call, logits: backend.Tensors, per_call: backend.Params
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The value, and the parameters that backward takes from forward."""
    plan = call.plan
    results, kept, coverage = read_rows(call, logits, per_call)
    if "totals" in results:
        results = {**results, **average_over_batch(call, results["totals"], {**plan.params, **per_call})}
    if call.coverages is not None:
        if plan.raises_on_data:
            call.coverages.append(coverage)
        return (*outputs_of(plan, results), results["row_status"]), kept
    if plan.raises_on_data:
        faults.raise_any(call, results, coverage, {**plan.params, **per_call})
    if "divisor" in results:
        kept["divisor"] = results["divisor"]
    if not plan.per_row:
        return results["loss"], kept
    return results["values"] if len(plan.loss.values) == 1 else outputs_of(plan, results), kept


def gradient_of(
    plan: LossPlan, request: backend.Map, logits: backend.Tensors, params: backend.Params
) -> list[torch.Tensor | None]:
    """The gradients of the logits. `params` are all that the map takes."""
    return (
        picks.gradient(plan, request, logits, params)
        if plan.has_picks
        else backend.run(request, logits, params)
    )


def _backward(ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor) -> tuple[Any, ...]:
    plan = ctx.call.plan
    checks.same_upstream(ctx.call.name, ctx.checked, *upstream)
    return *gradient_of(plan, plan.gradient.request, *_for_gradient(ctx, saved, upstream)), None, None


def _for_gradient(
    ctx: Any, saved: Sequence[Any], upstream: Sequence[torch.Tensor]
) -> tuple[backend.Tensors, backend.Params]:
    """The logits and the parameters."""
    plan, count = ctx.call.plan, len(saved) - len(ctx.kept_names)
    params = {**plan.gradient.constants}
    for index, name in enumerate(ctx.kept_names):
        params[name] = saved[count + index]
    for index, name in enumerate(plan.loss.upstream):
        params[name] = per_row(upstream[index], plan.dtype)
    return tuple(saved[:count]), params
