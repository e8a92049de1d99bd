"""Takes some of a tensor's rows, counted as if its leading dimensions were flattened."""

import math

import torch

Rows = slice | torch.Tensor
"""A run of rows, or their numbers."""


def run_of(x: torch.Tensor, run: slice, dim: int = 0) -> torch.Tensor:
    """A small call's runs are all whole, and it would spend more time on slicing than on its products."""
    size = run.stop - run.start
    return x if size == x.shape[dim] else x.narrow(dim, run.start, size)


def rows_of(x: torch.Tensor, rows: Rows, row_dims: int = -1) -> torch.Tensor:
    """The dimensions before `row_dims` count the rows. No view, such as `x[:, :-1]`, is copied whole."""
    leading, rest = x.shape[:row_dims], x.shape[row_dims:]
    if len(leading) <= 1 or x.is_contiguous() or not any(x.stride()[:row_dims]):
        flat = x if len(leading) == 1 else x.reshape(math.prod(leading), *rest)
        return run_of(flat, rows) if isinstance(rows, slice) else flat[rows]
    numbers = torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
    index = []
    for size in reversed(leading):
        index.append(numbers % size)
        numbers = numbers // size
    return x[tuple(reversed(index))]
