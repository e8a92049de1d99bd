"""Plans the kernels of kernels/picks_common.h, for readable tensors with at least one row."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vcollect._backend import layout
from vcollect._backend.native import standalone, torch_private, work
from vcollect._backend.plain.picks import Picked, Shard

GATHER = standalone.Kernel("gather_picks", "picks", "GatherArguments", "kPickThreads")
SCATTER = standalone.Kernel("scatter_picks", "picks", "ScatterArguments", "kPickThreads")
_WARP = 32


class _GatherConstants(NamedTuple):
    layout: layout.Layout
    picks: int
    upstream_stride: int
    mask_is_bool: bool
    ignore_index: int
    vocab_start: int
    shard_width: int
    is_split: bool


class _ScatterConstants(NamedTuple):
    layout: layout.Layout
    picks: int


def plan_gather(
    logits: torch.Tensor, picks: int, upstream_stride: int, mask_is_bool: bool, shard: Shard
) -> Callable[..., Picked] | None:
    """What takes the logits, and then contiguous ids, mask and upstream. None if plain torch must serve."""
    launch = _plan(GATHER, logits, _GatherConstants, picks, upstream_stride, mask_is_bool, *shard)
    if launch is None:
        return None
    rows = logits.shape[:-1]
    per_pick, per_row = work.contiguous((*rows, picks), torch.float32), work.contiguous(rows, torch.float32)
    row_mask, gpu = work.contiguous(rows, torch.uint8), logits.device.index if logits.is_cuda else None
    empty = torch_private.empty_cpu if gpu is None else torch_private.empty_cuda

    def gather(logits: torch.Tensor, ids: torch.Tensor, mask: Any, upstream: Any) -> Picked:
        if gpu is not None and gpu != torch_private.cuda_device():
            with torch.cuda.device(gpu):
                return gather(logits, ids, mask, upstream)
        total = None if upstream is None else empty(*per_row)
        picked = Picked(empty(*per_pick), empty(*per_pick), empty(*row_mask), total)
        launch(logits, ids, mask, upstream, *picked)
        return picked

    return gather


def plan_scatter(gradient: torch.Tensor, picks: int) -> standalone.Launch | None:
    """What takes the gradient, and then contiguous columns and terms. None if plain torch must serve."""
    return _plan(SCATTER, gradient, _ScatterConstants, picks)


def _plan(
    kernel: standalone.Kernel, x: torch.Tensor, constants: Callable[..., Any], *others: Any
) -> standalone.Launch | None:
    loops = layout.describe(x.shape, [x.stride()], [x.ndim - 1], columns=False)
    blocks = -(-loops.rows * _WARP // kernel.block)
    if not standalone.serves(x) or not work.fits_a_job(loops) or blocks > standalone.MOST_BLOCKS:
        return None
    return standalone.plan(kernel, x, blocks, constants(loops, *others))
