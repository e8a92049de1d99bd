"""The twin of kernels/picks_common.h and kernels/passes/picks.h."""

from typing import NamedTuple

import torch

from . import loss
from .fields import Fields, Named, fetch_fields

ELSEWHERE, IGNORED = -1, -2
"""What stands for the column of an id that has none in this shard."""


class Shard(NamedTuple):
    ignore_index: int
    vocab_start: int
    shard_width: int
    is_split: bool


class Picked(NamedTuple):
    logits: torch.Tensor
    columns: torch.Tensor
    row_mask: torch.Tensor
    total: torch.Tensor | None


def gather(
    logits: torch.Tensor,
    ids: torch.Tensor,
    shard: Shard,
    dtype: torch.dtype,
    mask: torch.Tensor | None,
    upstream: torch.Tensor | None,
) -> Picked:
    wanted, local = ids != shard.ignore_index, ids - shard.vocab_start
    here = wanted & (local >= 0) & (local < shard.shard_width)
    picked = logits.gather(-1, local.where(here, 0)) if logits.shape[-1] else logits.new_zeros(ids.shape)
    entries = (wanted.to(torch.uint8) if shard.is_split else wanted.to(torch.uint8) + (wanted & ~here)).amax(
        -1
    )
    return Picked(
        picked.where(here, 0).to(dtype),
        local.where(here, torch.where(wanted, ELSEWHERE, IGNORED)).to(dtype),
        entries if mask is None else entries * mask,
        None if upstream is None else upstream.where(wanted, 0).sum(-1),
    )


def scatter(
    gradient: torch.Tensor, columns: torch.Tensor, dense_term: torch.Tensor, one_hot_term: torch.Tensor
) -> None:
    # Every pick has to write. One with no column repeats another that has one, or else rewrites column 0.
    last, source = columns.max(-1, keepdim=True)
    values = (dense_term + one_hot_term).to(gradient.dtype)
    spare = values.gather(-1, source).where(last >= 0, gradient[..., :1])
    here = columns >= 0
    gradient.scatter_(-1, columns.where(here, last.clamp(min=0)).long(), values.where(here, spare))


def log_probs(inputs: Fields, params: Named) -> Fields:
    logits, columns = inputs
    top, excess, _, status = fetch_fields(params.saved)
    (found,) = loss.if_row_counts(status, (logits - top) * params.inverse_temperature - excess.log1p())
    return [found.masked_fill(columns == IGNORED, 0)]


def gradient(inputs: Fields, params: Named) -> Fields:
    _, columns = inputs
    first = torch.searchsorted(columns.sort().values, columns)  # the same for all the picks of one column
    upstream = params.grad_logprobs.reshape(-1).expand(columns.numel()).reshape(columns.shape)
    sums = torch.zeros_like(columns).scatter_add(1, first, upstream)
    status = fetch_fields(params.saved)[-1]
    return loss.if_row_counts(status, sums.gather(1, first) * params.inverse_temperature)
