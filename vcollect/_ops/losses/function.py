"""A loss over logits as autograd sees it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect import _tracing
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
        # What only this node can reach needs none of the checks, or of the time, of a saved tensor.
        value, ctx.kept = _forward(call, logits, per_call)
        row_data = per_call.get("labels", per_call.get("mask"))
        saved = logits if row_data is None else (*logits, row_data)
        if call.plan.backward is None:
            save(ctx, *saved)
        else:
            call.plan.backward.save(ctx, saved)
        ctx.call = call
        if call.vocab is not None or call.batch is not None:
            ctx.checked = checks.mesh_to_check(
                call.vocab, None if call.plan.reduction == "none" else call.batch
            )
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        planned, saved = ctx.call.plan.backward, ctx.saved_tensors
        if planned is not None:
            if planned.applies(ctx, saved, upstream):
                return _backward(ctx, saved, *upstream, run=planned.run)
            ctx.saved_as = planned.saved_as
        return run_backward(_backward, ctx, saved, upstream)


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
    params, inputs = ctx.kept.copy(), len(plan.gradient.dtypes)
    if len(saved) > inputs:
        params["labels" if "ignore_index" in plan.params else "mask"] = saved[inputs]
    if plan.reduction == "none":
        for index, param in enumerate(plan.loss.upstream):
            params[param] = per_row(upstream[index], plan.dtype)
    else:
        params["grad_loss"] = upstream[0]
    if plan.backward is not None and not _tracing.keeps_graph():
        ctx.kept = None  # as autograd lets go of saved tensors
    if run is None:
        return *backend.run(plan.gradient, tuple(saved[:inputs]), {**plan.params, **params}), None, None
    return *run(saved[:inputs], params), None, None
