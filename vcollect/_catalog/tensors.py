"""The tensors that an operation takes and gives: their types, how they are split, and random ones."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

Shape = tuple[int, ...]
Results = Tensor | tuple[Tensor, ...]
Function = Callable[..., Results]
Tensors = Mapping[str, Tensor]
Randn = Callable[[Shape], Tensor]


class Dims(NamedTuple):
    """The dimensions of a tensor that are split with the rows and with the columns, where it has them."""

    rows: int | None = None
    columns: int | None = None


WHOLE, ROWS, ROWS_AND_CLASSES = Dims(), Dims(rows=0), Dims(rows=0, columns=-1)


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else tuple(results)


def gradients_of(
    results: Sequence[Tensor], leaves: Sequence[Tensor], upstream: Sequence[Tensor]
) -> tuple[Tensor, ...]:
    """`torch.autograd.grad`, with no need for a leaf. It leaves out results of integers, such as ids."""
    if not leaves:
        return ()
    kept = [index for index, result in enumerate(results) if result.is_floating_point()]
    return torch.autograd.grad([results[i] for i in kept], leaves, [upstream[i] for i in kept])


def seeded_randn(dtype: torch.dtype = torch.float32) -> Randn:
    generator = torch.Generator().manual_seed(0)
    return lambda shape: torch.randn(shape, generator=generator).to(dtype)
