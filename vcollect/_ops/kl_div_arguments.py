"""Checks the arguments of `kl_div`, and works out what follows from them."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, groups
from vcollect._ranks.columns import Columns, columns_of
from vcollect._ranks.sharding import Sharding, gradient_scale, mesh_of

from . import arguments
from .autograd import is_recorded

REDUCTIONS = ("batchmean", "mean", "sum", "none")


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
    rows: int = 0
    """How many this rank has, which is the same across `vocab`."""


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
    prepared = checks.validate(operation, mesh, input, check, lambda found: _facts(*found, sharding))
    checks.expect_shards("input", input, (-1,), mesh[0])
    checks.expect_shards("target", target, (-1,), mesh[0])
    return prepared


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
    scale = gradient_scale(sharding, vocab, batch)
    if reduction == "none":
        scale = 1
    divisor, rows = 0 if repeated else call.divisor, math.prod(input.shape[:-1])
    return input, target, Call(*call[:5], divisor, vocab, batch, scale, columns, padding, rows)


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
