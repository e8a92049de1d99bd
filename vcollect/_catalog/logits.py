"""What the operations on rows of logits share: hard inputs, and the reduction of rows to a loss."""

import abc
import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from vcollect._catalog.operation import Exact, Operation, option
from vcollect._catalog.tensors import ROWS, WHOLE, Dims, Tensors, seeded_randn


class HardLogits(NamedTuple):
    """Pairs of logits. Their sizes are odd, so that the shards are uneven."""

    peaked: Tensor
    shifted: Tensor
    masked: Tensor
    with_nan: Tensor
    narrow: Tensor
    valid_rows: Tensor
    """False for the rows of `with_nan` that hold NaN."""


def hard_logits() -> HardLogits:
    randn = seeded_randn()
    peaked = randn((2, 3, 50257))
    peaked[:, 0, 7] = peaked[0, 1, 7] = peaked[1, 1, -7] = 18  # a running fp32 sum loses the other terms
    masked = 2 * randn((2, 7, 1021))
    # The second of the pair lacks more classes than the first. Some shards hold nothing else.
    for rows, fill in zip(masked.split(3, 1), (-math.inf, -1e9, torch.finfo().min), strict=True):
        rows[0, :, 700:] = rows[1, :, 500:] = fill
    with_nan = 2 * randn((2, 5, 3, 257))
    valid_rows = torch.ones(5, 3, dtype=torch.bool)
    valid_rows[:2] = valid_rows[3, 1] = False  # some ranks have no row left
    with_nan[:, ~valid_rows] = math.nan
    shifted = 3 * randn((2, 5, 1021)) + 1000
    return HardLogits(peaked, shifted, masked, with_nan, 2 * randn((2, 2, 3)), valid_rows)


def expectation(log_p: Tensor, amount: Tensor) -> Tensor:
    """The mean of `amount` under p. Where p is 0 the term is 0 whatever the amount, in the gradient too."""
    p = log_p.exp()
    return (p * torch.where(p == 0, 0, amount)).sum(-1)


def only_rows(valid_rows: Tensor, x: Tensor) -> Tensor:
    """Zeros in place of the other rows, which may hold NaN."""
    return x.where(valid_rows[..., None], 0)


def ids_per_row(classes: int) -> int:
    """How many classes of a row random inputs pick: a quarter, and 64 of a real vocabulary."""
    return min(64, math.ceil(classes / 4))


def picked_gradient_size(p: Tensor, ids: Tensor, upstream: Tensor) -> Tensor:
    """The size of the terms in the gradient of the log-probabilities of `ids`, which are [..., K]."""
    return (upstream.sum(-1, keepdim=True) * p).scatter_add(-1, ids, upstream)


def flat_log_probs(logits: Tensor) -> Tensor:
    """How a loss in eager torch starts."""
    return logits.float().log_softmax(-1).flatten(0, -2)


@dataclass(frozen=True)
class RowLoss(Operation):
    """A loss for each row, and its reduction over the rows that are neither masked nor ignored."""

    is_loss = True
    reduction: str = option("mean", "sum", "none")

    @abc.abstractmethod
    def valid_rows(self, inputs: Tensors) -> Tensor: ...

    @abc.abstractmethod
    def row_losses(self, inputs: Tensors) -> Tensor: ...

    @property
    def result_dims(self) -> Dims:
        return ROWS if self.reduction == "none" else WHOLE

    def divisor(self, inputs: Tensors) -> Tensor | int:
        if self.reduction != "mean":
            return 1
        return inputs.get("denominator", self.valid_rows(inputs).sum().clamp(min=1))

    def reference(self, inputs: Tensors) -> Tensor:
        losses = self.row_losses(inputs).where(self.valid_rows(inputs), 0)
        return losses if self.reduction == "none" else losses.sum() / self.divisor(inputs)

    def rows_summed(self, inputs: Tensors) -> float:
        if self.reduction == "none":
            return 1
        return max(1, int(self.valid_rows(inputs).sum())) / float(self.divisor(inputs))

    def row_scale(self, exact: Exact) -> Tensor:
        """The size of the gradient that reaches each row's loss, as a column."""
        return (exact.upstream[0].abs() * self.valid_rows(exact.inputs) / self.divisor(exact.inputs))[
            ..., None
        ]
