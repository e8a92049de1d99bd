"""What the losses over rows of logits share: one read for each stage, one collective, and the reduction.

A `Loss` says what to compute, and `compute` does the rest. `rows`, `finish` and `gradients` are its steps.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.columns import Columns, Coverage, gather_with_columns

from .autograd import apply, as_row_data, first_order, save
from .exchange import raises_on_data


class Loss(NamedTuple):
    """A loss and its checked options. kernels/states/class_loss.h says how the kernels take them."""

    name: str
    stages: tuple[str, ...]
    """The kernels. Each reads the logits, and sees the merged states of those before it."""
    temperature: float = 1
    option: float = 0
    ignore_index: int | None = None
    """None if rows are chosen by a mask rather than by labels."""
    swapped: bool = False
    """Whether the kernels take the logits in reverse order."""


class Call(NamedTuple):
    """A loss, and the checked arguments that are not tensors."""

    loss: Loss
    reduction: str
    dtype: torch.dtype
    columns: Columns
    vocab: ProcessGroup | None
    batch: ProcessGroup | None
    gradient_scale: int

    @property
    def brief(self) -> bool:
        """Whether backward gets brief states, which beside narrow rows are much of the traffic."""
        return self.vocab is None and backend.KERNELS[self.loss.stages[-1]].brief_fields > 0

    def options(self, upstream_stride: int = 0) -> tuple[float, ...]:
        loss, columns, ranks = self.loss, self.columns, groups.size(self.vocab)
        return (
            loss.temperature,
            loss.option,
            upstream_stride,
            columns.start,
            columns.width,
            loss.ignore_index or 0,
            ranks,
        )


class Rows(NamedTuple):
    values: torch.Tensor
    """[values, *rows]. The last is 1 for a row that counts, 0 for any other, and NaN after a fault.

    After `to_sum`, it may be [values, fewer], with the same sums."""
    states: list[torch.Tensor]
    coverage: Coverage | None
    """The columns of each rank of `vocab`, if they travelled."""


def compute(
    call: Call,
    logits: Sequence[torch.Tensor],
    selector: torch.Tensor | None,
    denominator: torch.Tensor | None,
) -> tuple[torch.Tensor, ...]:
    """The results for this rank's logits, with autograd. `selector` holds the labels or the mask."""
    first, second = logits[0], logits[1] if len(logits) > 1 else None
    return apply(
        _ClassLoss,
        (first, second),
        selector,
        denominator,
        call,
        without_gradient=lambda: _forward(call, logits, selector, denominator)[0],
    )


def rows(
    call: Call, logits: Sequence[torch.Tensor], selector: torch.Tensor | None, *, to_sum: bool = False
) -> Rows:
    """Each row's values over the whole vocabulary. Each stage makes one collective if that is split.

    With `to_sum`, partial sums may stand for the values, which beside narrow rows are much of the traffic.
    """
    loss, width, options = call.loss, call.columns.width, call.options()
    inputs = tuple(x if x.shape[-1] == width else x[..., :width] for x in _in_kernel_order(loss, logits))
    needs_columns = loss.ignore_index is not None or call.columns.vocab_size is not None
    states: list[torch.Tensor] = []
    coverage = None
    for kernel in loss.stages:
        dtype = call.dtype if kernel == loss.stages[-1] else None
        values, state = backend.reduce(
            kernel,
            inputs,
            (inputs[0].ndim - 1,),
            row_data=(selector, None, None, *states),
            options=options,
            dtype=dtype if call.vocab is None else None,
            keep_state=True,
            brief=call.brief,
            to_sum=to_sum,
        )
        if call.vocab is not None:
            if needs_columns and not states:
                gathered, coverage = gather_with_columns(state, call.columns, call.vocab)
            else:
                gathered = collectives.gather(state, call.vocab)
            values, state = backend.merge(kernel, gathered, inputs, options=options, dtype=dtype)
        states.append(state)
    return Rows(values, states, coverage)


def finish(
    call: Call,
    values: torch.Tensor,
    coverage: Coverage | None,
    selector: torch.Tensor | None,
    denominator: torch.Tensor | None,
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None]:
    """The results from `Rows.values` for all rows, and for a reduced loss, what divides its gradient."""
    if call.reduction == "none":
        # Detached, since autograd forbids changing in place a view that a Function returns.
        results, divisor = tuple(values[i].detach() for i in range(len(values) - 1)), None
    else:
        loss, divisor = _total(call, values, denominator)
        results = (loss,)
    _raise_faults(call, values, coverage, selector, denominator, divisor)
    return results, divisor


def _total(
    call: Call, values: torch.Tensor, denominator: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The reduced loss, and what divides its gradient, which is NaN after a fault on any rank."""
    sums = values.sum(tuple(range(1, values.ndim))) if values.ndim > 1 else values
    if call.batch is not None:
        sums = collectives.total(sums.double(), call.batch).to(call.dtype)
    loss, count = sums.unbind()
    if call.reduction == "sum":
        divisor = count.clamp(1, 1)
    elif denominator is None:
        divisor = count.clamp(min=1)
    else:
        usable = (denominator > 0) & (denominator < torch.inf)
        divisor = torch.where(count > 0, torch.where(usable, denominator, torch.nan), count + 1)
    return loss / divisor, divisor if call.gradient_scale == 1 else divisor / call.gradient_scale


def gradients(
    call: Call,
    logits: Sequence[torch.Tensor],
    selector: torch.Tensor | None,
    states: Sequence[torch.Tensor],
    upstream: torch.Tensor,
    divisor: torch.Tensor | None,
    wanted: Sequence[bool],
    *,
    overwrite: bool = False,
) -> Sequence[torch.Tensor | None]:
    """The `wanted` gradients of the logits. `upstream` is a scalar, [*rows] or [*rows, values]."""
    if upstream.ndim == logits[0].ndim:
        stride = upstream.shape[-1]
    elif upstream.ndim == 0:
        stride = 0
    else:
        upstream, stride = as_row_data(upstream, call.dtype)
    inputs, width = tuple(_in_kernel_order(call.loss, logits)), call.columns.width
    dtypes = [x.dtype if needed else None for x, needed in zip(logits, wanted, strict=True)]
    results = backend.map(
        call.loss.stages[-1],
        "gradient",
        inputs,
        _in_kernel_order(call.loss, dtypes),
        (inputs[0].ndim - 1,),
        row_data=(selector, upstream, divisor, *([None] if call.brief else []), *states),
        options=call.options(stride),
        width=width if any(x.shape[-1] != width for x in inputs) else None,
        overwrite=overwrite,
    )
    return _in_kernel_order(call.loss, results)


def _raise_faults(
    call: Call,
    values: torch.Tensor,
    coverage: Coverage | None,
    selector: torch.Tensor | None,
    denominator: torch.Tensor | None,
    divisor: torch.Tensor | None,
) -> None:
    """Raises for a fault in the data, after the last collective, so that no rank is left waiting."""
    if not raises_on_data(values):
        return
    faulty, message = values[-1].isnan(), None if coverage is None else coverage.error()
    if message is None and selector is not None and faulty.any():
        row = tuple(faulty.nonzero()[0].tolist())
        message = _row_error(call, coverage, row, int(selector[row]))
    failed = divisor is not None and bool(divisor.isnan())
    if message is None and failed and denominator is not None and not 0 < denominator < torch.inf:
        message = f"denominator is {denominator.item()} while rows count; expected a positive number"
    if checks.active():
        checks.share_error(
            call.loss.name, (call.vocab, call.batch), values, ValueError(message) if message else None
        )
    if message or failed or faulty.any():
        raise ValueError(
            message or "another rank has a bad label, mask or shard; vcollect.checked() names it"
        )


def _row_error(call: Call, coverage: Coverage | None, row: tuple[int, ...], selected: int) -> str:
    ignored = call.loss.ignore_index
    if ignored is None and selected > 1:
        return f"mask is neither 0 nor 1 in row {list(row)}"
    if ignored is None or selected == ignored:
        return f"the ranks of vocab disagree on whether row {list(row)} counts"
    classes = call.columns.width if coverage is None else coverage.classes()
    found = f"target is {selected} in row {list(row)}"
    if 0 <= selected < classes:
        return f"{found} on this rank, but differs between the ranks of vocab; expected the same on all"
    expected = f"one of the {classes} classes, or the ignore_index {ignored}"
    message = f"{found}, which is out of range; expected {expected}"
    if call.vocab is None and selected > 0:
        message += ". If the vocabulary is split across ranks, say so with sharding=Sharding(vocab=group)"
    return message


def _in_kernel_order(loss: Loss, items: Sequence[Any]) -> Sequence[Any]:
    return items[::-1] if loss.swapped else items


def _forward(
    call: Call,
    logits: Sequence[torch.Tensor],
    selector: torch.Tensor | None,
    denominator: torch.Tensor | None,
) -> tuple[tuple[torch.Tensor, ...], torch.Tensor | None, list[torch.Tensor]]:
    to_sum = call.reduction != "none" and call.vocab is None
    values, states, coverage = rows(call, logits, selector, to_sum=to_sum)
    if raises_on_data(values) and values.shape[1:] != logits[0].shape[:-1] and values[-1].isnan().any():
        values = rows(call, logits, selector).values  # for the error to name the row
    return *finish(call, values, coverage, selector, denominator), states


class _ClassLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        first: torch.Tensor,
        second: torch.Tensor | None,
        selector: torch.Tensor | None,
        denominator: torch.Tensor | None,
        call: Call,
    ) -> tuple[torch.Tensor, ...]:
        results, divisor, states = _forward(
            call, [first] if second is None else [first, second], selector, denominator
        )
        save(ctx, first, second, selector, divisor, *states)
        ctx.call = call
        ctx.checked = checks.mesh_to_check(call.vocab, None if divisor is None else call.batch)
        return results

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], *upstreams: torch.Tensor) -> tuple[Any, ...]:
        first, second, selector, divisor, *states = saved
        checks.same_upstream(ctx.call.loss.name, ctx.checked, *upstreams)
        upstream = upstreams[0] if len(upstreams) == 1 else torch.stack(upstreams, -1)
        logits = [first] if second is None else [first, second]
        found = gradients(
            ctx.call, logits, selector, states, upstream, divisor, ctx.needs_input_grad[: len(logits)]
        )
        return found[0], None if second is None else found[1], None, None, None
