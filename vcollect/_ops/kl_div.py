"""KL divergence of probabilities or log-probabilities that may be split by rows, by columns or both."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import shortcuts
from vcollect._ranks import checks, collectives
from vcollect._ranks.columns import Coverage
from vcollect._ranks.sharding import Sharding

from . import arguments, dtensors
from .autograd import apply, first_order, save
from .exchange import raises_on_data
from .kl_div_arguments import Call, prepare, restore_padding


def kl_div(
    input: torch.Tensor,
    target: torch.Tensor,
    *,
    reduction: str = "batchmean",
    log_target: bool = False,
    log_input: bool = True,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`F.kl_div` of the whole tensors, from this rank's shards: the terms `target * log(target / input)`.

    Both inputs get gradients. A target of probability 0 contributes 0, with gradient 0.

    Args:
        input: Log-probabilities, or probabilities if `log_input` is False.
        target: Probabilities, or log-probabilities if `log_target` is True. The two broadcast if they are
            not split, and otherwise have one shape.
        reduction: "batchmean" divides the sum by the global size of dimension 0, and "mean" by the global
            number of terms. "sum" does not divide, and "none" returns this rank's terms.
        log_target: Whether `target` holds logarithms.
        log_input: Whether `input` holds logarithms.
        sharding: `batch` splits dimension 0, and `vocab` the last.

    Returns:
        The loss in float32, or in float64 if an input is. A reduced one is the same on every rank.
    """
    key = None
    if sharding is None:
        value, key = shortcuts.attempt(("kl_div", reduction, log_target, log_input), (input, target))
        if value is not None:
            return value
    if arguments.is_dtensor(input) or arguments.is_dtensor(target):
        split = dtensors.Split({"input": input, "target": target}, sharding, reduction, batch_dims=1)
        value = kl_div(
            *split.locals,
            reduction=reduction,
            log_target=log_target,
            log_input=log_input,
            sharding=split.sharding,
        )
        return split.pointwise(value) if reduction == "none" else split.replicated(value)
    x, t, call = prepare("kl_div", input, target, reduction, log_target, log_input, sharding)
    value = apply(_KlDiv, (x, t), call, without_gradient=lambda: _forward(x, t, call)[0])
    if key is not None and reduction != "none" and input.shape == target.shape:
        shortcuts.remember(key, "kl_div", (x, t), call.dims, (log_input, log_target, call.divisor), value)
    return restore_padding(value, call)


def terms(input: torch.Tensor, target: torch.Tensor, call: Call) -> torch.Tensor:
    options = (call.log_input, call.log_target)
    return backend.map("kl_div", "terms", (input, target), (call.dtype,), call.dims, options=options)[0]


def local_sum(input: torch.Tensor, target: torch.Tensor, call: Call, divisor: int = 1) -> torch.Tensor:
    options = (call.log_input, call.log_target, divisor)
    return backend.reduce("kl_div", (input, target), call.dims, options=options, dtype=call.dtype)[0]


def sum_across(
    total: torch.Tensor, call: Call, *, may_wait: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss from each rank's sum, and the global divisor, which is NaN if the shards do not fit."""
    vocab, columns = call.vocab, call.columns
    # After the sum and the divisor come the rows, and then each rank's start and width.
    slots = 0 if vocab is None else 1 if columns is None else 1 + 2 * vocab.size()
    sums = total.new_zeros(2 + slots, dtype=torch.float64)
    sums[0] = total
    sums[1].fill_(call.divisor)
    fault, raises = None, slots and (may_wait or raises_on_data(total))
    if vocab is not None:
        sums[2].fill_(call.rows)
        if columns is not None:
            sums[3 + 2 * vocab.rank()].fill_(columns.start)
            sums[4 + 2 * vocab.rank()].fill_(columns.width)
        sums = collectives.total(sums, vocab)
        fits = sums[2] == call.rows * vocab.size()
        fault = collectives.DIFFERENT_ROWS if raises and not fits else None
        if columns is not None:
            coverage = Coverage(sums[3::2], sums[4::2], columns, vocab)
            fits, fault = fits & coverage.fits(), fault or (coverage.error() if raises else None)
        sums = torch.where(fits, sums[:2], torch.nan)
    if call.batch is not None:
        sums = collectives.total(sums, call.batch)
    if raises and sums[1].isnan():
        raise ValueError(fault or "on another rank of batch, the shards do not tile or differ in their rows")
    divisor = sums[1] * 0 + 1 if call.reduction == "sum" else sums[1]
    return (sums[0] / divisor).to(call.dtype), divisor


def check_coverage(call: Call, device: torch.device, *, may_wait: bool = False) -> torch.Tensor | None:
    """For pointwise terms: 1, or NaN if the shards do not tile. None if their columns do not matter."""
    if call.vocab is None or call.columns is None:
        return None
    columns_only = call._replace(reduction="sum", batch=call.batch if checks.active() else None)
    return sum_across(torch.zeros((), device=device), columns_only, may_wait=may_wait)[1]


def _forward(
    input: torch.Tensor, target: torch.Tensor, call: Call
) -> tuple[torch.Tensor, torch.Tensor | None]:
    """The value, and the divisor if only the device knows it."""
    if call.reduction == "none":
        value, tiled = terms(input, target, call), check_coverage(call, input.device)
        return value if tiled is None else value.mul_(tiled), tiled
    if call.vocab is None and call.batch is None:
        return local_sum(input, target, call, call.divisor), None
    return sum_across(local_sum(input, target, call), call)


class _KlDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, target: torch.Tensor, call: Call) -> torch.Tensor:
        value, divisor = _forward(input, target, call)
        save(ctx, input, target, divisor)
        ctx.call = call
        ctx.checked = () if call.reduction == "none" else checks.mesh_to_check(call.vocab, call.batch)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor) -> tuple[Any, ...]:
        input, target, global_divisor = saved
        call: Call = ctx.call
        checks.same_upstream("kl_div", ctx.checked, upstream)
        dtypes = [
            x.dtype if needed else None
            for x, needed in zip((input, target), ctx.needs_input_grad[:2], strict=True)
        ]
        divisor = call.divisor
        if global_divisor is not None:
            upstream, divisor = (upstream / global_divisor * call.gradient_scale).to(call.dtype), 1
        options = (call.log_input, call.log_target, divisor)
        if call.reduction == "none":
            inputs = (input, target, upstream)
            gradients = backend.map("kl_div", "terms_gradient", inputs, dtypes, call.dims, options=options)
        else:
            gradients = backend.map(
                "kl_div",
                "gradient",
                (input, target),
                dtypes,
                call.dims,
                row_data=(upstream,),
                options=options,
            )
        return *gradients, None
