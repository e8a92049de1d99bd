"""A loss over `LinearLogits` as autograd sees it."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.autograd import apply, first_order, save_to_use_up, use_up
from vcollect._ops.linear import operators, unscaled
from vcollect._ops.linear.chunked_formula import ChunkedFormula, TrainedClosure
from vcollect._ops.linear.chunks import Inputs, Selection, with_row_index
from vcollect._ops.linear.forward import Found, forward
from vcollect._ops.linear.logits import Logits
from vcollect._ops.linear.plan import EARLY, LATE, PER_ROW, ChunkPlan, tensors_of
from vcollect._ops.losses import formula as formulas
from vcollect._ops.losses.formula import Formula, RowLosses
from vcollect._ops.losses.plan import Call
from vcollect._ranks import checks


def compute(
    call: Call, plan: ChunkPlan, logits: Sequence[Logits], params: backend.Params, formula: Formula | None
) -> Any:
    """`params` are those of `row_arguments.for_kernels`."""
    inputs = [x for each in logits for x in tensors_of(each)]
    # A teacher that requires a gradient gets none.
    inputs = [
        x.detach() if not plan.needs[at] and _would_be_recorded(x) else x for at, x in enumerate(inputs)
    ]
    per_row: backend.Params = {name: params[name] for name in ("labels", "mask") if name in params}
    if not torch.compiler.is_compiling():  # whose operator does this, and keeps no logits
        per_row = with_row_index(call, plan, inputs[0], per_row)
        rows = Selection(inputs[0].shape[:-1], per_row.get("row_index")).size
        # A trained argument that `fn` does not use gets zeros from EARLY, and would get None from LATE.
        has_trained_args = formula is not None and any(map(_would_be_recorded, formula.row_args.values()))
        if plan.when == EARLY and 0 < rows <= plan.whole_size and not has_trained_args:
            plan = plan._replace(when=LATE, chunk_size=rows)
            if "labels" in per_row:  # whose memory the caller of a reduced loss may use again at once
                per_row = {**per_row, "labels": per_row["labels"].clone()}
    if plan.when == EARLY:
        try:
            return _with_early_gradient(call, plan, inputs, per_row, params, formula)
        except TrainedClosure:
            plan = plan._replace(when=LATE)
    outputs = apply(_PerRowOutputs, inputs, (call, plan, per_row), _without_gradient)
    return formulas.finish(call, formula, outputs, params)


def _with_early_gradient(
    call: Call,
    plan: ChunkPlan,
    inputs: Inputs,
    per_row: backend.Params,
    params: backend.Params,
    formula: Formula | None,
) -> Any:
    data, indices = (
        [None if x is None else x.detach() for x in inputs],
        [at for at, needed in enumerate(plan.needs) if needed],
    )
    trained, more_totals = [inputs[at] for at in indices], []
    if formula is None:
        found = operators.forward(call, plan, data, per_row)
        rows = RowLosses(found["loss"], None)
    else:
        chunked = ChunkedFormula(formula, len(call.plan.loss.upstream), trained)
        found = forward(call, plan, data, per_row, chunked.upstream_of)
        rows = formulas.agreed(call, found["row_status"], chunked.result)
        trained, more_totals = trained + chunked.trained, chunked.totals()
    # The batch's collective comes after the loop, since its ranks may have different numbers of chunks.
    loss, divisor = formulas.reduce(call, rows.losses, found["row_status"], params, formula)
    parts = [x for at in indices for x in unscaled.parts(found, at)] + [
        x for total in more_totals for x in (total, None, None)
    ]
    return formulas.with_metrics(apply(_ScaledTotals, trained, (call, loss, divisor, parts)), rows)


def _would_be_recorded(x: object) -> bool:
    return isinstance(x, torch.Tensor) and x.requires_grad and torch.is_grad_enabled()


class _ScaledTotals(torch.autograd.Function):
    """Returns a reduced loss, and gives the inputs the gradients that forward has formed, undivided."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        inputs, (call, loss, divisor, parts) = arguments[:-4], arguments[-4:]
        save_to_use_up(ctx, divisor, *parts, *inputs)  # the inputs, so that a second derivative raises
        ctx.name, ctx.checked = call.name, checks.mesh_to_check(call.vocab, call.batch)
        return loss.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor) -> tuple[Any, ...]:
        checks.same_upstream(ctx.name, ctx.checked, upstream)
        count, factor, grads = len(saved) // 4, upstream / saved[0], []
        for index, x in enumerate(saved[-count:] if count else ()):
            total, scales, rest = saved[1 + 3 * index : 4 + 3 * index]
            grads.append(unscaled.scaled(total, scales, rest, factor, x.dtype, use_up(ctx, [total])))
        return *grads, None, None, None, None


def _outputs(call: Call, found: Found) -> tuple[torch.Tensor, ...]:
    return tuple([found[name] for name in (*call.plan.loss.outputs, "row_status")])


def _without_gradient(*arguments: Any) -> tuple[torch.Tensor, ...]:
    call, plan, per_row = arguments[-3:]
    return _outputs(call, operators.forward(call, plan, arguments[:-3], per_row))


class _PerRowOutputs(torch.autograd.Function):
    """Its arguments are the `Inputs`, the `Call`, the `ChunkPlan`, and the rows' parameters by name."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[torch.Tensor, ...]:
        inputs: Inputs = arguments[:-3]
        call, plan, per_row = arguments[-3:]
        found, loss = operators.forward(call, plan, inputs, per_row), call.plan.loss
        kept = {name: x for name, x in found.items() if name not in loss.outputs}
        if plan.when == PER_ROW and len(loss.upstream) == 1:
            # Backward does not read a frozen input, whose owner may release it after forward.
            inputs = [x if plan.needs[index] else None for index, x in enumerate(inputs)]
        elif "labels" in per_row:
            kept["labels"] = per_row["labels"]
        if "row_index" in per_row:
            kept["row_index"] = per_row["row_index"]
        # Tensors stay out of ctx, where autograd would neither free them nor notice a change.
        save_to_use_up(ctx, *inputs, *kept.values())
        ctx.call, ctx.plan, ctx.kept_names = call, plan, tuple(kept)
        ctx.checked = checks.mesh_to_check(call.vocab, None)
        outputs = _outputs(call, found)
        ctx.mark_non_differentiable(*outputs[len(loss.upstream) :])
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], *upstream: Any) -> tuple[Any, ...]:
        call, plan, names = ctx.call, ctx.plan, ctx.call.plan.loss.upstream
        inputs, upstream = saved[: len(plan.needs)], upstream[: len(names)]
        kept = dict(zip(ctx.kept_names, saved[len(plan.needs) :], strict=True))
        checks.same_upstream(call.name, ctx.checked, *upstream)
        row_status, given = kept["row_status"], [x is not None for x in upstream]
        if not any(given):
            return (None,) * (len(inputs) + 3)
        if plan.when == PER_ROW and not any(given[1:]):
            index = plan.needs.index(True)
            factor = upstream[0].masked_fill(row_status == 0, 0)
            total, scales, rest = unscaled.parts(kept, index)
            grads = [unscaled.scaled(total, scales, rest, factor, inputs[index].dtype, use_up(ctx, [total]))]
        else:
            params = {name: x for name, x in kept.items() if not name.startswith("total")}
            for name, x in zip(names, upstream, strict=True):
                shape = kept["labels"].shape if name == "grad_logprob" else row_status.shape
                params[name] = row_status.new_zeros(()).expand(shape) if x is None else x.to(row_status.dtype)
            logits = [kept.get(f"logits{side}") for side in range(len(plan.dtypes))]
            grads = operators.backward(call, plan, inputs, params, use_up(ctx, logits))
        return *[grads.pop(0) if needed else None for needed in plan.needs], None, None, None
