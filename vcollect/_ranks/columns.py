"""Which columns of the vocabulary a rank holds, and whether the ranks' columns fit together."""

from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect._ranks import collectives
from vcollect._ranks.sharding import Placement
from vcollect._warnings import ShardingWarning, warn_once

_PIECE = 1 << 24
_LOOKS_WHOLE = (
    "this rank's shard is as wide as the whole vocab_size, so every rank of vocab but the first holds only "
    "padding, and gets a gradient of 0. Pass each rank its own columns, as vcollect.shard gives them, or "
    "leave out vocab. If the shards really are padded that far, give vocab_start"
)


class Columns(NamedTuple):
    """This rank's real columns: its first `width` are the global ones from `start` on."""

    start: int
    width: int
    vocab_size: int | None
    guessed: bool
    """Whether `start` is the default, which is right only if it puts the shards in rank order."""


def columns_of(placement: Placement, local_width: int) -> Columns:
    """Places a shard that is `local_width` wide, padding included."""
    start, size = placement.vocab_start, placement.vocab_size
    rank, ranks = placement.vocab_rank, placement.vocab_ranks
    if ranks == 1:
        if start:
            raise ValueError(f"vocab_start is {start}; expected 0, since the vocabulary is not split")
        if size is not None and size > local_width:
            raise ValueError(f"vocab_size is {size}, but the last dimension has only {local_width} columns")
    guessed = start is None
    if start is None:
        # Of a single class, the first rank's share is the whole.
        if ranks > 1 and size is not None and local_width >= size and (size > 1 or rank > 0):
            warn_once(_LOOKS_WHOLE, ShardingWarning)
        start = rank * max(local_width, 0 if size is None else (size + ranks - 1) // ranks)
    return Columns(
        start, local_width if size is None else max(0, min(local_width, size - start)), size, guessed
    )


class Coverage(NamedTuple):
    """Which columns each rank of `vocab` holds."""

    starts: torch.Tensor
    widths: torch.Tensor
    columns: Columns
    vocab: ProcessGroup

    def fits(self) -> torch.Tensor:
        """Whether the shards cover the vocabulary with no gap or overlap. Never waits for a GPU."""
        starts, widths, size = self.starts, self.widths, self.columns.vocab_size
        if not self.columns.guessed:
            starts, order = starts.sort()
            widths = widths[order]
        ends = widths.cumsum(0)
        fits = ((starts + widths == ends) | (widths == 0)).all()
        return fits if size is None else fits & (ends[-1] == size)

    def classes(self) -> int:
        return int(self.widths.sum())

    def coverage_error(self) -> str | None:
        """What is wrong, unless the shards fit."""
        if self.fits():
            return None
        ranks, size = torch.distributed.get_process_group_ranks(self.vocab), self.columns.vocab_size
        held = ", ".join(
            f"rank {rank} has [{start:.0f}, {start + width:.0f})"
            for rank, start, width in zip(ranks, self.starts.tolist(), self.widths.tolist(), strict=True)
            if width
        )
        whole = "the vocabulary" if size is None else f"the {size} columns of the vocabulary"
        advice = "Check vocab_size, and give uneven shards a vocab_start"
        return f"the shards do not tile {whole}: {held}. {advice}"


def gather_with_columns(
    state: torch.Tensor, columns: Columns, vocab: ProcessGroup
) -> tuple[torch.Tensor, Coverage]:
    """Gathers the states, and in the same collective each shard's place. All is NaN unless the shards fit."""
    # In pieces of 24 bits, which is what a float32 holds exactly.
    pieces = [piece for n in (columns.start, columns.width) for piece in (n // _PIECE, n % _PIECE)]
    flat = torch.cat([state.view(-1), *[state.new_full((1,), piece) for piece in pieces]])
    gathered = collectives.gather(flat, vocab)
    high, low = gathered[:, -4:].double().unflatten(1, (2, 2)).unbind(2)
    starts, widths = torch.add(low, high, alpha=_PIECE).unbind(1)
    coverage = Coverage(starts, widths, columns, vocab)
    states = torch.where(coverage.fits(), gathered[:, :-4], torch.nan)
    return states.view(vocab.size(), *state.shape), coverage
