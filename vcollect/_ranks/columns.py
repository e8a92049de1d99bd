"""Which columns of the vocabulary a rank holds, and whether the ranks' columns fit together."""

from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect._ranks import groups
from vcollect._ranks.sharding import Sharding


class Columns(NamedTuple):
    """This rank's real columns: its first `width` are the global ones from `start` on."""

    start: int
    width: int
    vocab_size: int | None


def columns_of(sharding: Sharding | None, vocab: ProcessGroup | None, local_width: int) -> Columns:
    """Places a shard that is `local_width` wide, padding included."""
    start, size = (None, None) if sharding is None else (sharding.vocab_start, sharding.vocab_size)
    if vocab is None:
        if start:
            raise ValueError(f"vocab_start is {start}; expected 0, since the vocabulary is not split")
        if size is not None and size > local_width:
            raise ValueError(f"vocab_size is {size}, but the last dimension has only {local_width} columns")
    if start is None:
        ranks = groups.size(vocab)
        start = groups.rank(vocab) * max(local_width, 0 if size is None else (size + ranks - 1) // ranks)
    return Columns(start, local_width if size is None else max(0, min(local_width, size - start)), size)


def tile(starts: torch.Tensor, widths: torch.Tensor, vocab_size: int | None) -> torch.Tensor:
    """Whether the non-empty shards cover the vocabulary with no gap or overlap. Does not wait for a GPU."""
    starts, order = starts.sort()
    widths = widths[order]
    ends = widths.cumsum(0)
    fits = ((starts + widths == ends) | (widths == 0)).all()
    return fits if vocab_size is None else fits & (ends[-1] == vocab_size)


def tiling_error(
    starts: torch.Tensor, widths: torch.Tensor, vocab_size: int | None, vocab: ProcessGroup
) -> str:
    """What to say when `tile` is false."""
    ranks = torch.distributed.get_process_group_ranks(vocab)
    held = ", ".join(
        f"rank {rank} has [{start:.0f}, {start + width:.0f})"
        for rank, start, width in zip(ranks, starts.tolist(), widths.tolist(), strict=True)
        if width
    )
    whole = "the vocabulary" if vocab_size is None else f"the {vocab_size} columns of the vocabulary"
    return f"the shards do not tile {whole}: {held}. Check vocab_start and vocab_size in the Sharding"
