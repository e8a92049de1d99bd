"""A loss over logits as autograd sees it."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.autograd import first_order, per_row, save
from vcollect._ops.losses import faults
from vcollect._ops.losses.forward import average_over_batch, read_rows
from vcollect._ops.losses.plan import Call, LossPlan
from vcollect._ranks import checks


class LossFunction(torch.autograd.Function):
    """Its arguments are the logits, the `Call`, and the parameters from `row_arguments.for_kernels`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> Any:
        logits, (call, per_call) = arguments[:-2], arguments[-2:]
        value, kept = _forward(call, logits, per_call)
        for name in ("labels", "mask"):
            if name in per_call:
                kept[name] = per_call[name]
        save(ctx, *logits, *kept.values())
        ctx.call, ctx.kept_names = call, tuple(kept)
        ctx.checked = checks.mesh_to_check(call.vocab, call.batch if "divisor" in kept else None)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], *upstream: torch.Tensor) -> tuple[Any, ...]:
        plan, count = ctx.call.plan, len(saved) - len(ctx.kept_names)
        checks.same_upstream(ctx.call.name, ctx.checked, *upstream)
        params = {**plan.params}
        for index, name in enumerate(ctx.kept_names):
            params[name] = saved[count + index]
        for index, name in enumerate(plan.loss.upstream):
            params[name] = per_row(upstream[index], plan.dtype)
        return *grad_logits(plan, tuple(saved[:count]), params, ctx.needs_input_grad), None, None


def without_gradient(*arguments: Any) -> Any:
    return _forward(arguments[-2], arguments[:-2], arguments[-1])[0]


def grad_logits(
    plan: LossPlan,
    logits: backend.Tensors,
    params: dict[str, Any],
    needed: Sequence[bool],
    *,
    overwrite: bool = False,
) -> list[torch.Tensor | None]:
    """The gradient of each of the logits that is `needed`, in one pass."""
    dtypes = tuple([x.dtype if needed[index] else None for index, x in enumerate(logits)])
    params["needs_grad_p"] = needed[0]
    width, dims = plan.columns.width if plan.is_padded else None, (logits[0].ndim - 1,)
    request = backend.Map(
        f"{plan.loss.passes[-1]}.gradient", dims, dtypes, plan.loss.transform, width, overwrite
    )
    return backend.run(request, logits, params)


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
