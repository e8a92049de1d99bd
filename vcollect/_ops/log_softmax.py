"""log_softmax over a dimension that may be split across ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.groups import Group

from . import arguments, dtensors, logsumexp, planning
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
    options = dim, dtype, ranks is not None, torch.get_default_dtype()
    plan = planning.find_agreed("log_softmax", (ranks,), _make_plan, (x,), options, logsumexp.facts, x, dtype)
    floats = x if plan.input_dtype is None else x.to(plan.input_dtype)
    checks.expect_shards("x", floats, plan.dims, ranks)
    return apply(_LogSoftmax, (floats,), (plan, ranks), _without_gradient, plan.mode)


def _make_plan(
    untraced: bool,
    x: torch.Tensor,
    dim: int,
    dtype: torch.dtype | None,
    is_split: bool,
    default_dtype: torch.dtype,  # what integers are promoted to, so it has to be in the key
) -> logsumexp.Plan:
    logsumexp.check_input(x, dtype)
    dim = arguments.dim(dim, x.ndim or 1)
    return logsumexp.plan_read(untraced, x, (dim,) if x.ndim else (), dtype, ("state",), is_split)


def _forward(
    x: torch.Tensor, plan: logsumexp.Plan, group: ProcessGroup | None
) -> tuple[torch.Tensor, torch.Tensor]:
    states = logsumexp.read_rows(x, plan, group)["state"]
    (value,) = backend.run(
        backend.Map("log_softmax.forward", plan.dims, (plan.dtype,)), (x,), {"states": states}
    )
    return value, states


def _without_gradient(x: torch.Tensor, plan: logsumexp.Plan, group: ProcessGroup | None) -> torch.Tensor:
    return _forward(x, plan, group)[0]


class _LogSoftmax(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, plan: logsumexp.Plan, group: ProcessGroup | None) -> torch.Tensor:
        value, states = _forward(x, plan, group)
        save(ctx, x, states)
        ctx.dims, ctx.group = plan.dims, group
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        x, states = saved
        ones = states.new_ones(()).expand(x.shape)  # as a weight's logarithm, maximum and sum, they give 1
        summing = backend.Reduction("weighted_sum", ctx.dims, ("values",))
        total = backend.run(summing, (upstream, ones, ones, ones), {"rate": 1.0})["values"]
        if ctx.group is not None:
            total = collectives.total(total.double(), ctx.group).to(states.dtype)
        request = backend.Map("log_softmax.gradient", ctx.dims, (x.dtype,))
        (grad_x,) = backend.run(request, (x, upstream), {"states": states, "upstream_sum": total})
        return grad_x, None, None
