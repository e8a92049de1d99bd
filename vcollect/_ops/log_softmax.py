"""log_softmax over a dimension that may be split across ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.groups import Group

from . import arguments, dtensors, logsumexp
from .autograd import apply, first_order, save


def log_softmax(
    x: torch.Tensor, dim: int, *, group: Group | None = None, dtype: torch.dtype | None = None
) -> torch.Tensor:
    """This rank's shard of `torch.log_softmax` of the whole tensor.

    Each rank passes the upstream gradient of its own shard, and backward makes one `all_reduce`.

    Args:
        x: This rank's shard. Its size along `dim` may differ between ranks, and may be 0.
        dim: The dimension of the classes.
        group: The ranks that split `dim`. None means that x is whole.
        dtype: The result's dtype, by default that of x.
    """
    if arguments.is_dtensor(x):
        return dtensors.normalise(
            x, dim, group, lambda local, ranks: log_softmax(local, dim, group=ranks, dtype=dtype)
        )
    ranks = groups.optional(group)
    x, dims = checks.validate(
        "log_softmax",
        (ranks,),
        x,
        lambda: _check(x, dim, dtype),
        lambda found: logsumexp.facts(*found, dtype),
    )
    checks.expect_shards("x", x, dims, ranks)
    options = dims, ranks, dtype or x.dtype
    return apply(_LogSoftmax, (x,), *options, without_gradient=lambda: _forward(x, *options)[0])


def _check(x: torch.Tensor, dim: int, dtype: torch.dtype | None) -> tuple[torch.Tensor, tuple[int, ...]]:
    x = logsumexp.as_float(x, dtype)
    dim = arguments.dim(dim, x.ndim or 1)
    return x, (dim,) if x.ndim else ()


def _forward(
    x: torch.Tensor, dims: tuple[int, ...], group: ProcessGroup | None, dtype: torch.dtype
) -> tuple[torch.Tensor, torch.Tensor]:
    _, state = logsumexp.forward(x, dims, group, None, True)
    return backend.map("log_softmax", "forward", (x,), (dtype,), dims, row_data=(state,))[0], state


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dims: tuple[int, ...], group: ProcessGroup | None, dtype: torch.dtype
    ) -> torch.Tensor:
        value, state = _forward(x, dims, group, dtype)
        save(ctx, x, state)
        ctx.dims, ctx.group = dims, group
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        x, state = saved
        ones = state.new_ones(()).expand(x.shape)  # as a weight's logarithm, maximum and sum, they give 1
        total, _ = backend.reduce(
            "weighted_sum", (upstream, ones, ones, ones), ctx.dims, options=(1,), dtype=state.dtype
        )
        if ctx.group is not None:
            total = collectives.total(total.double(), ctx.group).to(state.dtype)
        (gradient,) = backend.map(
            "log_softmax", "gradient", (x, upstream), (x.dtype,), ctx.dims, row_data=(state, total)
        )
        return gradient, None, None, None
