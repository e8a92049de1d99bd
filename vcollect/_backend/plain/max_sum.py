"""The twin of kernels/passes/max_sum.h. `rate` is log2(base) / temperature."""

import math

import torch

from .fields import Option

LOG2_E = math.log2(math.e)


def finite_max(x: torch.Tensor) -> torch.Tensor:
    """The maximum of each row, as a column, clamped to the finite numbers. NaN is left to the sum."""
    lowest = torch.finfo(x.dtype).min
    if x.shape[-1] == 0:
        return x.new_full((len(x), 1), lowest)
    return x.nan_to_num(nan=lowest).amax(-1, keepdim=True)


def weights(x: torch.Tensor, top: torch.Tensor, rate: Option) -> torch.Tensor:
    return ((x - top) * rate).exp2()


def merge(
    maxima: torch.Tensor, sums: torch.Tensor | float, rate: Option
) -> tuple[torch.Tensor, torch.Tensor]:
    """The state of a row of states. An element is a state whose sum is 1."""
    top = finite_max(maxima)
    return top[:, 0], (weights(maxima, top, rate) * sums).sum(-1)


def normaliser(total: torch.Tensor) -> torch.Tensor:
    """The sum, or NaN where the row has no softmax."""
    return torch.where((total > 0) & (total < math.inf), total, math.nan)


def weigh(weight: torch.Tensor, amount: torch.Tensor) -> torch.Tensor:
    """The product, which is 0 where the weight is, whatever the amount."""
    return torch.where(weight == 0, 0.0, weight * amount)
