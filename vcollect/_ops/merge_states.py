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

from . import arguments, dtensors, logsumexp
from .autograd import apply, first_order, is_recorded, save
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


class _Call(NamedTuple):
    dims: tuple[int, ...]
    rate: float
    group: ProcessGroup | None


def _merge(
    operation: str, values: torch.Tensor, lse: torch.Tensor, group: Group | None, dim: int | None, base: str
) -> tuple[torch.Tensor, torch.Tensor]:
    ranks = groups.optional(group)
    dims = checks.validate(
        operation,
        (ranks,),
        values,
        lambda: _check(values, lse, dim, base),
        lambda dims: _facts(values, lse, dims, base),
    )
    if is_recorded(values) and not is_recorded(lse):
        warn_once(
            "values needs a gradient and lse does not, so the gradient through the states' weights is lost. "
            "Fused attention kernels return such an lse, and queries and keys then get wrong gradients: use "
            "one whose lse is differentiable. If lse is meant to be a constant, filter this warning",
            GradientWarning,
        )
    call = _Call(dims, logsumexp.rate(base), ranks)
    wide = lse.to(backend.state_dtype(values.dtype, lse.dtype))
    merged, total = apply(
        _MergeStates, (values, wide), call, without_gradient=lambda: _forward(values, wide, call, False)[:2]
    )
    return merged, total.to(lse.dtype)


def _check(values: torch.Tensor, lse: torch.Tensor, dim: int | None, base: str) -> tuple[int, ...]:
    arguments.floating("values", values)
    arguments.floating("lse", lse)
    arguments.same_device("values", values, "lse", lse)
    arguments.choice("base", base, ("e", "2"))
    arguments.vectors_of("values", values, "lse", lse)
    return () if dim is None else (arguments.dim(dim, lse.ndim),)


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
    """The inputs of the kernel weighted_sum, where `state` is that of lse over `dims`."""
    top, total = (state.unsqueeze(dims[0]) if dims else state)[..., None].unbind(-2)
    return torch.broadcast_tensors(values, lse[..., None], top, total)


def _merge_packed(packed: torch.Tensor, rate: float) -> torch.Tensor:
    """Merges along dimension 0 states whose last dimension holds the values, the maximum and the sum."""
    values, tops, sums = packed[..., :-2], packed[..., -2:-1], packed[..., -1:]
    _, state = backend.merge("logsumexp", packed[..., -2:], (packed,), options=(rate,))
    shares = torch.where(sums == 0, 0.0, state[..., 1:] / sums)
    inputs = torch.broadcast_tensors(values, tops, state[..., :1], shares)
    mean, _ = backend.reduce("weighted_sum", inputs, (0,), options=(rate,), dtype=packed.dtype)
    return torch.cat([mean, state], -1)


def _forward(
    values: torch.Tensor, lse: torch.Tensor, call: _Call, keep_wide: bool
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor]:
    """The two results, then the merged values before their rounding, and the state of lse."""
    dims, rate, group = call
    total, state = backend.reduce(
        "logsumexp", (lse,), dims, options=(rate,), dtype=lse.dtype, keep_state=True
    )
    inputs, dtype = _weighted(values, lse, state, dims), values.dtype if group is None else lse.dtype
    merged, wide = backend.reduce(
        "weighted_sum", inputs, dims, options=(rate,), dtype=dtype, keep_state=keep_wide and group is None
    )
    if group is None:
        return merged, total, wide[..., 0] if keep_wide else merged, state
    packed = torch.cat([merged, state], -1)
    if is_large(packed, group):
        packed = merge_scattered(packed, group, lambda parts: _merge_packed(parts, rate))
    else:
        packed = _merge_packed(collectives.gather(packed, group), rate)
    total, state = backend.merge(
        "logsumexp", packed[None, ..., -2:], (lse,), options=(rate,), dtype=lse.dtype
    )
    wide = packed[..., :-2]
    return wide.to(values.dtype, memory_format=torch.contiguous_format, copy=True), total, wide, state


class _MergeStates(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: torch.Tensor, lse: torch.Tensor, call: _Call) -> tuple[torch.Tensor, ...]:
        merged, total, wide, state = _forward(values, lse, call, True)
        save(ctx, values, lse, wide, state)
        ctx.call, ctx.checked = call, checks.mesh_to_check(call.group)
        return merged, total

    @staticmethod
    @first_order
    def backward(
        ctx: Any, saved: Sequence[torch.Tensor], grad_merged: torch.Tensor, grad_total: torch.Tensor
    ) -> tuple[Any, ...]:
        values, lse, wide, state = saved
        dims, rate, _ = ctx.call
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
            (grad_values,) = backend.map(
                "weighted_sum", "terms", inputs, (values.dtype,), dims, options=(rate,)
            )
        if ctx.needs_input_grad[1]:
            operands = (values, grad_merged, wide.expand(values.shape))
            pull, _ = backend.reduce("centred_dot", operands, (values.ndim - 1,), dtype=lse.dtype)
            (weights,) = backend.map(
                "logsumexp",
                "gradient",
                (lse,),
                (lse.dtype,),
                dims,
                row_data=(state, state.new_ones(1)),
                options=(rate, 0),
            )
            grad_lse = torch.where(weights == 0, 0.0, weights * (pull * (rate * math.log(2)) + grad_total))
        return grad_values, grad_lse, None
