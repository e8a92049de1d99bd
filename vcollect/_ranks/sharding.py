"""How a tensor is laid out over ranks."""

import dataclasses
from typing import Literal, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vcollect._ranks import groups
from vcollect._ranks.groups import Group
from vcollect._warnings import ShardingWarning, warn_once


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sharding:
    """Says how the inputs of a loss are split. Shards may be uneven or empty.

    Args:
        vocab: The group that splits the last dimension.
        batch: The group that splits the rows. With `vocab`, the two are the axes of a 2-D mesh.
        vocab_start: This rank's first global column. The default fits `shard_range` and equal padded
            shards if `vocab_size` is given, and equal shards if it is not.
        vocab_size: The number of real columns. Later ones are padding: never read, with gradient 0.
        grad_sync: What the caller does with parameter gradients across `batch`: "sum", or "mean" as DDP and
            FSDP do. With "mean", the gradient of a reduced loss is multiplied by the size of `batch`.
            Required with `batch`.
    """

    vocab: Group | None = None
    batch: Group | None = None
    vocab_start: int | None = None
    vocab_size: int | None = None
    grad_sync: Literal["sum", "mean"] | None = None

    def __post_init__(self) -> None:
        if self.grad_sync not in (None, "sum", "mean"):
            raise ValueError(f"grad_sync is {self.grad_sync!r}; expected 'sum' or 'mean'")
        if self.batch is not None and self.grad_sync is None:
            raise ValueError(
                "grad_sync is required with batch: 'mean' if parameter gradients are averaged across that "
                "group, as DDP and FSDP do, or 'sum' if they are summed"
            )
        if self.vocab_start is not None:
            _check_count("vocab_start", self.vocab_start, 0)
        if self.vocab_size is not None:
            _check_count("vocab_size", self.vocab_size, 1)
        vocab, batch = mesh_of(self)
        if vocab is not None and batch is not None and not torch.compiler.is_compiling():
            shared = set(dist.get_process_group_ranks(vocab)) & set(dist.get_process_group_ranks(batch))
            if len(shared) > 1:
                raise ValueError(
                    f"vocab and batch share the ranks {sorted(shared)}; expected two axes of a mesh, which "
                    "share only this rank"
                )

    def __deepcopy__(self, memo: object) -> "Sharding":
        return self  # Immutable, and a group cannot be copied.


def mesh_of(sharding: Sharding | None) -> tuple[ProcessGroup | None, ProcessGroup | None]:
    """The vocabulary group and the batch group, each None if it has no other rank."""
    if sharding is None:
        return None, None
    if not isinstance(sharding, Sharding):
        raise TypeError(f"sharding is {type(sharding).__name__}; expected a vcollect.Sharding or None")
    return groups.optional(sharding.vocab, "vocab"), groups.optional(sharding.batch, "batch")


class Placement(NamedTuple):
    """This rank's place under a `Sharding`, in numbers alone. A plan that keeps it keeps no group."""

    vocab_rank: int = 0
    vocab_ranks: int = 1
    batch_ranks: int = 1
    names_vocab: bool = False
    """Whether the group was given, even if it has one rank."""
    names_batch: bool = False
    vocab_start: int | None = None
    vocab_size: int | None = None
    grad_sync: str | None = None


UNSPLIT = (None, None), Placement()
"""`resolve(None)`"""


def resolve(sharding: Sharding | None) -> tuple[tuple[ProcessGroup | None, ProcessGroup | None], Placement]:
    """`mesh_of(sharding)`, and this rank's place in it."""
    if sharding is None:
        return UNSPLIT
    vocab, batch = mesh_of(sharding)
    return (vocab, batch), Placement(
        groups.rank(vocab),
        groups.size(vocab),
        groups.size(batch),
        sharding.vocab is not None,
        sharding.batch is not None,
        _as_int(sharding.vocab_start),
        _as_int(sharding.vocab_size),
        sharding.grad_sync,
    )


def gradient_scale(placement: Placement) -> int:
    """What the gradient of a reduced loss is multiplied by, to undo the caller's averaging."""
    if placement.grad_sync != "mean":
        return 1
    if not placement.names_batch and placement.vocab_ranks > 1:
        warn_once(
            'grad_sync="mean" is ignored, since it describes batch, and there is none. If other ranks hold '
            "other rows, give their group as batch. If DDP or FSDP averages the gradients across vocab "
            "itself, as in a contrastive loss, leave out grad_sync and multiply the loss by the size of that "
            "group for backward",
            ShardingWarning,
        )
    return placement.batch_ranks


def shard_range(size: int, group: Group | None) -> tuple[int, int]:
    """This rank's `(start, stop)` among `size` items.

    As with DTensor's `Shard`, each rank gets `ceil(size / ranks)`, and the last ones get fewer or none.
    """
    _check_count("size", size, 0)
    resolved = groups.required(group)
    return range_of(size, groups.rank(resolved), groups.size(resolved))


def range_of(size: int, rank: int, ranks: int) -> tuple[int, int]:
    each = (size + ranks - 1) // ranks
    return min(rank * each, size), min((rank + 1) * each, size)


def _as_int(value: int | None) -> int | None:
    return int(value) if isinstance(value, np.integer) else value


def _check_count(name: str, value: int, least: int) -> None:
    if isinstance(value, bool) or not isinstance(value, int | torch.SymInt | np.integer):
        raise TypeError(f"{name} is {type(value).__name__}; expected an int")
    if value < least:
        raise ValueError(f"{name} is {value}; expected at least {least}")
