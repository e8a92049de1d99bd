"""How each traversal cuts its work into blocks. The plans are the structs of the same names in kernels/cuda/.

`capacity` is the number of threads that the device holds at once.
"""

from typing import NamedTuple

from vcollect._backend.layout import Layout
from vcollect._backend.native import structs
from vcollect._backend.native.cuda.kernels import Kernel, max_steps
from vcollect._backend.native.work import Work

MOST_GROUPS = 1024
"""Blocks count themselves off in at most this many groups, since each group takes a counter."""

_WAVES = 4  # long rows are split until the work fills the device this often, so that its last wave is small
_LEAST_FAN_IN = 128  # what a warp loads at once
_SHARED_BYTES = (48 << 10) - 128  # what a block gets on every device, less what the kernel declares itself
_THREAD_BYTES = 192  # a wider row of a tile is cut into chunks
_NARROW_BYTES = 144  # a thread of a tile takes as many rows as fit in this


class SumTree(NamedTuple):
    leaves: int = 0
    fan_in: int = 0
    first_counter: int = 0

    def levels(self) -> list[int]:
        """The number of nodes on each level, from the leaves to the root."""
        levels = [self.leaves]
        while levels[-1] > 1:
            levels.append(ceil_div(levels[-1], self.fan_in))
        return levels


class MergePlan(NamedTuple):
    parts: int = 0
    rows_per_group: int = 0
    log2_merge_team: int = 0
    tree: SumTree = SumTree()


class RowPlan(NamedTuple):
    log2_team: int
    packs_per_split: int
    splits: int
    tree: SumTree = SumTree()
    blocks_per_group: int = 0
    merge: MergePlan = MergePlan()

    def blocks(self, layout: Layout, threads: int) -> int:
        return ceil_div(layout.lines * self.splits << self.log2_team, threads)


class ColumnPlan(NamedTuple):
    splits: int

    def blocks(self, layout: Layout, kernel: Kernel) -> int:
        return ceil_div(layout.lines * self.splits * ceil_div(layout.columns, kernel.pack), kernel.threads)


class TilePlan(NamedTuple):
    rows: int
    log2_span: int
    chunks: int
    chunk: int
    per_run: int
    region: tuple[int, ...]
    swizzle: tuple[int, ...]
    shared_bytes: int
    tree: SumTree = SumTree()

    def blocks(self, layout: Layout) -> int:
        return layout.lines // layout.size[0] * self.per_run

    def threads(self) -> int:
        return self.chunks << self.log2_span


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def sum_tree(leaves: int, first_counter: int = 0) -> SumTree:
    return SumTree(leaves, max(_LEAST_FAN_IN, ceil_div(leaves, MOST_GROUPS)), first_counter)


def log2_merge_team(parts: int, rows: int, threads: int) -> int:
    """It depends on the sizes alone, and not on the device, so that every rank merges in the same order."""
    return _log2_team(max(min(ceil_div(parts, 4), 65536 // rows), ceil_div(parts, max_steps())), threads)


def reduce_rows(kernel: Kernel, layout: Layout, capacity: int) -> RowPlan:
    packs = layout.length // kernel.pack
    batches, most_steps = max(1, ceil_div(packs, kernel.batch)), kernel.most_runs * kernel.run_batches
    log2_team = _log2_team(batches, kernel.threads)
    # Setting out and merging cost as much as two batches. While rows are plentiful, smaller teams take more
    # steps in between. Under a warp they read shorter runs of memory, so that stops sooner.
    while (
        log2_team > 3
        and batches < min(8 if log2_team > 5 else 4, most_steps // 2) << log2_team
        and layout.lines << log2_team > 2 * capacity
    ):
        log2_team -= 1
    steps = ceil_div(batches, 1 << log2_team)
    # Merging the splits takes as long as several steps.
    wanted = 1 if steps <= 8 else max(1, _WAVES * capacity // (layout.lines << log2_team))
    splits = max(wanted, ceil_div(steps, most_steps))
    return _row_plan(log2_team, packs, kernel.batch * ceil_div(steps, splits))


def map_rows(kernel: Kernel, layout: Layout, capacity: int) -> RowPlan:
    most_steps = (
        2 if len(kernel.variant.input_types) == 1 else 4
    )  # a row is prepared once for so many batches
    packs = layout.length // kernel.pack
    batches = max(1, ceil_div(packs, kernel.batch))
    wanted = min(most_steps, max(1, layout.lines * batches // (_WAVES * capacity)))
    log2_team = _log2_team(max(min(batches, 8), ceil_div(batches, wanted)), kernel.threads)
    steps = ceil_div(batches, 1 << log2_team)
    return _row_plan(log2_team, packs, kernel.batch * ceil_div(steps, ceil_div(steps, wanted)))


def reduce_columns(kernel: Kernel, layout: Layout, capacity: int) -> ColumnPlan:
    # Each thread that shares a column leaves a state behind, so it gets at least 32 elements to pay for it.
    wanted = min(capacity // (layout.lines * ceil_div(layout.columns, kernel.pack)), layout.length // 32)
    return ColumnPlan(max(1, wanted, ceil_div(layout.length, kernel.batch * max_steps() * kernel.most_runs)))


def map_columns(layout: Layout) -> ColumnPlan:
    return ColumnPlan(ceil_div(layout.length, 32))


def tiles(kernel: Kernel, work: Work) -> TilePlan | None:
    """The plan for tensors with unit steps. There is none if the rows are too few, too wide or apart."""
    layout, sizes = work.layout, work.variant.itemsizes
    length = layout.length
    if layout.size[0] < 32 or layout.lines != layout.rows or length == 0:
        return None
    row_bytes = [length * size if present else 0 for size, present in zip(sizes, work.present, strict=True)]
    for strides, size in zip(layout.strides, row_bytes, strict=True):
        # Single elements that lie a multiple of 32 bytes apart would cause bank conflicts.
        if size and (strides.line[0] != length or (kernel.pack == 1 and size % 32 == 0)):
            return None
    chunk = 8 * ceil_div(length, 8 * min(ceil_div(sum(row_bytes), _THREAD_BYTES), kernel.threads // 32))
    chunks = ceil_div(length, chunk)
    log2_span = 6 if chunks == 1 else 5
    rows = max(1, _NARROW_BYTES // sum(row_bytes)) << log2_span
    shared_bytes, regions = (chunks << log2_span) * 4 * work.variant.spec.state_fields, []
    for itemsize, size in zip(sizes, row_bytes, strict=True):
        regions.append(shared_bytes // itemsize)
        shared_bytes += 128 * (ceil_div(rows * size, 128) + 1) if size else 0
    if shared_bytes > _SHARED_BYTES:
        return None
    per_run, swizzles = ceil_div(layout.size[0], rows), tuple(map(_swizzle, row_bytes))
    return TilePlan(rows, log2_span, chunks, chunk, per_run, tuple(regions), swizzles, shared_bytes)


def _swizzle(row_bytes: int) -> int:
    """The lowest bit of a vector's place that differs between lanes which would meet in one bank."""
    if row_bytes % 64 or not row_bytes:
        return structs.constant("cuda/pack.cuh", "kNoSwizzle")
    vectors = row_bytes // 16
    return max(3, (vectors & -vectors).bit_length() - 1)


def _row_plan(log2_team: int, packs: int, packs_per_thread: int) -> RowPlan:
    packs_per_split = packs_per_thread << log2_team
    return RowPlan(log2_team, packs_per_split, max(1, ceil_div(packs, packs_per_split)))


def _log2_team(members: int, threads: int) -> int:
    """The smallest team of at least `members`, up to a block of `threads`."""
    return (min(members, threads) - 1).bit_length()
