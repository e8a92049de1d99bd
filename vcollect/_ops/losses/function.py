"""A loss over logits as autograd sees it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._ops import planning
from vcollect._ops.autograd import per_row, run_backward, save, types_of
from vcollect._ops.losses import faults
from vcollect._ops.losses.forward import average_over_batch, read_rows
from vcollect._ops.losses.plan import Call
from vcollect._ranks import checks


class LossFunction(torch.autograd.Function):
    """Its arguments are the logits, the `Call`, and the parameters from `row_arguments.for_kernels`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        logits, call, per_call = arguments[:-2], arguments[-2], arguments[-1]
        # What only this node can reach needs none of the checks, or of the time, of a saved tensor.
        value, ctx.kept = _forward(call, logits, per_call)
        save(ctx, *logits, per_call.get("labels", per_call.get("mask")), saved_as=call.plan.saved_as)
        ctx.call, ctx.checked = call, ()
        if call.vocab is not None or call.batch is not None:
            ctx.checked = checks.mesh_to_check(
                call.vocab, None if call.plan.reduction == "none" else call.batch
            )
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        plan, saved = ctx.call.plan, ctx.saved_tensors
        if plan.saved_as is not None and not torch.is_grad_enabled():
            options = plan.gradient, plan.saved_as
            if planned := planning.find(_plan_gradient, (*saved, *upstream), options):
                return _backward(ctx, saved, *upstream, run=planned.run)
        return run_backward(_backward, ctx, saved, upstream)


def without_gradient(*arguments: Any) -> Any:
    return _forward(arguments[-2], arguments[:-2], arguments[-1])[0]


def _forward(
    call: Call, logits: backend.Tensors, per_call: backend.Params
) -> tuple[Any, dict[str, torch.Tensor]]:
    """The value, and the parameters that backward takes from forward."""
    plan = call.plan
    params = {**plan.params, **per_call}
    results, kept, coverage = read_rows(call, logits, params)
    if "totals" in results:
        results = {**results, **average_over_batch(call, results["totals"], params)}
    if plan.raises_on_data:
        faults.raise_any(call, results, coverage, params)
    if "divisor" in results:
        kept["divisor"] = results["divisor"]
    if plan.reduction != "none":
        return results["loss"], kept
    if len(plan.loss.upstream) == 1:
        return results["values"], kept
    # Detached, since autograd forbids changing in place a view that a Function returns.
    return tuple([values.detach() for values in results["values"].unbind()]), kept


def _plan_gradient(untraced: bool, *arguments: Any) -> backend.Planned | Literal[False]:
    """The pass for tensors that need no care from `run_backward`. For any others it gives False."""
    *tensors, request, saved_as = arguments
    saved = tensors[: len(saved_as)]
    if not untraced or types_of(saved) != saved_as or not (saved[-1] is None or saved[-1].is_contiguous()):
        return False
    return backend.plan(request, tuple(saved[:-1]))


def _backward(
    ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor, run: Callable[..., Any] | None = None
) -> tuple[Any, ...]:
    plan = ctx.call.plan
    if ctx.checked:
        checks.same_upstream(ctx.call.name, ctx.checked, *upstream)
    params = {**plan.params, **ctx.kept, "labels" if "ignore_index" in plan.params else "mask": saved[-1]}
    for index, name in enumerate(plan.loss.upstream):
        params[name] = per_row(upstream[index], plan.dtype)
    if plan.saved_as is not None and not _tracing.keeps_graph():
        ctx.kept = None  # as autograd lets go of saved tensors
    return *(run or functools.partial(backend.run, plan.gradient))(tuple(saved[:-1]), params), None, None
