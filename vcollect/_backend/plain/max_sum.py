"""The twin of kernels/states/max_sum.h. Each function reduces the last dimension."""

import torch


def finite_max(x: torch.Tensor) -> torch.Tensor:
    """The maximum, clamped to the finite numbers. NaN is left to the sum."""
    lowest = torch.finfo(x.dtype).min
    if x.shape[-1] == 0:
        return x.new_full(x.shape[:-1], lowest)
    return x.nan_to_num(nan=lowest).amax(-1)


def of(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The state of x."""
    return merge(x, 1.0)


def merge(maxima: torch.Tensor, sums: torch.Tensor | float) -> tuple[torch.Tensor, torch.Tensor]:
    """The state of several states."""
    top = finite_max(maxima)
    return top, ((maxima - top[:, None]).exp() * sums).sum(-1)


def per_weight(amount: torch.Tensor, total: torch.Tensor) -> torch.Tensor:
    """amount / total, or 0 where there is no weight to share it among."""
    return torch.where(total == 0, 0.0, amount / total)
