"""Every operation meets its stated accuracy, whatever the shapes, strides, alignment, splits and options."""

import inspect
import math
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
from every_operation import ON_THE_DEVICE, choices
from harness import DTYPES, NAN, Draw, assert_gradient, assert_value
from hypothesis import given
from hypothesis import strategies as st
from properties import seeded

import vcollect as vc
from vcollect._catalog.operation import Operation
from vcollect._catalog.tensors import as_tuple, gradients_of

LOGITS = ("x", "logits", "student", "teacher", "lse")  # the inputs that may hold any finite values
# Kernels change their traversal near powers of two, and treat a row's last few elements apart.
WIDTHS = st.integers(1, 40) | st.builds(
    lambda power, more: 2**power + more, st.integers(3, 12), st.integers(-2, 2)
)


class Problem(NamedTuple):
    operation: Operation
    shape: tuple[int, ...]
    dtype: torch.dtype
    seed: int

    def inputs(self, draw):
        drawn = self.operation.random_inputs(lambda shape: draw.normal(*shape).to(self.dtype), self.shape)
        return {
            name: draw.logits(*x.shape).to(x.dtype) if name in LOGITS else x
            for name, x in self.operation.named(drawn).items()
        }


class Layout(NamedTuple):
    """How a tensor lies in memory."""

    offset: int  # in elements, from an aligned address
    step: int  # between the elements of the innermost dimension
    gap: int  # after the end of each dimension
    rotation: int  # of the order of the dimensions

    def of(self, x, device):
        """A tensor with the values of x, and with NaN or a bad label wherever it has no element."""
        strides, size = [0] * x.ndim, self.step
        for place in range(x.ndim):
            dim = (self.rotation - 1 - place) % x.ndim
            strides[dim], size = size, size * max(x.shape[dim], 1) + self.gap
        filler = NAN if x.is_floating_point() else 2**20
        memory = torch.full((self.offset + size,), filler, device=device).to(x.dtype)
        return memory.as_strided(x.shape, strides, self.offset).copy_(x).detach()


class Split(NamedTuple):
    """A grid of ranks. The cuts between their shards are fractions of the rows and of the padded columns."""

    row_cuts: tuple[float, ...] = ()
    column_cuts: tuple[float, ...] = ()
    padding: int = 0
    grad_sync: str = "sum"

    @property
    def grid(self):
        return torch.arange((len(self.row_cuts) + 1) * (len(self.column_cuts) + 1)).view(
            len(self.row_cuts) + 1, -1
        )


def takes_sharding(operation):
    return "sharding" in inspect.signature(operation.public_function()).parameters


def wide_enough(operation, shape, dtype, seed):
    return Problem(operation, (*shape[:-1], max(shape[-1], operation.least_classes)), dtype, seed)


def problems(operation, ranks=None):
    """For an operation across ranks, dimension 0 has the size `ranks`."""
    sizes = st.sampled_from([3, 1, 2, 5, 17, 0] if takes_sharding(operation) else [3, 1, 2, 5, 17])
    first = st.just(ranks) if operation.across_ranks else sizes
    has_states = "lse" in operation().input_dims
    more = st.lists(st.integers(1, 4), min_size=int(has_states), max_size=2)
    shapes = st.builds(lambda first, more, width: (first, *more, width), first, more, WIDTHS)
    options = {name: st.sampled_from(values) for name, values in choices(operation).items()}
    return st.builds(
        wide_enough,
        st.builds(operation, **options).filter(lambda each: each.is_defined),
        shapes.filter(lambda shape: math.prod(shape) < 2**16),
        st.sampled_from(DTYPES),
        st.integers(0, 2**16),
    )


def layouts():
    """One for each input and upstream gradient, in turn."""
    usual = st.builds(Layout, st.integers(0, 8), st.just(1), st.sampled_from([0, 0, 1, 8]), st.just(0))
    unusual = st.builds(Layout, st.integers(0, 8), st.integers(1, 3), st.integers(0, 3), st.integers(0, 3))
    return st.lists(usual | unusual, min_size=1, max_size=3)


def splits(operation):
    """Two to six ranks. A cut at 0 or 1, or two at the same place, leave a rank with nothing."""
    if operation.across_ranks:
        return st.integers(2, 4).map(lambda ranks: Split((), tuple(rank / ranks for rank in range(1, ranks))))

    def cuts(most):
        fractions = st.sampled_from([0.5, 0.0, 1.0, 0.1, 0.33, 0.8, 0.97])
        return st.lists(fractions, max_size=most).map(lambda each: tuple(sorted(each)))

    has_columns = any(dims.columns is not None for dims in operation().input_dims.values())
    padding = st.sampled_from([0, 1, 7, 40] if takes_sharding(operation) else [0])
    any_split = st.builds(Split, cuts(1), cuts(2 * has_columns), padding, st.sampled_from(["sum", "mean"]))
    return any_split.filter(lambda split: split.row_cuts or split.column_cuts)


def bounds(cuts, size, index):
    edges = [0, *(round(cut * size) for cut in cuts), size]
    return edges[index], edges[index + 1]


def check(problem, layouts, split, device):
    """Runs the problem on the ranks of the split, and compares what each of them gets with float64."""
    operation, draw, grid = problem.operation, Draw(problem.seed), split.grid
    inputs, input_dims, result_dims = problem.inputs(draw), operation.input_dims, operation.result_dims
    exact = operation.exact(list(inputs.values()), lambda result: draw.normal(*result.shape))
    sizes, rows_summed = operation.gradient_sizes(exact), operation.rows_summed(exact.inputs)
    widths = [
        x.shape[input_dims[name].columns]
        for name, x in inputs.items()
        if input_dims[name].columns is not None
    ]
    width = widths[0] if widths else 0

    def shard(x, dims, row, column, padding_value):
        if dims.rows is not None and row is not None:
            start, stop = bounds(split.row_cuts, x.shape[dims.rows], row)
            x = x.narrow(dims.rows, start, stop - start)
        if dims.columns is not None:
            shape = list(x.shape)
            shape[dims.columns] = split.padding
            start, stop = bounds(split.column_cuts, width + split.padding, column)
            x = torch.cat([x, x.new_full(shape, padding_value)], dims.columns)
            x = x.narrow(dims.columns, start, stop - start)
        return x

    def run(row, column, batch, vocab):
        sharding = vc.Sharding(
            vocab=vocab,
            batch=batch,
            vocab_start=bounds(split.column_cuts, width + split.padding, column)[0],
            vocab_size=width if split.padding else None,
            grad_sync=split.grad_sync if split.row_cuts else None,
        )
        layout = iter(layouts * 10)
        shards = {
            name: next(layout).of(shard(x, input_dims[name], row, column, NAN), device)
            for name, x in inputs.items()
        }
        leaves = [shards[name].requires_grad_() for name in exact.gradients]
        results = as_tuple(operation.bind(None if split == Split() else sharding)(*shards.values()))
        upstream = [
            next(layout).of(shard(x, result_dims, row, column, 1).to(result.dtype), device)
            for x, result in zip(exact.upstream, results, strict=True)
        ]
        gradients = gradients_of(results, leaves, upstream)
        return [x.cpu() for x in results], {
            name: x.cpu() for name, x in zip(exact.gradients, gradients, strict=True)
        }

    def on_rank():
        batch = dist.new_subgroups_by_enumeration(grid.T.tolist())[0] if split.row_cuts else None
        vocab = dist.new_subgroups_by_enumeration(grid.tolist())[0] if split.column_cuts else None
        return run(*divmod(dist.get_rank(), grid.shape[1]), batch, vocab)

    outputs = vc.virtual.run(on_rank, grid.numel()) if grid.numel() > 1 else [run(0, 0, None, None)]

    # Where the caller averages gradients over the batch, that of a reduced loss is scaled up to match.
    averaged = takes_sharding(operation) and split.grad_sync == "mean" and result_dims.rows is None
    factor = len(grid) if averaged else 1
    for rank, (results, gradients) in enumerate(outputs):
        row, column = divmod(rank, grid.shape[1])
        assert [x.dtype for x in results] == list(operation.result_dtypes(inputs))
        for result, expected in zip(results, exact.results, strict=True):
            assert_value(result, shard(expected, result_dims, row, column, 0), rows_summed)
        for name, gradient in gradients.items():
            dims, expected = input_dims[name], exact.gradients[name]
            assert gradient.dtype == inputs[name].dtype
            if dims.rows is None:  # a parameter, whose gradient the caller sums over the batch
                parts = [outputs[other][1][name].double() for other in grid[:, column]]
                gradient = sum(parts).to(gradient.dtype)
            expected, size = (
                factor * shard(x, dims, row, column, 0) for x in (expected, sizes.get(name, expected))
            )
            assert_gradient(gradient, expected, size)


def for_each(operations):
    return pytest.mark.parametrize("operation", operations, ids=lambda operation: operation.name)


@for_each([operation for operation in ON_THE_DEVICE if not operation.across_ranks])
@seeded(examples=25)
@given(data=st.data())
def test_whole(device, backend, operation, data):
    check(data.draw(problems(operation)), data.draw(layouts()), Split(), device)


@for_each(ON_THE_DEVICE)
@seeded(examples=10)
@given(data=st.data())
def test_split_over_ranks(device, backend, operation, data):
    split = data.draw(splits(operation))
    check(data.draw(problems(operation, split.grid.numel())), data.draw(layouts()), split, device)
