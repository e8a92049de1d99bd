"""The ways to cut the inputs into shards."""

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from vcollect._ranks.sharding import range_of

# Where a rank's shard starts. With `rank == ranks`, each gives `size`.
_STARTS: dict[str, Callable[[int, int, int], int]] = {
    "evenly": lambda size, rank, ranks: range_of(size, rank, ranks)[0],
    # One item each, and the rest in shares that grow with the rank.
    "unevenly": lambda size, rank, ranks: (
        min(rank, size) + max(size - ranks, 0) * rank * (rank + 1) // (ranks * (ranks + 1))
    ),
    # The first, since an even split can only leave the last ones empty.
    "with an empty shard": lambda size, rank, ranks: range_of(size, max(rank - 1, 0), ranks - 1)[0],
}


@dataclasses.dataclass(frozen=True)
class Split:
    """`cuts[i]` has the start of each rank's shard of input i and then its end, or is None if replicated."""

    ranks: int
    dims: tuple[int | None, ...]
    cuts: tuple[tuple[int, ...] | None, ...]
    kind: str = dataclasses.field(compare=False)

    def shards(self, inputs: Sequence[Any], rank: int) -> list[Any]:
        return [
            x if cuts is None else x.narrow(dim, cuts[rank], cuts[rank + 1] - cuts[rank])
            for x, dim, cuts in zip(inputs, self.dims, self.cuts, strict=True)
        ]

    @property
    def sizes(self) -> list[tuple[int, ...]]:
        """The shards' sizes, once for all the inputs that are cut alike."""
        return [
            tuple(b - a for a, b in itertools.pairwise(cuts)) for cuts in dict.fromkeys(self.cuts) if cuts
        ]

    @property
    def has_empty(self) -> bool:
        return any(0 in sizes for sizes in self.sizes)

    def __str__(self) -> str:
        if self.ranks == 1:
            return "on 1 rank"
        sizes = " and ".join(str(list(sizes)) for sizes in self.sizes)
        return f"on {self.ranks} ranks" + (f", split {self.kind} into sizes {sizes}" if sizes else "")


def splits(inputs: Sequence[Any], dims: Sequence[int | None], ranks: int) -> list[Split]:
    """The distinct splits, the mildest first. Dimensions of one size are cut at the same places."""
    found = []
    for kind, start in list(_STARTS.items())[: 1 if ranks == 1 else None]:
        cuts = tuple(
            None if dim is None else tuple(start(x.shape[dim], rank, ranks) for rank in range(ranks + 1))
            for x, dim in zip(inputs, dims, strict=True)
        )
        found.append(Split(ranks, tuple(dims), cuts, kind))
    return list(dict.fromkeys(found))
