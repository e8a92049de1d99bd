"""A loss over logits as autograd sees it."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.autograd import per_row, run_backward, save
from vcollect._ops.losses import faults
from vcollect._ops.losses.forward import average_over_batch, read_rows
from vcollect._ops.losses.plan import Call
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
            ctx.checked = checks.mesh_to_check(
                call.vocab, None if call.plan.reduction == "none" else call.batch
            )
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        plan, saved = ctx.call.plan, ctx.saved_tensors
        if plan.mode.untraced and not ctx.checked:
            if (grads := plan.gradient.run_if_known(saved + upstream)) is not None:
                return *grads, None, None
            plan.gradient.learn(saved, upstream, ctx.kept_names + plan.loss.upstream)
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
    if plan.raises_on_data:
        faults.raise_any(call, results, coverage, {**plan.params, **per_call})
    if "divisor" in results:
        kept["divisor"] = results["divisor"]
    if plan.reduction != "none":
        return results["loss"], kept
    if len(plan.loss.upstream) == 1:
        return results["values"], kept
    # Detached, since autograd forbids changing in place a view that a Function returns.
    return tuple([values.detach() for values in results["values"].unbind()]), kept


def _backward(ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor) -> tuple[Any, ...]:
    plan, count = ctx.call.plan, len(saved) - len(ctx.kept_names)
    checks.same_upstream(ctx.call.name, ctx.checked, *upstream)
    params = {**plan.gradient.constants}
    for index, name in enumerate(ctx.kept_names):
        params[name] = saved[count + index]
    for index, name in enumerate(plan.loss.upstream):
        params[name] = per_row(upstream[index], plan.dtype)
    return *backend.run(plan.gradient.request, tuple(saved[:count]), params), None, None
