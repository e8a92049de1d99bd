"""Which columns of the vocabulary a rank holds, and whether the ranks' columns fit together."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect._ranks import collectives, groups
from vcollect._ranks.sharding import Sharding

_PIECE = 1 << 24


class Columns(NamedTuple):
    """This rank's real columns: its first `width` are the global ones from `start` on."""

    start: int
    width: int
    vocab_size: int | None
    guessed: bool
    """Whether `start` is the default, which is right only if it puts the shards in rank order."""


def columns_of(sharding: Sharding | None, vocab: ProcessGroup | None, local_width: int) -> Columns:
    """Places a shard that is `local_width` wide, padding included."""
    start, size = (None, None) if sharding is None else (sharding.vocab_start, sharding.vocab_size)
    if vocab is None:
        if start:
            raise ValueError(f"vocab_start is {start}; expected 0, since the vocabulary is not split")
        if size is not None and size > local_width:
            raise ValueError(f"vocab_size is {size}, but the last dimension has only {local_width} columns")
    guessed = start is None
    if start is None:
        ranks = groups.size(vocab)
        start = groups.rank(vocab) * max(local_width, 0 if size is None else (size + ranks - 1) // ranks)
    return Columns(
        start, local_width if size is None else max(0, min(local_width, size - start)), size, guessed
    )


def gather_with_columns(
    state: torch.Tensor, columns: Columns, vocab: ProcessGroup
) -> tuple[torch.Tensor, Callable[[], str | None]]:
    """Gathers the states, and in the same collective each shard's place. All is NaN unless the shards tile.

    The second result waits for the device, and says what is wrong if anything is.
    """
    # In pieces of 24 bits, which is what a float32 holds exactly.
    pieces = [piece for n in (columns.start, columns.width) for piece in (n // _PIECE, n % _PIECE)]
    flat = torch.cat([state.view(-1), *[state.new_full((1,), piece) for piece in pieces]])
    gathered = collectives.gather(flat, vocab)
    high, low = gathered[:, -4:].double().unflatten(1, (2, 2)).unbind(2)
    starts, widths = torch.add(low, high, alpha=_PIECE).unbind(1)
    fits = tile(starts, widths, columns)
    states = torch.where(fits, gathered[:, :-4], torch.nan).view(vocab.size(), *state.shape)
    return states, lambda: None if fits else tiling_error(starts, widths, columns.vocab_size, vocab)


def tile(starts: torch.Tensor, widths: torch.Tensor, columns: Columns) -> torch.Tensor:
    """Whether the non-empty shards cover the vocabulary with no gap or overlap. Does not wait for a GPU."""
    if not columns.guessed:
        starts, order = starts.sort()
        widths = widths[order]
    ends = widths.cumsum(0)
    fits = ((starts + widths == ends) | (widths == 0)).all()
    return fits if columns.vocab_size is None else fits & (ends[-1] == columns.vocab_size)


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
    return f"the shards do not tile {whole}: {held}. Check vocab_size, and give uneven shards a vocab_start"
