"""log(sum(exp(x))) over dimensions that may be split across ranks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, groups
from vcollect._ranks.groups import Group

from . import arguments, dtensors, planning
from .autograd import UNOBSERVED, Mode, apply, first_order, is_recorded, per_row, save
from .exchange import merge_across


def logsumexp(
    x: torch.Tensor,
    dim: int | Sequence[int],
    keepdim: bool = False,
    *,
    group: Group | None = None,
    dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`torch.logsumexp` of the whole tensor, from this rank's shard.

    Args:
        x: This rank's shard. Its size along `dim` may differ between ranks, and may be 0.
        dim: The dimension or dimensions to reduce.
        keepdim: Whether to keep them, with size 1.
        group: The ranks that split `dim`. None means that x is whole.
        dtype: The result's dtype, by default that of x.

    Returns:
        The same result on every rank. A row of all -inf gives -inf, with gradient 0.
    """
    if type(x) is not torch.Tensor and arguments.is_dtensor(x):
        return dtensors.reduce(
            x,
            dim,
            keepdim,
            group,
            lambda local, ranks: logsumexp(local, dim, keepdim, group=ranks, dtype=dtype),
        )
    if type(dim) is not int and isinstance(dim, (tuple, list)):
        # A list has no hash, and so is checked on every call. In a tuple, 1.0 would find the plan of 1.
        dim = tuple(dim) if all([type(each) is int for each in dim]) else list(dim)  # noqa: C419 (for torch.compile)
    return _run("logsumexp", x, dim, keepdim, None if group is None else groups.optional(group), dtype)


def all_logsumexp(x: torch.Tensor, group: Group | None, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The elementwise logsumexp of every rank's x, as `all_reduce` is for sums.

    Args:
        x: This rank's slice, of the same shape on every rank. It is not modified.
        group: The ranks.
        dtype: The result's dtype, by default that of x.
    """
    return _run("all_logsumexp", x, (), False, groups.required(group), dtype)


def base_params(base: str = "e") -> dict[str, float]:
    """The kernels' parameters for a base. They are no globals, which torch.compile would make variables."""
    rate = 1.0 if base == "2" else math.log2(math.e)
    return {"rate": rate, "inverse_rate": 1 / rate}


class Plan(NamedTuple):
    dims: tuple[int, ...]
    input_dtype: torch.dtype | None
    """What x has to be converted to, if anything."""
    dtype: torch.dtype
    """That of the operation's result."""
    read: backend.Planned
    results: tuple[str, ...]
    """What is wanted of the whole rows. With a group the read gives states, and their merge this."""
    params: dict[str, float]
    mode: Mode


def plan_read(
    untraced: bool,
    x: torch.Tensor,
    dims: tuple[int, ...],
    dtype: torch.dtype | None,
    results: tuple[str, ...],
    is_split: bool,
) -> Plan:
    """Plans the logsumexp of an x that `check_input` has passed."""
    floating = x.dtype if x.dtype in arguments.FLOAT_DTYPES else torch.get_default_dtype()
    wide = torch.float64 if dtype is torch.float64 else floating
    dtype, input_dtype = dtype or wide, None if wide is x.dtype else wide
    request = backend.Reduction("logsumexp", dims, ("state",) if is_split else results, dtype)
    read = backend.plan(request, (x,) if untraced and input_dtype is None else None, base_params())
    return Plan(dims, input_dtype, dtype, read, results, base_params(), Mode(untraced, is_recorded(x)))


def check_input(x: torch.Tensor, dtype: torch.dtype | None) -> None:
    """Integers are allowed, and promoted as in torch."""
    arguments.tensor("x", x)
    arguments.result_dtype(dtype)
    if x.is_floating_point() or x.is_complex():
        arguments.floating("x", x)


def facts(plan: Plan, x: torch.Tensor, dtype: torch.dtype | None) -> list[checks.Facts]:
    return [
        {
            "dim": plan.dims,
            "the shape of the result": backend.result_shape(x.shape, plan.dims),
            "the dtype of x": plan.input_dtype or x.dtype,
            "the device type": x.device.type,
            "dtype": dtype,
            "whether x needs a gradient": is_recorded(x),
        }
    ]


def read_rows(x: torch.Tensor, plan: Plan, group: ProcessGroup | None) -> backend.Results:
    """The plan's results over the whole rows."""
    results = plan.read.run((x,), {})
    if group is None:
        return results
    return merge_across("logsumexp", results["state"], group, plan.params, plan.results, plan.dtype)


def _make_plan(
    untraced: bool,
    x: torch.Tensor,
    operation: str,
    dim: int | Sequence[int],
    keepdim: bool,
    dtype: torch.dtype | None,
    is_split: bool,
    default_dtype: torch.dtype,  # what integers are promoted to, so it has to be in the key
) -> Plan:
    check_input(x, dtype)
    arguments.flag("keepdim", keepdim)
    dims = arguments.dims(dim, x.ndim or 1) if operation == "logsumexp" else ()
    results = ("values", "state") if is_recorded(x) else ("values",)
    return plan_read(untraced, x, dims if x.ndim else (), dtype, results, is_split)


def _run(
    operation: str,
    x: torch.Tensor,
    dim: int | Sequence[int],
    keepdim: bool,
    group: ProcessGroup | None,
    dtype: torch.dtype | None,
) -> torch.Tensor:
    options = operation, dim, keepdim, dtype, group is not None, torch.get_default_dtype()
    if group is None:
        plan = planning.find(_make_plan, (x,), options)
        if plan.mode == UNOBSERVED and plan.input_dtype is None and not keepdim:
            return plan.read.run((x,), {})["values"]
    else:
        plan = planning.find_agreed(operation, (group,), _make_plan, (x,), options, facts, x, dtype)
    floats = x if plan.input_dtype is None else x.to(plan.input_dtype)
    if group is not None:
        checks.expect_shards("x", floats, plan.dims, group)
    value = apply(_LogSumExp, (floats,), (plan, group), _without_gradient, plan.mode)
    return (
        value.view([1 if each in plan.dims else size for each, size in enumerate(x.shape)])
        if keepdim
        else value
    )


def _without_gradient(x: torch.Tensor, plan: Plan, group: ProcessGroup | None) -> torch.Tensor:
    return read_rows(x, plan, group)["values"]


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, plan: Plan, group: ProcessGroup | None) -> torch.Tensor:
        results = read_rows(x, plan, group)
        save(ctx, x, results["state"])
        ctx.plan, ctx.checked = plan, checks.mesh_to_check(group)
        return results["values"]

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        x, states = saved
        checks.same_upstream("logsumexp", ctx.checked, upstream)
        params = {**ctx.plan.params, "states": states, "upstream": per_row(upstream, states.dtype)}
        (grad_x,) = backend.run(backend.Map("logsumexp.gradient", ctx.plan.dims, (x.dtype,)), (x,), params)
        return grad_x, None, None
