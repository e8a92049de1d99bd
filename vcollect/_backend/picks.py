"""Moves the K elements that each row's ids pick: natively, or for a tracer in plain torch, which it can fuse.

These are no passes, since they touch only K elements of a row. kernels/picks_common.h describes them.
"""

from collections.abc import Callable

import torch

from vcollect._backend import memory, plans
from vcollect._backend.native import picks as native
from vcollect._backend.plain import picks as plain
from vcollect._backend.plain.picks import IGNORED as IGNORED
from vcollect._backend.plain.picks import Picked as Picked
from vcollect._backend.plain.picks import Shard as Shard
from vcollect._tracing import needs_dispatcher


def gather(
    shard: Shard,
    dtype: torch.dtype,
    logits: torch.Tensor,
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    upstream: torch.Tensor | None,
) -> Picked:
    """`ids` are int64. `upstream` has their shape or one element, and like the results it has `dtype`."""
    if not needs_dispatcher((logits, ids, mask, upstream)):
        logits = memory.readable(logits)
        if (run := plan_gather(shard, dtype, logits, ids, mask, upstream)) is not None:
            return run(logits, *[x if x is None else memory.dense(x) for x in (ids, mask, upstream)])
    return plain.gather(logits, ids, shard, dtype, mask, upstream)


def plan_gather(
    shard: Shard,
    dtype: torch.dtype,
    logits: torch.Tensor,
    ids: torch.Tensor,
    mask: torch.Tensor | None,
    upstream: torch.Tensor | None,
) -> Callable[..., Picked] | None:
    """Any kernel for readable tensors of `gather` like these, all but the logits contiguous."""
    if dtype is not torch.float32 or not ids.numel():
        return None
    upstream_stride = int(upstream is not None and upstream.numel() > 1)
    options = ids.shape[-1], upstream_stride, mask is not None and mask.dtype is torch.bool, shard
    return plans.for_tensor(native.plan_gather, logits, options)


def scatter(
    gradient: torch.Tensor, columns: torch.Tensor, dense_term: torch.Tensor, one_hot_term: torch.Tensor
) -> None:
    """Writes the sum of the terms to the `columns` that `gather` has found. `gradient` has at least one."""
    terms = columns, dense_term, one_hot_term
    run = None if needs_dispatcher((gradient, *terms)) else plan_scatter(gradient, columns)
    (run or plain.scatter)(gradient, *[x.contiguous() for x in terms])


def plan_scatter(gradient: torch.Tensor, columns: torch.Tensor) -> Callable[..., None] | None:
    """Any kernel for tensors of `scatter` like these, all but the gradient contiguous."""
    if columns.dtype is not torch.float32 or not columns.numel():
        return None
    return plans.for_tensor(native.plan_scatter, gradient, (columns.shape[-1],))
