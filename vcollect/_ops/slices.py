"""Moves between whole tensors and slices, with the gradients that one device would give."""

import zlib
from collections.abc import Sequence
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect._ranks import checks, collectives, groups
from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import range_of

from . import arguments
from .autograd import apply, first_order, is_recorded


def shard(x: torch.Tensor, dim: int, group: Group | None) -> torch.Tensor:
    """This rank's slice of a whole tensor that every rank holds, as a view, by `shard_range`.

    Backward gathers, so every rank gets the whole gradient.
    """
    ranks = groups.required(group)
    dim = checks.validate(
        "shard", (ranks,), x, lambda: _check(x, dim), lambda found: _facts_of_whole(x, found)
    )
    return x if ranks is None else apply(_Shard, (x,), (dim, ranks))


def unshard(x: torch.Tensor, dim: int, group: Group | None) -> torch.Tensor:
    """The whole tensor, on every rank, from the ranks' slices. These may have any sizes along `dim`.

    Backward slices. The sizes are exchanged first, which waits for the GPU.
    """
    ranks = groups.required(group)
    dim = checks.validate(
        "unshard",
        (ranks,),
        x,
        lambda: _check(x, dim),
        lambda found: _facts(x, found, (*x.shape[:found], "any", *x.shape[found + 1 :])),
    )
    if ranks is None:
        return x
    rest = f"{x.dtype} of shape {[*x.shape[:dim], None, *x.shape[dim + 1 :]]}".replace("None", "any")
    header = torch.tensor([x.shape[dim], zlib.crc32(rest.encode())], device=x.device)
    sizes, digests = collectives.gather(header, ranks, sizes_agree=True).T.tolist()
    if len(set(digests)) > 1:
        raise ValueError(f"x is {rest} on this rank, but not on every rank; expected the same on all")
    return apply(_Unshard, (x,), (dim, sizes, ranks))


def replicate(x: torch.Tensor, group: Group | None) -> torch.Tensor:
    """Marks where a value that every rank holds feeds rank-local work, as `lse` does in `x_local - lse`.

    Forward is the identity. Backward sums over the group, since each rank sees only its part of the gradient.
    """
    ranks = groups.required(group)
    checks.validate(
        "replicate", (ranks,), x, lambda: arguments.tensor("x", x), lambda _: _facts_of_whole(x, None)
    )
    return x if ranks is None else apply(_Replicate, (x,), (ranks,))


def _check(x: torch.Tensor, dim: int) -> int:
    arguments.tensor("x", x)
    return arguments.dim(dim, x.ndim)


def _facts(x: torch.Tensor, dim: int | None, shape: tuple[object, ...]) -> list[checks.Facts]:
    return [
        {
            "dim": dim,
            "the shape of x": shape,
            "the dtype of x": x.dtype,
            "the device type": x.device.type,
            "whether x needs a gradient": is_recorded(x),
        }
    ]


def _facts_of_whole(x: torch.Tensor, dim: int | None) -> list[checks.Facts]:
    return [{**_facts(x, dim, tuple(x.shape))[0], "the values of x, which has to be whole on every rank": x}]


class _Shard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int, group: ProcessGroup) -> torch.Tensor:
        ranges = [range_of(x.shape[dim], rank, group.size()) for rank in range(group.size())]
        ctx.dim, ctx.sizes, ctx.group = dim, [stop - start for start, stop in ranges], group
        start, stop = ranges[group.rank()]
        return x.narrow(dim, start, stop - start)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        return collectives.concatenate(upstream, ctx.dim, ctx.sizes, ctx.group), None, None


class _Unshard(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, dim: int, sizes: list[int], group: ProcessGroup) -> torch.Tensor:
        ctx.mine = dim, sum(sizes[: group.rank()]), x.shape[dim]
        ctx.checked = checks.mesh_to_check(group)
        return collectives.concatenate(x, dim, sizes, group)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        checks.same_upstream("unshard", ctx.checked, upstream)
        return upstream.narrow(*ctx.mine), None, None, None


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[torch.Tensor], upstream: torch.Tensor) -> tuple[Any, ...]:
        # In float32 at least: a 16-bit sum would round once for each rank.
        wide = upstream.to(torch.promote_types(upstream.dtype, torch.float32))
        return collectives.total(wide, ctx.group).to(upstream.dtype), None
