"""Properties of the CUDA planner, which needs no GPU. Its tensors are meta tensors of any size."""

import itertools
import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded

from vcollect import _backend
from vcollect._backend import Map, Reduction
from vcollect._backend.native import work as works
from vcollect._backend.native.cuda import grids, kernels, planner, workspace
from vcollect._backend.passes import PASSES, TYPE_NAMES
from vcollect._build import Target

quick = seeded(300)
SIZES = st.one_of(st.integers(1, 70), st.sampled_from([128, 255, 1024, 4097, 32000, 50257, 2**20, 2**22 + 1]))
CAPACITIES = st.sampled_from([40 * 1024, 132 * 2048])
DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}


@st.composite
def views(draw, shape, dtype, *, uniform):
    """Dense, offset, padded, stepped, permuted or broadcast."""
    order = draw(st.one_of(st.just(range(len(shape))), st.permutations(range(len(shape)))))
    strides, stride = [0] * len(shape), draw(st.sampled_from([1, 1, 1, 1, 2]))
    for dim in reversed(order):
        if not (uniform and dim == order[-1]):
            strides[dim] = stride
            stride *= shape[dim] + draw(st.sampled_from([0, 0, 0, 1, 8]))
    offset = draw(st.sampled_from([0, 0, 0, 1, 2, 4, 8, 11]))
    return torch.empty(offset + stride, dtype=dtype, device="meta").as_strided(shape, strides, offset)


@st.composite
def some_work(draw):
    name = draw(st.sampled_from(list(PASSES)))
    spec, family = PASSES[name], PASSES.get(name.partition(".")[0])
    shape = draw(st.lists(SIZES, min_size=1, max_size=3).filter(lambda sizes: math.prod(sizes) < 2**33))
    is_loss = family is not None and family.saved_fields > 0
    dims = (
        (len(shape) - 1,)
        if is_loss
        else tuple(sorted(draw(st.sets(st.integers(0, len(shape) - 1), min_size=1))))
    )
    dims = (
        tuple(range(len(shape)))
        if name.startswith("kl_div")
        else (len(shape) - 1,)
        if name == "centred_dot"
        else dims
    )
    dtypes = {letter: DTYPES[draw(st.sampled_from(list(DTYPES)))] for letter in "XYTPQ"}
    inputs = tuple(
        draw(views(shape, dtypes.get(each, torch.float32), uniform=each == "uniform"))
        for each in spec.inputs.split()
    )
    if not spec.outputs:
        results = draw(
            st.sampled_from([("state",), ("loss",) if is_loss and spec.values == 1 else ("values",)])
        )
        return works.of_reduction(Reduction(name, dims, results), inputs)[0]
    outputs = [dtypes.get(each, torch.float32) for each in spec.outputs.split()]
    if len(outputs) > 1 and draw(st.booleans()):
        outputs[draw(st.integers(0, 1))] = None
    overwrite = is_loss and draw(st.booleans())
    return works.of_map(Map(name, dims, tuple(outputs), overwrite=overwrite), inputs)[0]


@pytest.fixture(scope="module")
def built_ahead():
    return set(_backend.all_units(Target("sm_90")))


@quick
@given(work=some_work(), capacity=CAPACITIES)
def test_every_launch_is_legal_and_built_ahead_of_time(built_ahead, work, capacity):
    schedule = planner.schedule(work, capacity)
    assert schedule.counters <= workspace.COUNTERS
    for step in schedule.steps:
        assert kernels.unit(step.kernel) in built_ahead
        assert 0 < step.blocks < 2**31
        assert step.threads % 32 == 0 < step.threads <= step.kernel.threads
        assert step.shared_bytes < 48 << 10
        assert len(step.kernel.plan_struct.pack(step.plan)) == step.kernel.plan_struct.size
    if work.variant.spec.saved_fields or work.variant.name == "kl_div":
        assert len(schedule.steps) == 1


@quick
@given(work=some_work(), capacity=CAPACITIES)
def test_the_grid_covers_the_work_and_no_sum_is_too_long(work, capacity):
    (kernel, plan, blocks, threads, _), layout = planner.schedule(work, capacity).steps[0], work.layout
    if isinstance(plan, grids.RowPlan):
        tasks, steps = layout.lines * plan.splits, plan.packs_per_split / (kernel.batch << plan.log2_team)
        assert (blocks - 1) * threads < tasks << plan.log2_team <= blocks * threads
        assert (plan.splits - 1) * plan.packs_per_split <= layout.length // kernel.pack
        assert plan.splits * plan.packs_per_split >= layout.length // kernel.pack
        assert work.variant.spec.outputs or steps <= kernel.most_runs * kernel.run_batches
    elif isinstance(plan, grids.ColumnPlan):
        assert blocks * threads * kernel.pack >= layout.lines * plan.splits * layout.columns
        assert 1 <= plan.splits <= layout.length
        assert layout.length <= plan.splits * kernel.batch * kernel.most_runs * kernels.max_steps()
    else:
        assert blocks * plan.rows >= layout.rows
        assert (plan.chunks - 1) * plan.chunk < layout.length <= plan.chunks * plan.chunk


@quick
@given(work=some_work(), capacity=CAPACITIES)
def test_each_group_of_rows_is_merged_after_just_the_blocks_that_read_it(work, capacity):
    schedule, layout = planner.schedule(work, capacity), work.layout
    kernel, plan, blocks, threads, _ = schedule.steps[0]
    assert schedule.tree.leaves == (schedule.merge_groups or blocks if work.wants_totals else 0)
    if not kernel.merge_loads:
        return
    assert schedule.part_states == plan.merge.parts * layout.rows == plan.splits * layout.lines
    assert schedule.merge_groups == math.ceil(blocks / plan.blocks_per_group)
    assert schedule.merge_groups == math.ceil(layout.rows / plan.merge.rows_per_group)
    for line, split in itertools.product(probes(layout.lines), probes(plan.splits)):
        block = ((line * plan.splits + split) << plan.log2_team) // threads
        assert block // plan.blocks_per_group == line % layout.rows // plan.merge.rows_per_group


@quick
@given(work=some_work(), capacity=CAPACITIES)
def test_a_vector_is_only_ever_moved_at_an_address_that_allows_it(work, capacity):
    kernel, layout, variant = planner.schedule(work, capacity).steps[0].kernel, work.layout, work.variant
    if kernel.pack == 1:
        return
    sizes, inputs = variant.itemsizes, len(variant.input_types)
    uniform = [t for t, name in enumerate(variant.input_types) if name == "uniform"]
    packed = [t for t, present in enumerate(work.present) if present and t not in uniform]
    steps = [strides.column if kernel.traversal == "columns" else strides.step for strides in layout.strides]
    assert [steps[t] for t in (*packed, *uniform)] == [1] * len(packed) + [0] * len(uniform)
    for indices in itertools.product(*map(probes, (*layout.size, layout.length))):
        starts = {
            t: work.addresses[t] // sizes[t]
            + sum(map(math.prod, zip(indices, layout.strides[t].line, strict=False)))
            for t in packed
        }
        # How far into the line the first pack starts, as in the traversals' headers.
        if kernel.traversal == "rows":
            lead = (
                packed[-1] if kernel.unaligned and variant.spec.outputs else sizes.index(min(sizes[:inputs]))
            )
            skips = dict.fromkeys(packed, -starts[lead] % kernel.pack)
        else:
            skips = {
                t: indices[-1] * layout.strides[t].step * (kernel.traversal == "columns") for t in packed
            }
        for t in packed:
            if t >= inputs or not kernel.unaligned:
                assert (starts[t] + skips[t]) * sizes[t] % min(16, kernel.pack * sizes[t]) == 0


def probes(size):
    return {index for index in (0, 1, size // 2, size - 2, size - 1) if 0 <= index < size}
