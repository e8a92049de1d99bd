"""The CUDA kernels: each is one traversal, one variant of a pass, and the constants that tune the two.

A kernel's `resident_blocks` cap a thread's registers. With fewer threads on a multiprocessor, too few loads
are in flight. With fewer registers the compiler spills or holds loads back, which costs more.
"""

import functools
from collections.abc import Iterator
from typing import NamedTuple

from vcollect._backend import selection
from vcollect._backend.native import structs, variants
from vcollect._backend.native.source import source_of
from vcollect._backend.native.variants import Variant
from vcollect._build import Unit

BLOCK = 256
SHORT_COLUMN = 2
"""Packed columns up to this length get a kernel with a batch of just that, which needs fewer registers."""

_MAP_SLICE = 8
_COLUMN_BLOCK = 128  # threads that walk down columns are short-lived, and a small block makes room sooner
_TRAVERSALS = {
    "rows": ("cuda/rows.cuh", "RowPlan"),
    "columns": ("cuda/columns.cuh", "ColumnPlan"),
    "tiles": ("cuda/tiles.cuh", "TilePlan"),
    "states": ("cuda/merge.cuh", "MergePlan"),
}


class Kernel(NamedTuple):
    """The traversals' headers say what the constants mean."""

    variant: Variant
    traversal: str
    threads: int
    resident_blocks: int | None = None
    pack: int = 1
    unaligned: bool = False
    batch: int = 0
    slice: int = 0
    most_runs: int = 1
    run_batches: int = 0
    merge_loads: int = 0
    """0 unless it merges states."""

    @property
    def plan_struct(self) -> structs.Struct:
        return structs.read(*_TRAVERSALS[self.traversal])


def max_steps() -> int:
    return structs.constant("pass.h", "kMaxSteps")


def full_pack(variant: Variant) -> int:
    """16 bytes of the narrowest input."""
    return 16 // min(variant.itemsizes[: len(variant.input_types)])


def tile_pack(variant: Variant) -> int:
    """Whole 16-byte vectors of every tensor."""
    return 16 // min(variant.itemsizes)


def reduce_rows(variant: Variant, pack: int, *, unaligned: bool = False, merges: bool = False) -> Kernel:
    sizes = variant.itemsizes
    # Two 16-bit inputs take the most instructions for each byte. Their threads keep more in flight, and go on
    # for a second run rather than set out again.
    compute_bound = sizes == [2, 2] and pack > 1 and not unaligned
    batch = 3 if compute_bound else _row_batch(variant, pack)
    if len(sizes) == 1:
        is_heavy = variant.name == "logit_stats" or (variant.name == "cross_entropy" and pack == 1)
        threads, resident_blocks = BLOCK, 5 if sizes == [4] and not is_heavy else 4
    elif _has_two_states(variant):
        threads, resident_blocks = BLOCK // 2, 5
    elif len(sizes) == 2:
        is_heavy = compute_bound or pack == 1 or (unaligned and sizes[0] != sizes[1])
        threads, resident_blocks = BLOCK // 2, 6 if is_heavy else 7
    else:
        threads, resident_blocks = BLOCK // 2, 4 if merges or pack == 1 else 7
    return Kernel(
        variant,
        "rows",
        threads,
        resident_blocks,
        pack,
        unaligned,
        batch,
        _reduce_slice(variant),
        most_runs=2 if compute_bound else 1,
        run_batches=max_steps() // -(-batch * pack // _reduce_slice(variant)),
        # The merge has to make do with the registers of the main loop.
        merge_loads=max(2, 16 // variant.spec.state_fields) if merges else 0,
    )


def map_rows(variant: Variant, pack: int, *, unaligned: bool = False) -> Kernel:
    sizes = variant.itemsizes[: len(variant.input_types)]
    is_heavy = len(sizes) > 2 or _has_two_states(variant) or (unaligned and len(set(sizes)) > 1)
    resident_blocks = 4 if len(sizes) == 1 else 2 if is_heavy else 3
    batch = _row_batch(variant, pack)
    return Kernel(variant, "rows", BLOCK, resident_blocks, pack, unaligned, batch, _MAP_SLICE)


def reduce_columns(variant: Variant, pack: int, *, unaligned: bool = False, short: bool = False) -> Kernel:
    alone = len(variant.input_types) == 1
    resident_blocks = (10 if short else 8) if alone else 8 if pack > 1 and not unaligned else 6
    batch, most_runs = SHORT_COLUMN if short else _column_batch(pack), 8 if alone and not short else 1
    return Kernel(variant, "columns", _COLUMN_BLOCK, resident_blocks, pack, unaligned, batch, 0, most_runs)


def map_columns(variant: Variant, pack: int) -> Kernel:
    return Kernel(variant, "columns", _COLUMN_BLOCK, None, pack, batch=_column_batch(pack))


def tiles(variant: Variant, pack: int) -> Kernel:
    """`threads` is the most that a tile can have."""
    # Losses, and some gradients that follow a label, need more registers than the rest.
    is_heavy = variant.name == "logit_stats.gradient" or variant.label == "cross_entropy_gradient-f32"
    is_lean = pack == 1 and not variant.spec.saved_fields and not is_heavy
    resident_blocks = 3 if len(variant.input_types) > 1 else 6 if is_lean else 5
    elements = _MAP_SLICE if variant.spec.outputs else _reduce_slice(variant)
    return Kernel(variant, "tiles", BLOCK, resident_blocks, pack, slice=elements)


def merge_states(name: str, scheduled: bool = False) -> Kernel:
    variant = variants.merging_variant(name)._replace(scheduled=scheduled)
    return Kernel(variant, "states", BLOCK, merge_loads=8)


def all_of(variant: Variant) -> Iterator[Kernel]:
    """The kernels among which the planner chooses for the inputs of a variant."""
    spec, pack = variant.spec, full_pack(variant)
    if spec.outputs:
        yield from (map_rows(variant, 1), map_rows(variant, pack), map_rows(variant, pack, unaligned=True))
        if spec.columns:
            yield from (map_columns(variant, 1), map_columns(variant, pack))
    else:
        for merges in (False, True):
            yield from (reduce_rows(variant, 1, merges=merges), reduce_rows(variant, pack, merges=merges))
            if len(variant.input_types) > 1 and "uniform" not in variant.input_types:
                yield reduce_rows(variant, pack, unaligned=True, merges=merges)
        if spec.columns:
            yield reduce_columns(variant, 1)
            for unaligned in (False, True):
                for short in (False, True):
                    yield reduce_columns(variant, pack, unaligned=unaligned, short=short)
    if spec.tiles:
        yield from (tiles(variant, 1), tiles(variant, tile_pack(variant)))


@functools.cache
def unit(kernel: Kernel) -> Unit:
    """The source of a kernel."""
    variant, (header, plan) = kernel.variant, _TRAVERSALS[kernel.traversal]
    action = "merge" if kernel.traversal == "states" else "map" if variant.spec.outputs else "reduce"
    name = variant.merge_label if action == "merge" else _name(kernel)
    blocks = kernel.resident_blocks
    if blocks and (variant.transform or variant.scheduled):
        blocks = 2 * blocks // 3  # for the registers that the transform or the options need
    bounds = ", ".join(str(bound) for bound in (kernel.threads, blocks) if bound)
    constants = {
        "kThreads": kernel.threads,
        "kPack": kernel.pack,
        "kBatch": kernel.batch,
        "kSlice": kernel.slice,
        "kMostRuns": kernel.most_runs,
        "kRunBatches": kernel.run_batches,
        "kMergeLoads": kernel.merge_loads,
    }
    function = [
        "struct Tuning {",
        f"  static constexpr Access kAccess = {'kUnaligned' if kernel.unaligned else 'kAligned'};",
        *[f"  static constexpr int {constant} = {value};" for constant, value in constants.items()],
        "};",
        f'extern "C" __global__ void __launch_bounds__({bounds})',
        f"{selection.function_name(name)}(const __grid_constant__ KernelJob job) {{",
        f"  {action}_{kernel.traversal}<Tuning>(job);",
        "}",
    ]
    return Unit(name, source_of(variant, header, plan, function))


def _name(kernel: Kernel) -> str:
    traits = {
        "packed": kernel.pack > 1,
        "unaligned": kernel.unaligned,
        "short": kernel.traversal == "columns" and kernel.batch == SHORT_COLUMN,
        "split": kernel.merge_loads > 0,
    }
    return "-".join([kernel.variant.label, kernel.traversal, *[name for name in traits if traits[name]]])


def _has_two_states(variant: Variant) -> bool:
    """That of the student's statistics and that of a KL, which take more registers than any other pass."""
    return variant.name.startswith("teacher_stats")


def _row_batch(variant: Variant, pack: int) -> int:
    """Packs that a thread loads before it uses the first. Packed, that is 64 bytes in flight."""
    return (16 if pack == 1 else 4) // (1 if len(variant.input_types) == 1 else 2)


def _column_batch(pack: int) -> int:
    return 8 if pack == 1 else 4


def _reduce_slice(variant: Variant) -> int:
    return 32 if len(variant.input_types) == 1 else 8
