"""The merge of logsumexp, carrying a vector: partial results of attention over parts of the keys."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.groups import Group
from vcollect._warnings import GradientWarning, warn_once

from . import arguments, dtensors, logsumexp, planning
from .autograd import Mode, apply, first_order, is_recorded, save
from .exchange import is_large, merge_scattered


def merge_states(
    values: torch.Tensor, lse: torch.Tensor, *, dim: int = 0, base: str = "e"
) -> tuple[torch.Tensor, torch.Tensor]:
    """Merges states along `dim`: the mean of `values` under the softmax of `lse`, and the logsumexp of `lse`.

    A state whose lse is -inf is empty, and its values are ignored even if NaN. If all are empty,
    the result is (0, -inf).

    Args:
        values: [..., D].
        lse: [...], the logarithm of each state's total weight.
        dim: The dimension of `lse` that counts the states.
        base: The base of those logarithms, "e" or "2".

    Returns:
        The merged values and lse, without `dim`, in their own dtypes. Both are differentiable.
    """
    if arguments.is_dtensor(values) or arguments.is_dtensor(lse):
        return dtensors.merge(
            values, lse, dim, lambda v, s, ranks: _merge("merge_states", v, s, ranks, dim, base)
        )
    return _merge("merge_states", values, lse, None, arguments.integer("dim", dim), base)


def all_merge_states(
    values: torch.Tensor, lse: torch.Tensor, group: Group | None, *, base: str = "e"
) -> tuple[torch.Tensor, torch.Tensor]:
    """`merge_states` of one state from each rank of `group`. Every rank gets the same result.

    Args:
        values: [..., D], of the same shape on every rank.
        lse: [...].
        group: The ranks.
        base: "e" or "2".
    """
    return _merge("all_merge_states", values, lse, groups.required(group), None, base)


class _Plan(NamedTuple):
    dims: tuple[int, ...]
    params: dict[str, float]
    mode: Mode


def _merge(
    operation: str, values: torch.Tensor, lse: torch.Tensor, group: Group | None, dim: int | None, base: str
) -> tuple[torch.Tensor, torch.Tensor]:
    ranks = groups.optional(group)
    plan = planning.prepare(
        operation,
        (ranks,),
        _make_plan,
        (values, lse),
        (dim, base),
        lambda plan: _facts(values, lse, plan.dims, base),
    )
    if is_recorded(values) and not is_recorded(lse):
        warn_once(
            "values needs a gradient and lse does not, so the gradient through the states' weights is lost. "
            "Fused attention kernels return such an lse, and queries and keys then get wrong gradients: use "
            "one whose lse is differentiable. If lse is meant to be a constant, filter this warning",
            GradientWarning,
        )
    wide = lse.to(backend.state_dtype(values.dtype, lse.dtype))
    merged, total = apply(_MergeStates, (values, wide), (plan, ranks), _without_gradient, plan.mode)
    return merged, total.to(lse.dtype)


def _make_plan(untraced: bool, values: torch.Tensor, lse: torch.Tensor, dim: int | None, base: str) -> _Plan:
    arguments.floating("values", values)
    arguments.floating("lse", lse)
    arguments.same_device("values", values, "lse", lse)
    arguments.choice("base", base, ("e", "2"))
    arguments.vectors_of("values", values, "lse", lse)
    dims = () if dim is None else (arguments.dim(dim, lse.ndim),)
    return _Plan(dims, logsumexp.base_params(base), Mode(untraced, is_recorded(values, lse)))


def _facts(values: torch.Tensor, lse: torch.Tensor, dims: tuple[int, ...], base: str) -> list[checks.Facts]:
    return [
        {
            "the shape of the result": backend.result_shape(values.shape, dims),
            "the dtypes": (values.dtype, lse.dtype),
            "the device type": values.device.type,
            "base": base,
            "whether a gradient is needed": is_recorded(values, lse),
        }
    ]


def _weighted(
    values: torch.Tensor, lse: torch.Tensor, state: torch.Tensor, dims: tuple[int, ...]
) -> tuple[torch.Tensor, ...]:
    """The inputs of the pass weighted_sum, where `state` is that of lse over `dims`."""
    top, total = (state.unsqueeze(dims[0]) if dims else state)[..., None].unbind(-2)
    return torch.broadcast_tensors(values, lse[..., None], top, total)


def _merge_packed(packed: torch.Tensor, params: backend.Params) -> torch.Tensor:
    """Merges along dimension 0 states whose last dimension holds the values, the maximum and the sum."""
    values, tops, sums = packed[..., :-2], packed[..., -2:-1], packed[..., -1:]
    state = backend.merge("logsumexp", packed[..., -2:], params, ("state",))["state"]
    shares = torch.where(sums == 0, 0.0, state[..., 1:] / sums)
    inputs = torch.broadcast_tensors(values, tops, state[..., :1], shares)
    mean = backend.run(backend.Reduction("weighted_sum", (0,), ("values",)), inputs, params)["values"]
    return torch.cat([mean, state], -1)


def _forward(
    values: torch.Tensor, lse: torch.Tensor, plan: _Plan, group: ProcessGroup | None, keep_wide: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The two results, then the merged values before their rounding, and the state of lse."""
    dims, params = plan.dims, plan.params
    of_lse = backend.run(backend.Reduction("logsumexp", dims, ("values", "state")), (lse,), params)
    inputs = _weighted(values, lse, of_lse["state"], dims)
    if group is None:
        wanted = ("values", "state") if keep_wide else ("values",)
        sums = backend.run(backend.Reduction("weighted_sum", dims, wanted, values.dtype), inputs, params)
        wide = sums["state"][..., 0] if keep_wide else sums["values"]
        return sums["values"], of_lse["values"], wide, of_lse["state"]
    mean = backend.run(backend.Reduction("weighted_sum", dims, ("values",)), inputs, params)["values"]
    packed = torch.cat([mean, of_lse["state"]], -1)
    if is_large(packed, group):
        packed = merge_scattered(packed, group, lambda parts: _merge_packed(parts, params))
    else:
        packed = _merge_packed(collectives.gather(packed, group), params)
    of_lse = backend.merge("logsumexp", packed[None, ..., -2:], params, ("values", "state"))
    wide = packed[..., :-2]
    merged = wide.to(values.dtype, memory_format=torch.contiguous_format, copy=True)
    return merged, of_lse["values"], wide, of_lse["state"]


def _without_gradient(
    values: torch.Tensor, lse: torch.Tensor, plan: _Plan, group: ProcessGroup | None
) -> tuple[torch.Tensor, ...]:
    return _forward(values, lse, plan, group, False)[:2]


class _MergeStates(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, values: torch.Tensor, lse: torch.Tensor, plan: _Plan, group: ProcessGroup | None
    ) -> tuple[torch.Tensor, ...]:
        merged, total, wide, state = _forward(values, lse, plan, group, True)
        save(ctx, values, lse, wide, state)
        ctx.plan, ctx.checked = plan, checks.mesh_to_check(group)
        return merged, total

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Sequence[torch.Tensor], grad_merged: torch.Tensor, grad_total: torch.Tensor
    ) -> tuple[Any, ...]:
        values, lse, wide, state = saved
        dims, params = ctx.plan.dims, ctx.plan.params
        checks.same_upstream("all_merge_states", ctx.checked, grad_merged, grad_total)
        for dim in dims:
            grad_merged, grad_total, wide = (
                grad_merged.unsqueeze(dim),
                grad_total.unsqueeze(dim),
                wide.unsqueeze(dim),
            )
        grad_merged, grad_values, grad_lse = grad_merged.expand(values.shape), None, None
        if ctx.needs_input_grad[0]:
            inputs = _weighted(grad_merged, lse, state, dims)
            (grad_values,) = backend.run(
                backend.Map("weighted_sum.terms", dims, (values.dtype,)), inputs, params
            )
        if ctx.needs_input_grad[1]:
            inputs = (values, grad_merged, wide.expand(values.shape))
            pull = backend.run(backend.Reduction("centred_dot", (values.ndim - 1,), ("values",)), inputs, {})
            softmax = backend.Map("logsumexp.gradient", dims, (lse.dtype,))
            (weights,) = backend.run(
                softmax, (lse,), {**params, "states": state, "upstream": state.new_ones(1)}
            )
            by_weight = pull["values"] * (params["rate"] * math.log(2)) + grad_total
            grad_lse = torch.where(weights == 0, 0.0, weights * by_weight)
        return grad_values, grad_lse, None, None
