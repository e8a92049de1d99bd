"""Checks the arguments of `kl_div`, and plans its pass."""

import math
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.columns import Columns, columns_of
from vcollect._ranks.sharding import Placement, gradient_scale

from . import arguments
from .autograd import Mode, is_recorded

REDUCTIONS = ("batchmean", "mean", "sum", "none")


class Plan(NamedTuple):
    reduction: str
    dtype: torch.dtype
    divisor: int
    """This rank's part of what the sum is divided by."""
    gradient_scale: int
    columns: Columns | None
    """Given only with a `vocab_size`."""
    padding: int
    rows: int
    """How many this rank has, which is the same across `vocab`."""
    needs_views: bool
    """Whether the inputs are padded, or broadcast."""
    read: backend.Planned
    """The pass that gives the terms, or their sum."""
    params: dict[str, Any]
    mode: Mode


def make_plan(
    untraced: bool,
    input: torch.Tensor,
    target: torch.Tensor,
    reduction: str,
    log_target: bool,
    log_input: bool,
    placement: Placement,
) -> Plan:
    """The `make` of `planning.find`."""
    arguments.floating("input", input)
    arguments.floating("target", target)
    columns = _check_shards(input, target, placement)
    given_shapes = input.shape, target.shape
    input, target = _without_padding(input, columns), _without_padding(target, columns)
    if placement.names_batch:
        check_same_shape(input, target)
    arguments.same_device("input", input, "target", target)
    check_options(reduction, log_target, log_input)
    shape = input.shape
    input, target = _broadcast(input, target)

    # As in torch, "batchmean" goes by the input's own shape, before broadcasting.
    divisor = shape[0] if reduction == "batchmean" and shape else input.numel() if reduction == "mean" else 1
    if reduction == "batchmean" and input.ndim > 1 and placement.vocab_rank > 0:
        divisor = 0  # every rank of `vocab` holds the same rows, so only the first counts them
    is_split = placement.vocab_ranks > 1 or placement.batch_ranks > 1
    scale, dtype = gradient_scale(placement), backend.state_dtype(input.dtype, target.dtype)
    params = {"log_input": log_input, "log_target": log_target, "term_divisor": 1 if is_split else divisor}
    return Plan(
        reduction,
        dtype,
        divisor,
        1 if reduction == "none" else scale,
        columns,
        0 if columns is None else given_shapes[0][-1] - columns.width,
        math.prod(input.shape[:-1]),
        given_shapes[0] != input.shape or given_shapes[1] != input.shape,
        backend.plan(
            request_for(reduction, dtype, input.ndim), (input, target) if untraced else None, params
        ),
        params,
        Mode(untraced, is_recorded(input, target)),
    )


def request_for(reduction: str, dtype: torch.dtype, ndim: int) -> backend.Map | backend.Reduction:
    dims = tuple(range(ndim))
    if reduction == "none":
        return backend.Map("kl_div.terms", dims, (dtype,))
    return backend.Reduction("kl_div", dims, ("values",))


def views(
    input: torch.Tensor, target: torch.Tensor, plan: Plan, vocab: ProcessGroup | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The checked inputs, with one shape and no padding."""
    if vocab is not None:
        checks.expect_shards("input", input, (-1,), vocab)
        checks.expect_shards("target", target, (-1,), vocab)
    if not plan.needs_views:
        return input, target
    return _broadcast(_without_padding(input, plan.columns), _without_padding(target, plan.columns))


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


def _check_shards(input: torch.Tensor, target: torch.Tensor, placement: Placement) -> Columns | None:
    """This rank's real columns, if there is a `vocab_size`."""
    has_size = placement.vocab_size is not None
    if placement.names_vocab or placement.names_batch or has_size:
        for name, x in (("input", input), ("target", target)):
            if x.ndim == 0:
                raise ValueError(f"{name} is a scalar; expected at least one dimension to split")
        if input.ndim == 1 and placement.batch_ranks > 1 and (placement.vocab_ranks > 1 or has_size):
            raise ValueError("input has one dimension, which cannot be both the batch and the vocabulary")
    if placement.names_vocab:
        check_same_shape(input, target)
    if not has_size:
        return None
    columns_of(placement, target.shape[-1])
    return columns_of(placement, input.shape[-1])


def _without_padding(x: torch.Tensor, columns: Columns | None) -> torch.Tensor:
    return x if columns is None or x.shape[-1] == columns.width else x[..., : columns.width]


def _broadcast(input: torch.Tensor, target: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    if input.shape == target.shape:
        return input, target
    try:
        shape = torch.broadcast_shapes(input.shape, target.shape)
    except RuntimeError:
        shapes = f"input has shape {tuple(input.shape)} and target {tuple(target.shape)}"
        raise ValueError(f"{shapes}, which do not broadcast") from None
    return _expand(input, shape), _expand(target, shape)


def _expand(x: torch.Tensor, shape: torch.Size) -> torch.Tensor:
    # Autograd sums the gradient in the dtype of the expanded tensor, where small terms must not round away.
    if x.shape != shape and x.dtype.itemsize < 4 and is_recorded(x):
        x = x.float()
    return x.expand(shape)


def facts(plan: Plan, input: torch.Tensor, target: torch.Tensor, placement: Placement) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on."""
    input, target = views(input, target, plan, None)
    common: checks.Facts = {
        "the dtypes": (input.dtype, target.dtype),
        "the device type": input.device.type,
        "reduction": plan.reduction,
        "log_input": plan.params["log_input"],
        "log_target": plan.params["log_target"],
        "vocab_size": placement.vocab_size,
        "grad_sync": placement.grad_sync,
        "whether a gradient is needed": is_recorded(input, target),
    }
    return [
        {**common, "the shape of the rows": tuple(input.shape[:-1])},
        {**common, "the shape of a row": tuple(input.shape[1:])},
    ]


def restore_padding(value: torch.Tensor, plan: Plan) -> torch.Tensor:
    """Gives pointwise terms the input's width again."""
    if plan.padding and plan.reduction == "none":
        return torch.nn.functional.pad(value, (0, plan.padding))
    return value
