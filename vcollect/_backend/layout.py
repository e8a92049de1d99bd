"""Reduces shapes and strides to the few loops that a traversal needs: the `Layout` of kernels/job.h."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Strides(NamedTuple):
    step: int
    column: int
    line: tuple[int, ...]


class Layout(NamedTuple):
    lines: int
    length: int
    columns: int
    rows: int
    ndim: int
    size: tuple[int, ...]
    strides: tuple[Strides, ...]


class _Dim(NamedTuple):
    size: int
    strides: tuple[int, ...]  # one for each tensor


def result_shape(shape: Sequence[int], dims: Sequence[int]) -> tuple[int, ...]:
    """The shape that is left when `dims` are reduced."""
    return tuple([size for dim, size in enumerate(shape) if dim not in dims])


def describe(
    shape: Sequence[int], strides: Sequence[Sequence[int]], dims: Sequence[int], *, columns: bool
) -> Layout:
    """The layout for reducing `dims` of tensors with one shape.

    `columns` says whether the pass has the column traversal.
    """
    single = _Dim(1, (1,) * len(strides))
    every = [_Dim(size, tuple(s[dim] for s in strides)) for dim, size in enumerate(shape)]
    # Results are numbered in the tensor's own order. The reduced dimensions may go in the order of memory.
    kept = _collapse(d for dim, d in enumerate(every) if dim not in dims)
    reduced = _collapse(sorted((every[dim] for dim in dims), key=_spacing, reverse=True))
    rows = math.prod(d.size for d in kept)

    if any(d.size == 0 for d in reduced):
        reduced = [single._replace(size=0)]
    along = reduced.pop() if reduced else single
    across = single
    if columns and kept and along.size and (along.size == 1 or _spacing(kept[-1]) < _spacing(along)):
        across = kept.pop()
    lines = [*reversed(kept), *reversed(reduced)] or [_Dim(1, (0,) * len(strides))]
    return Layout(
        lines=math.prod(d.size for d in lines),
        length=along.size,
        columns=across.size,
        rows=rows,
        ndim=len(lines),
        size=tuple(d.size for d in lines),
        strides=tuple(
            Strides(along.strides[t], across.strides[t], tuple(d.strides[t] for d in lines))
            for t in range(len(strides))
        ),
    )


def _spacing(dim: _Dim) -> int:
    """How far apart neighbours along `dim` lie, in the tensor where that is farthest."""
    return max(dim.strides)


def _collapse(dims: Iterable[_Dim]) -> list[_Dim]:
    """Drops dimensions of size 1, and joins neighbours that one stride covers in every tensor."""
    joined: list[_Dim] = []
    for dim in dims:
        if dim.size == 1:
            continue
        if joined and joined[-1].strides == tuple(stride * dim.size for stride in dim.strides):
            dim = _Dim(joined.pop().size * dim.size, dim.strides)
        joined.append(dim)
    return joined
