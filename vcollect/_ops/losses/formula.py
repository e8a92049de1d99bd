"""A loss that is written in torch over the statistics of each row, and its sum or mean over all rows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd.graph import get_gradient_edge

from vcollect import _backend as backend
from vcollect._ops import arguments
from vcollect._ops.autograd import apply, first_order, save
from vcollect._ops.losses import faults
from vcollect._ops.losses.forward import average_over_batch
from vcollect._ops.losses.plan import Call
from vcollect._ranks import checks


class Formula(NamedTuple):
    fn: Callable[..., Any]
    """It takes the outputs of a `Loss` for some rows, then those rows of each of `row_args`. It returns each
    row's loss, or a tuple of that and metrics."""
    row_args: dict[str, Any]
    """By their names in messages. One that `has_rows` starts with the rows' shape."""
    check: Callable[..., None] | None = None
    """Raises for bad arguments of its own. It takes the `LossPlan`, the labels and `row_args`."""
    weights_name: str | None = None
    """If given, "mean" divides by the sum of this one of `row_args`, and not by the number of rows."""
    fault: Callable[..., str | None] | None = None
    """Says what is wrong with the data, if anything. It takes which rows count, and `row_args`."""


class RowLosses(NamedTuple):
    losses: torch.Tensor
    metrics: tuple[torch.Tensor, ...] | None
    """None if `fn` returned no tuple."""


def has_rows(argument: object) -> bool:
    return isinstance(argument, torch.Tensor) and argument.ndim > 0


def check_row_args(formula: Formula, like: torch.Tensor) -> None:
    """`like` has the rows on all but its last dimension."""
    rows = like.shape[:-1]
    for name, x in formula.row_args.items():
        if not has_rows(x):
            continue
        arguments.tensor(name, x)
        arguments.same_device(name, x, "the logits", like)
        if x.shape[: len(rows)] != rows:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected one that starts with {tuple(rows)}, that of "
                "the logits without their last dimension, the classes"
            )


def evaluate(
    formula: Formula, outputs: Sequence[torch.Tensor], row_status: torch.Tensor, row_args: Sequence[Any]
) -> RowLosses:
    """Whatever `fn` gives for a row that does not count becomes 0, and its loss after a fault NaN."""
    counts = row_status > 0
    result = formula.fn(outputs, *[_harmless(x, counts) for x in row_args])
    found = list(result) if isinstance(result, (tuple, list)) else [result]
    if not found or not isinstance(found[0], torch.Tensor) or not found[0].is_floating_point():
        what = (
            f"a tensor of {found[0].dtype}"
            if found and isinstance(found[0], torch.Tensor)
            else type(result).__name__
        )
        raise TypeError(
            f"fn returned {what}; expected each row's loss in floats, or a tuple of that and metrics"
        )
    for index, x in enumerate(found):
        name = f"metric {index} of fn" if index else "the loss of fn"
        arguments.tensor(name, x)
        if (x.shape[: row_status.ndim] if index else x.shape) != row_status.shape:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}; expected one value for each row of the statistics, "
                f"{tuple(row_status.shape)}. Leave the sum or mean to reduction"
            )
    losses = torch.where(counts, found[0].to(row_status.dtype), row_status)
    if not isinstance(result, (tuple, list)):
        return RowLosses(losses, None)
    metrics = [x.detach().masked_fill(~_like(counts, x), 0) for x in found[1:]]
    return RowLosses(losses, tuple(metrics))


def _like(counts: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    return counts.reshape((*counts.shape, *[1] * (x.ndim - counts.ndim)))


def _harmless(x: Any, counts: torch.Tensor) -> Any:
    """A row that does not count may hold NaN, which its upstream gradient of 0 would not cancel."""
    if not isinstance(x, torch.Tensor) or not torch.is_grad_enabled():
        return x
    if not has_rows(x) or not x.is_floating_point():
        # Autograd does not keep what a rollout has made under inference mode.
        return x.clone() if not torch.compiler.is_compiling() and x.is_inference() else x
    return x.where(_like(counts, x), x.detach().nan_to_num(0, 0, 0))


def depends_on_others(losses: Any, known: Sequence[Any]) -> bool:
    """Whether the graph of `losses` reaches any leaf other than by way of the `known` tensors."""
    known = [x for x in known if isinstance(x, torch.Tensor) and x.requires_grad]
    seen = {get_gradient_edge(x).node for x in known}
    waiting = [get_gradient_edge(losses).node] if getattr(losses, "requires_grad", False) else []
    while waiting:
        node = waiting.pop()
        if node is None or node in seen:
            continue
        if not node.next_functions:
            return True
        seen.add(node)
        waiting += [following for following, _ in node.next_functions]  # type: ignore[misc]
    return False


def without_shared_gradients(formula: Formula) -> Formula:
    """For rows that a DTensor splits. A tensor that all rows share would get only this rank's part."""

    def checked(outputs: Sequence[torch.Tensor], *row_args: Any) -> Any:
        result = formula.fn(outputs, *row_args)
        if torch.compiler.is_compiling():  # which has no graph to walk, and drops the unused second call
            detached = [x.detach() if has_rows(x) else x for x in row_args]
            is_shared = getattr(
                _losses_in(formula.fn([x.detach() for x in outputs], *detached)), "requires_grad", False
            )
        else:
            is_shared = depends_on_others(_losses_in(result), [*outputs, *filter(has_rows, row_args)])
        if is_shared:
            raise ValueError(
                "fn uses a tensor that requires a gradient and has no rows, while a DTensor splits the "
                "rows, so it would get only this rank's part. Pass it among row_args, expanded to the "
                "rows' shape"
            )
        return result

    return formula._replace(fn=checked)


def _losses_in(result: Any) -> Any:
    return result[0] if isinstance(result, (tuple, list)) and result else result


def agreed(call: Call, like: torch.Tensor, find: Callable[[], RowLosses]) -> RowLosses:
    """`find()`. With checks on, its error is raised on every rank, and `vocab` compares the losses."""
    return checks.validate(
        call.name, (call.vocab, call.batch), like, find, lambda rows: [{"the rows' losses": rows.losses}, {}]
    )


def reduce(
    call: Call,
    losses: torch.Tensor,
    row_status: torch.Tensor,
    per_call: backend.Params,
    formula: Formula | None,
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The loss as its reduction says, and any divisor. It raises for a fault, if the plan does."""
    plan, results = call.plan, {"row_status": row_status}
    params, fault = {**plan.params, **per_call}, None
    if plan.raises_on_data and formula is not None and formula.fault is not None:
        fault = formula.fault(row_status > 0, *formula.row_args.values())
    if plan.reduction != "none":
        counts = row_status if fault is None else row_status * torch.nan  # which tells the other ranks
        if formula is not None and formula.weights_name is not None and params["by_row_count"]:
            counts = torch.where(row_status > 0, formula.row_args[formula.weights_name], row_status)
            params["empty_divisor"] = torch.inf  # weights that are all 0 give 0, as no rows do
        losses, results["divisor"] = apply(_Average, (losses,), (counts, call, params), _average)
    if plan.raises_on_data:
        assert call.coverages is not None
        faults.raise_any(call, results, call.coverages[-1], params, fault)
    return losses, results.get("divisor")


def finish(
    call: Call, formula: Formula | None, outputs: Sequence[torch.Tensor], per_call: backend.Params
) -> Any:
    """What a call returns, from a loss's outputs for each row and, last, the rows' status."""
    values, row_status = outputs[:-1], outputs[-1].detach()
    if formula is None:
        first = reduce(call, values[0], row_status, per_call, None)[0]
        return first if len(call.plan.loss.values) == 1 else tuple(values)
    rows = agreed(
        call, row_status, lambda: evaluate(formula, values, row_status, list(formula.row_args.values()))
    )
    return with_metrics(reduce(call, rows.losses, row_status, per_call, formula)[0], rows)


def with_metrics(loss: torch.Tensor, rows: RowLosses) -> Any:
    return loss if rows.metrics is None else (loss, *rows.metrics)


def _average(
    losses: torch.Tensor, counts: torch.Tensor, call: Call, params: backend.Params
) -> tuple[torch.Tensor, torch.Tensor]:
    results = average_over_batch(call, backend.totals_of(losses, counts), params)
    return results["loss"], results["divisor"]


class _Average(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, losses: torch.Tensor, counts: torch.Tensor, call: Call, params: backend.Params
    ) -> Any:
        loss, divisor = _average(losses, counts, call, params)
        save(ctx, divisor)
        ctx.mark_non_differentiable(divisor)
        ctx.name, ctx.shape, ctx.checked = (
            call.name,
            losses.shape,
            checks.mesh_to_check(call.vocab, call.batch),
        )
        return loss, divisor

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor, _: torch.Tensor) -> tuple[Any, ...]:
        checks.same_upstream(ctx.name, ctx.checked, upstream)
        return (upstream / saved[0]).expand(ctx.shape), None, None, None
