"""Moves the K elements that each row's ids pick: natively, or for a tracer in plain torch, which it can fuse.

These are no passes, since they touch only K elements of a row. kernels/picks_common.h describes them.
"""

import torch

from vcollect._backend import memory, plans
from vcollect._backend.native import picks as native
from vcollect._backend.plain import picks as plain
from vcollect._backend.plain.picks import IGNORED as IGNORED
from vcollect._backend.plain.picks import Picked as Picked
from vcollect._backend.plain.picks import Shard as Shard
from vcollect._tracing import needs_dispatcher


def gather(
    logits: torch.Tensor,
    ids: torch.Tensor,
    shard: Shard,
    dtype: torch.dtype,
    mask: torch.Tensor | None = None,
    upstream: torch.Tensor | None = None,
) -> Picked:
    """`ids` are int64. `upstream` has their shape or one element, and like the results it has `dtype`."""
    if dtype is torch.float32 and not needs_dispatcher((logits, ids, mask, upstream)) and ids.numel():
        logits = memory.readable(logits)
        upstream_stride = int(upstream is not None and upstream.numel() > 1)
        options = ids.shape[-1], upstream_stride, mask is not None and mask.dtype is torch.bool, shard
        if (run := plans.for_tensor(native.plan_gather, logits, options)) is not None:
            return run(logits, *[x if x is None else memory.dense(x) for x in (ids, mask, upstream)])
    return plain.gather(logits, ids, shard, dtype, mask, upstream)


def scatter(
    gradient: torch.Tensor, columns: torch.Tensor, dense_term: torch.Tensor, one_hot_term: torch.Tensor
) -> None:
    """Writes the sum of the terms to the `columns` that `gather` has found. `gradient` has at least one."""
    run, terms = None, (columns, dense_term, one_hot_term)
    if columns.dtype is torch.float32 and not needs_dispatcher((gradient, *terms)) and columns.numel():
        run = plans.for_tensor(native.plan_scatter, gradient, (columns.shape[-1],))
    (run or plain.scatter)(gradient, *[x.contiguous() for x in terms])
