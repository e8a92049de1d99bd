"""Takes some of a tensor's rows, counted as if its leading dimensions were flattened."""

import math

import torch

Rows = slice | torch.Tensor
"""A run of rows, or their numbers."""


def rows_of(x: torch.Tensor, rows: Rows, row_dims: int = -1) -> torch.Tensor:
    """The dimensions before `row_dims` count the rows. No view, such as `x[:, :-1]`, is copied whole."""
    leading, rest = x.shape[:row_dims], x.shape[row_dims:]
    if len(leading) <= 1 or x.is_contiguous() or not any(x.stride()[:row_dims]):
        return x.reshape(math.prod(leading), *rest)[rows]
    numbers = torch.arange(rows.start, rows.stop, device=x.device) if isinstance(rows, slice) else rows
    index = []
    for size in reversed(leading):
        index.append(numbers % size)
        numbers = numbers // size
    return x[tuple(reversed(index))]
