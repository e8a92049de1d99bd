"""A loss over logits as autograd sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops import planning
from vcollect._ops.autograd import per_row, run_backward, save
from vcollect._ops.losses import faults
from vcollect._ops.losses.backward import plan_gradient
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
        ctx.call, ctx.kept_names = call, tuple(kept)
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
        may_be_planned = plan.gradient.saved_as is not None and not torch.is_grad_enabled()
        if may_be_planned and (planned := planning.find(plan_gradient, saved + upstream, (plan.gradient,))):
            return _backward(ctx, saved, *upstream, run=planned.run)
        return run_backward(_backward, ctx, saved, upstream)


# Torch's own `apply` only looks up `backward` anew on each call.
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


def _backward(
    ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor, run: Callable[..., Any] | None = None
) -> tuple[Any, ...]:
    name, plan, vocab, batch = ctx.call
    if vocab is not None or batch is not None:
        checks.same_upstream(name, ctx.checked, *upstream)
    count = len(saved) - len(ctx.kept_names)
    logits, params = tuple(saved[:count]), dict(zip(ctx.kept_names, saved[count:]))  # noqa: B905 (`strict` is slow)
    if plan.reduction == "none":
        for index, param in enumerate(plan.loss.upstream):
            params[param] = per_row(upstream[index], plan.dtype)
    else:
        params["grad_loss"] = upstream[0]
    if run is None:
        return *backend.run(plan.gradient.request, logits, {**plan.gradient.constants, **params}), None, None
    return *run(logits, params), None, None
