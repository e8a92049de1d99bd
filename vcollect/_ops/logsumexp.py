"""log(sum(exp(x))) over dimensions that may be split across ranks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._backend import shortcuts
from vcollect._ranks import checks, groups
from vcollect._ranks.groups import Group

from . import arguments, dtensors
from .autograd import apply, as_row_data, first_order, is_recorded, save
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
    if arguments.is_dtensor(x):
        return dtensors.reduce(
            x,
            dim,
            keepdim,
            group,
            lambda local, ranks: logsumexp(local, dim, keepdim, group=ranks, dtype=dtype),
        )
    key = None
    if group is None:
        each_dim = dim if type(dim) is tuple else (dim,)
        value, key = shortcuts.attempt(("logsumexp", keepdim, dtype, *each_dim), (x,))
        if value is not None:
            return value
    ranks = groups.optional(group)
    floats, dims = checks.validate(
        "logsumexp", (ranks,), x, lambda: _check(x, dim, keepdim, dtype), lambda found: facts(*found, dtype)
    )
    checks.expect_shards("x", floats, dims, ranks)
    value = _run(floats, dims, ranks, dtype)
    if keepdim:
        value = value.view([1 if each in dims else size for each, size in enumerate(x.shape)])
    if key is not None and floats is x:
        shortcuts.remember(key, "logsumexp", (x,), dims, (rate(),), value)
    return value


def all_logsumexp(x: torch.Tensor, group: Group | None, *, dtype: torch.dtype | None = None) -> torch.Tensor:
    """The elementwise logsumexp of every rank's x, as `all_reduce` is for sums.

    Args:
        x: This rank's slice, of the same shape on every rank. It is not modified.
        group: The ranks.
        dtype: The result's dtype, by default that of x.
    """
    ranks = groups.required(group)
    x = checks.validate(
        "all_logsumexp", (ranks,), x, lambda: as_float(x, dtype), lambda found: facts(found, (), dtype)
    )
    return _run(x, (), ranks, dtype)


def rate(base: str = "e") -> float:
    """The kernel's option: log2 of the base. It is no global, which torch.compile would make a variable."""
    return 1.0 if base == "2" else 1.4426950408889634


def as_float(x: torch.Tensor, dtype: torch.dtype | None) -> torch.Tensor:
    """x in a dtype that is precise enough for the result. Integers are promoted, as in torch."""
    arguments.tensor("x", x)
    if dtype is not None:
        arguments.result_dtype(dtype)
    if x.dtype not in arguments.FLOAT_DTYPES:
        if x.is_floating_point() or x.is_complex():
            arguments.floating("x", x)
        return x.to(torch.float64 if dtype is torch.float64 else torch.get_default_dtype())
    return x.double() if dtype is torch.float64 else x


def _check(
    x: torch.Tensor, dim: int | Sequence[int], keepdim: bool, dtype: torch.dtype | None
) -> tuple[torch.Tensor, tuple[int, ...]]:
    x = as_float(x, dtype)
    arguments.flag("keepdim", keepdim)
    dims = arguments.dims(dim, x.ndim or 1)
    return x, dims if x.ndim else ()


def facts(x: torch.Tensor, dims: tuple[int, ...], dtype: torch.dtype | None) -> list[checks.Facts]:
    return [
        {
            "dim": dims,
            "the shape of the result": backend.result_shape(x.shape, dims),
            "the dtype of x": x.dtype,
            "the device type": x.device.type,
            "dtype": dtype,
            "whether x needs a gradient": is_recorded(x),
        }
    ]


def _run(
    x: torch.Tensor, dims: tuple[int, ...], group: ProcessGroup | None, dtype: torch.dtype | None
) -> torch.Tensor:
    options = dims, group, dtype or x.dtype
    return apply(_LogSumExp, (x,), *options, without_gradient=lambda: forward(x, *options, False)[0])


def forward(
    x: torch.Tensor,
    dims: tuple[int, ...],
    group: ProcessGroup | None,
    dtype: torch.dtype | None,
    keep_state: bool,
) -> tuple[torch.Tensor, torch.Tensor]:
    if group is None:
        return backend.reduce("logsumexp", (x,), dims, options=(rate(),), dtype=dtype, keep_state=keep_state)
    _, state = backend.reduce("logsumexp", (x,), dims, options=(rate(),), keep_state=True)
    return merge_across("logsumexp", state, x, group, (rate(),), dtype)


class _LogSumExp(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: torch.Tensor, dims: tuple[int, ...], group: ProcessGroup | None, dtype: torch.dtype
    ) -> torch.Tensor:
        value, state = forward(x, dims, group, dtype, True)
        save(ctx, x, state)
        ctx.dims, ctx.checked = dims, checks.mesh_to_check(group)
        return value

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        x, state = saved
        checks.same_upstream("logsumexp", ctx.checked, upstream)
        upstream, stride = as_row_data(upstream, state.dtype)
        (gradient,) = backend.map(
            "logsumexp",
            "gradient",
            (x,),
            (x.dtype,),
            ctx.dims,
            row_data=(state, upstream),
            options=(rate(), stride),
        )
        return gradient, None, None, None
