"""KL divergence of probabilities or log-probabilities that may be split by rows, by columns or both."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._backend import shortcuts
from vcollect._ops import arguments, dtensors
from vcollect._ops.autograd import first_order, is_recorded
from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.columns import Columns, columns_of, tile, tiling_error
from vcollect._ranks.sharding import Sharding, gradient_scale, mesh_of

from .exchange import raises_on_data

REDUCTIONS = ("batchmean", "mean", "sum", "none")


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
    if dtensors.is_dtensor(input) or dtensors.is_dtensor(target):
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
    value = _KlDiv.apply(x, t, call) if is_recorded(x, t) else _forward(x, t, call)[0]
    if key is not None and reduction != "none" and input.shape == target.shape:
        shortcuts.remember(key, "kl_div", (x, t), call.dims, (log_input, log_target, call.divisor), value)
    return restore_padding(value, call)


class Call(NamedTuple):
    """A call's checked arguments, and what follows from them."""

    reduction: str
    log_input: bool
    log_target: bool
    dtype: torch.dtype
    dims: tuple[int, ...]
    divisor: int
    """This rank's part of what the sum is divided by."""
    vocab: ProcessGroup | None = None
    batch: ProcessGroup | None = None
    gradient_scale: int = 1
    columns: Columns | None = None
    """Given only with a `vocab_size`."""
    padding: int = 0


def prepare(
    operation: str,
    input: torch.Tensor,
    target: torch.Tensor,
    reduction: str,
    log_target: bool,
    log_input: bool,
    sharding: Sharding | None,
    check_more: Callable[[], None] | None = None,
) -> tuple[torch.Tensor, torch.Tensor, Call]:
    """Checks the arguments, and returns views of the inputs with one shape and no padding."""
    mesh = mesh_of(sharding)

    def check() -> tuple[torch.Tensor, torch.Tensor, Call]:
        if check_more is not None:
            check_more()
        if sharding is None:
            return _check(input, target, reduction, log_target, log_input)
        return _check_shards(input, target, reduction, log_target, log_input, sharding, *mesh)

    if sharding is None:
        return check()
    return checks.validate(operation, mesh, input, check, lambda found: _facts(*found, sharding))


def check_options(reduction: str, log_target: bool, log_input: bool) -> None:
    arguments.choice("reduction", reduction, REDUCTIONS)
    arguments.flag("log_target", log_target)
    arguments.flag("log_input", log_input)


def check_same_shape(input: torch.Tensor, target: torch.Tensor) -> None:
    if input.shape != target.shape:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and target {tuple(target.shape)}; expected one shape, "
            "since split tensors do not broadcast"
        )


def _check(
    input: torch.Tensor, target: torch.Tensor, reduction: str, log_target: bool, log_input: bool
) -> tuple[torch.Tensor, torch.Tensor, Call]:
    arguments.floating("input", input)
    arguments.floating("target", target)
    arguments.same_device("input", input, "target", target)
    check_options(reduction, log_target, log_input)
    shape = input.shape
    if shape != target.shape:
        try:
            whole = torch.broadcast_shapes(shape, target.shape)
        except RuntimeError:
            raise ValueError(
                f"input has shape {tuple(shape)} and target {tuple(target.shape)}, which do not broadcast"
            ) from None
        input, target = _broadcast(input, whole), _broadcast(target, whole)
    # As in torch, "batchmean" goes by the input's own shape, before broadcasting.
    divisor = shape[0] if reduction == "batchmean" and shape else input.numel() if reduction == "mean" else 1
    dtype = backend.state_dtype(input.dtype, target.dtype)
    return input, target, Call(reduction, log_input, log_target, dtype, tuple(range(input.ndim)), divisor)


def _broadcast(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # Autograd sums the gradient in the dtype of the expanded tensor, where small terms must not round away.
    if x.shape != shape and x.dtype.itemsize < 4 and is_recorded(x):
        x = x.float()
    return x.expand(shape)


def _check_shards(
    input: torch.Tensor,
    target: torch.Tensor,
    reduction: str,
    log_target: bool,
    log_input: bool,
    sharding: Sharding,
    vocab: ProcessGroup | None,
    batch: ProcessGroup | None,
) -> tuple[torch.Tensor, torch.Tensor, Call]:
    columns, padding = None, 0
    if sharding.vocab is not None or sharding.batch is not None or sharding.vocab_size is not None:
        for name, x in (("input", input), ("target", target)):
            arguments.floating(name, x)
            if x.ndim == 0:
                raise ValueError(f"{name} is a scalar; expected at least one dimension to split")
        if input.ndim == 1 and batch is not None and (vocab is not None or sharding.vocab_size is not None):
            raise ValueError("input has one dimension, which cannot be both the batch and the vocabulary")
    if sharding.vocab is not None:
        check_same_shape(input, target)
    if sharding.vocab_size is not None:
        columns_of(sharding, vocab, target.shape[-1])
        columns = columns_of(sharding, vocab, input.shape[-1])
        padding = input.shape[-1] - columns.width
        input, target = (
            x if x.shape[-1] == columns.width else x[..., : columns.width] for x in (input, target)
        )
    if sharding.batch is not None:
        check_same_shape(input, target)
    input, target, call = _check(input, target, reduction, log_target, log_input)
    # Every rank of `vocab` holds the same rows, so only the first counts them.
    repeated = reduction == "batchmean" and input.ndim > 1 and groups.rank(vocab) > 0
    scale = 1 if reduction == "none" else gradient_scale(sharding, batch)
    split = Call(*call[:5], 0 if repeated else call.divisor, vocab, batch, scale, columns, padding)
    return input, target, split


def _facts(input: torch.Tensor, target: torch.Tensor, call: Call, sharding: Sharding) -> list[checks.Facts]:
    common: checks.Facts = {
        "the dtypes": (input.dtype, target.dtype),
        "the device type": input.device.type,
        "reduction": call.reduction,
        "log_input": call.log_input,
        "log_target": call.log_target,
        "vocab_size": sharding.vocab_size,
        "grad_sync": sharding.grad_sync,
        "whether a gradient is needed": is_recorded(input, target),
    }
    return [
        {**common, "the shape of the rows": tuple(input.shape[:-1])},
        {**common, "the shape of a row": tuple(input.shape[1:])},
    ]


def restore_padding(value: torch.Tensor, call: Call) -> torch.Tensor:
    """Gives pointwise terms the input's width again."""
    if call.padding and call.reduction == "none":
        return torch.nn.functional.pad(value, (0, call.padding))
    return value


def terms(input: torch.Tensor, target: torch.Tensor, call: Call) -> torch.Tensor:
    options = (call.log_input, call.log_target)
    return backend.map("kl_div", "terms", (input, target), (call.dtype,), call.dims, options=options)[0]


def local_sum(input: torch.Tensor, target: torch.Tensor, call: Call, divisor: int = 1) -> torch.Tensor:
    options = (call.log_input, call.log_target, divisor)
    return backend.reduce("kl_div", (input, target), call.dims, options=options, dtype=call.dtype)[0]


def sum_across(
    total: torch.Tensor, call: Call, *, may_wait: bool = False
) -> tuple[torch.Tensor, torch.Tensor]:
    """The loss from each rank's sum, and the global divisor, which is NaN if the shards do not tile."""
    vocab, columns = call.vocab, call.columns
    slots = 0 if vocab is None or columns is None else 2 * vocab.size()
    sums = total.new_zeros(2 + slots, dtype=torch.float64)
    sums[0] = total
    sums[1].fill_(call.divisor)
    fault, raises = None, slots and (may_wait or raises_on_data(total))
    if vocab is not None:
        if columns is not None:
            sums[2 + 2 * vocab.rank()].fill_(columns.start)
            sums[3 + 2 * vocab.rank()].fill_(columns.width)
        sums = collectives.total(sums, vocab)
        if columns is not None:
            starts, widths = sums[2::2], sums[3::2]
            fits = tile(starts, widths, columns)
            if raises and not fits:
                fault = ValueError(tiling_error(starts, widths, columns.vocab_size, vocab))
            sums = torch.where(fits, sums[:2], torch.nan)
    if call.batch is not None:
        sums = collectives.total(sums, call.batch)
    if raises and sums[1].isnan():
        raise fault or ValueError("the shards do not tile the vocabulary on another rank of batch")
    divisor = sums[1] * 0 + 1 if call.reduction == "sum" else sums[1]
    return (sums[0] / divisor).to(call.dtype), divisor


def check_tiling(call: Call, device: torch.device, *, may_wait: bool = False) -> torch.Tensor | None:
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
        value, tiled = terms(input, target, call), check_tiling(call, input.device)
        return value if tiled is None else value.mul_(tiled), tiled
    if call.vocab is None and call.batch is None:
        return local_sum(input, target, call, call.divisor), None
    return sum_across(local_sum(input, target, call), call)


class _KlDiv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, input: torch.Tensor, target: torch.Tensor, call: Call) -> torch.Tensor:
        value, divisor = _forward(input, target, call)
        ctx.save_for_backward(input, target, divisor)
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
