"""A loss over logits as autograd sees it."""

import functools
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
        value, kept = _forward(call, logits, per_call)
        inputs = (*logits, per_call["labels"]) if "labels" in per_call else logits
        if call.plan.backward is not None and call.plan.backward.try_save(ctx, inputs):
            ctx.kept = kept  # nothing else can reach these, so they need none of a saved tensor's checks
        else:
            ctx.kept, ctx.kept_names = None, tuple(kept)
            save(ctx, *inputs, *kept.values())
        ctx.call = call
        if call.vocab is not None or call.batch is not None:
            ctx.checked = checks.mesh_to_check(
                call.vocab, None if call.plan.reduction == "none" else call.batch
            )
        return value

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        saved, kept = ctx.saved_tensors, ctx.kept
        if kept is None:
            return run_backward(_backward_from_saved, ctx, saved, upstream)
        planned = ctx.call.plan.backward
        if planned.applies(ctx, saved, upstream):
            if not _tracing.keeps_graph():
                ctx.kept = None  # as autograd lets go of saved tensors
            return _backward(kept, planned.run, ctx, saved, *upstream)
        ctx.saved_as = planned.saved_as
        return run_backward(functools.partial(_backward, kept, None), ctx, saved, upstream)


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


def _backward_from_saved(ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor) -> tuple[Any, ...]:
    inputs = len(saved) - len(ctx.kept_names)
    kept = {name: saved[inputs + index] for index, name in enumerate(ctx.kept_names)}
    return _backward(kept, None, ctx, saved[:inputs], *upstream)


def _backward(
    kept: dict[str, torch.Tensor],
    run: Callable[..., Any] | None,
    ctx: Any,
    inputs: Sequence[Any],
    *upstream: torch.Tensor,
) -> tuple[Any, ...]:
    """`inputs` are the logits and then any labels. `run` is the planned pass, if that applies."""
    name, plan, vocab, batch = ctx.call
    if vocab is not None or batch is not None:
        checks.same_upstream(name, ctx.checked, *upstream)
    params, count = {**kept}, len(plan.gradient.dtypes)
    if len(inputs) > count:
        params["labels"] = inputs[count]
    if plan.reduction == "none":
        for index, param in enumerate(plan.loss.upstream):
            params[param] = per_row(upstream[index], plan.dtype)
    else:
        params["grad_loss"] = upstream[0]
    if run is None:
        return *backend.run(plan.gradient, tuple(inputs[:count]), {**plan.params, **params}), None, None
    return *run(inputs[:count], params), None, None
