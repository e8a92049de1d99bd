"""Chooses the kernels for a pass, and their grids. It is plain arithmetic, and needs no GPU."""

from typing import NamedTuple

from vcollect._backend.layout import Layout
from vcollect._backend.native.cuda import grids, kernels
from vcollect._backend.native.cuda.alignment import Alignment
from vcollect._backend.native.cuda.grids import MergePlan, SumTree, ceil_div
from vcollect._backend.native.cuda.kernels import Kernel
from vcollect._backend.native.work import Work

_PARTIAL_TOTAL_BYTES = 16

_USUAL_ROWS = 4096


class Step(NamedTuple):
    """One launch."""

    kernel: Kernel
    plan: grids.RowPlan | grids.ColumnPlan | grids.TilePlan | MergePlan
    blocks: int
    threads: int
    shared_bytes: int = 0


class Schedule(NamedTuple):
    steps: tuple[Step, ...]
    """One, or a reduction that leaves the states of its parts in the workspace, and then their merge."""
    part_states: int = 0
    merge_groups: int = 0
    """How many counters a merge within the first kernel takes."""
    tree: SumTree = SumTree()

    @property
    def totals_bytes(self) -> int:
        return _PARTIAL_TOTAL_BYTES * sum(self.tree.levels()[:-1])

    @property
    def counters(self) -> int:
        return self.merge_groups + sum(self.tree.levels()[1:])


def schedule(work: Work, capacity: int) -> Schedule:
    """`capacity` is the number of threads that the device holds at once."""
    if work.merges:
        step, tree = _merge(work, work.layout.length)
        return Schedule((step,), tree=tree)
    if work.variant.spec.outputs:
        return Schedule((_map(work, Alignment(work), capacity),))
    return _reduction(work, Alignment(work), capacity)


def _map(work: Work, alignment: Alignment, capacity: int) -> Step:
    variant, layout = work.variant, work.layout
    pack, dense = kernels.full_pack(variant), alignment.is_dense()
    if layout.columns > 1:
        kernel = kernels.map_columns(variant, pack if dense and alignment.is_aligned(pack) else 1)
        columns = grids.map_columns(layout)
        return Step(kernel, columns, columns.blocks(layout, kernel), kernel.threads)
    if dense and (step := _tiles(work, alignment)):
        return step
    if dense and alignment.all_have_same_alignment():
        kernel = kernels.map_rows(variant, pack)
    elif dense and alignment.outputs_have_same_alignment():
        kernel = kernels.map_rows(variant, pack, unaligned=True)
    else:
        kernel = kernels.map_rows(variant, 1)
    rows = grids.map_rows(kernel, layout, capacity)
    return Step(kernel, rows, rows.blocks(layout, kernel.threads), kernel.threads)


def _reduction(work: Work, alignment: Alignment, capacity: int) -> Schedule:
    variant, layout = work.variant, work.layout
    pack = kernels.full_pack(variant) if alignment.is_dense() else 1
    if layout.columns > 1:
        unaligned = pack > 1 and not alignment.is_aligned(pack)
        short = pack > 1 and layout.length <= kernels.SHORT_COLUMN
        kernel = kernels.reduce_columns(variant, pack, unaligned=unaligned, short=short)
        plan = grids.reduce_columns(kernel, layout, capacity)
        return _then_merge(work, Step(kernel, plan, plan.blocks(layout, kernel), kernel.threads), plan.splits)
    if pack > 1 and (step := _tiles(work, alignment)):
        assert isinstance(step.plan, grids.TilePlan)
        return Schedule((step,), tree=step.plan.tree)
    return _reduce_rows(work, pack, pack > 1 and not alignment.all_have_same_alignment(), capacity)


def _tiles(work: Work, alignment: Alignment) -> Step | None:
    if not work.variant.spec.tiles:
        return None
    pack = kernels.tile_pack(work.variant)
    kernel = kernels.tiles(work.variant, pack if alignment.is_aligned(pack) else 1)
    if (plan := grids.tiles(kernel, work)) is None:
        return None
    blocks = plan.blocks(work.layout)
    return Step(kernel, plan._replace(tree=_tree(work, blocks)), blocks, plan.threads(), plan.shared_bytes)


def _reduce_rows(work: Work, pack: int, unaligned: bool, capacity: int) -> Schedule:
    layout, kernel = work.layout, kernels.reduce_rows(work.variant, pack, unaligned=unaligned)
    plan = grids.reduce_rows(kernel, layout, capacity)
    blocks, parts = plan.blocks(layout, kernel.threads), _parts(layout, plan.splits)
    if parts == 1:
        tree = _tree(work, blocks)
        return Schedule((Step(kernel, plan._replace(tree=tree), blocks, kernel.threads),), tree=tree)

    log2_merge_team = grids.log2_merge_team(parts, layout.rows, kernel.threads)
    if layout.lines == layout.rows:  # the splits of a row are adjacent, so whole blocks read a group of rows
        teams = kernel.threads >> plan.log2_team
        rows_per_group = teams * ceil_div(layout.rows, grids.MOST_GROUPS * teams)
        blocks_per_group = rows_per_group * plan.splits // teams
    elif layout.rows << log2_merge_team <= kernel.threads:
        # A row has several lines, as in the sum of a whole view, and the rows are few: they form one group.
        rows_per_group, blocks_per_group = layout.rows, blocks
    else:
        return _then_merge(work, Step(kernel, plan, blocks, kernel.threads), plan.splits)
    groups = ceil_div(layout.rows, rows_per_group)
    merge = MergePlan(parts, rows_per_group, log2_merge_team, _tree(work, groups, first_counter=groups))
    kernel = kernels.reduce_rows(work.variant, pack, unaligned=unaligned, merges=True)
    step = Step(kernel, plan._replace(blocks_per_group=blocks_per_group, merge=merge), blocks, kernel.threads)
    return Schedule((step,), parts * layout.rows, groups, merge.tree)


def _then_merge(work: Work, traversal: Step, splits: int) -> Schedule:
    parts = _parts(work.layout, splits)
    if parts == 1:
        return Schedule((traversal,))
    assert not work.wants_totals, "the lines of a loss are its rows"
    return Schedule((traversal, _merge(work, parts)[0]), parts * work.layout.rows)


def _merge(work: Work, parts: int) -> tuple[Step, SumTree]:
    kernel, rows = kernels.merge_states(work.variant.name, work.variant.scheduled), work.layout.rows
    # The order of a loss's stored states must not depend on how many rows a chunk of LinearLogits has.
    is_of_loss = work.merges and work.variant.spec.saved_fields
    log2_team = grids.log2_merge_team(parts, _USUAL_ROWS if is_of_loss else rows, kernel.threads)
    rows_per_block = kernel.threads >> log2_team
    blocks = ceil_div(rows, rows_per_block)
    plan = MergePlan(parts, rows_per_block, log2_team, _tree(work, blocks))
    return Step(kernel, plan, blocks, kernel.threads), plan.tree


def _parts(layout: Layout, splits: int) -> int:
    """How many states each row gets if each line is read in `splits`."""
    return splits * layout.lines * layout.columns // layout.rows


def _tree(work: Work, leaves: int, first_counter: int = 0) -> SumTree:
    return grids.sum_tree(leaves, first_counter) if work.wants_totals else SumTree()
