"""The twin of kernels/states/class_loss.h, which gives the order of the row data and the options."""

import math

import torch

from vcollect._backend.kernels import Options, Tensors


def rate(options: Options) -> float:
    return math.log2(math.e) / options[0]


def mask_counts(mask: torch.Tensor | None, like: torch.Tensor) -> torch.Tensor:
    """The field `counts` of each row of `like`."""
    if mask is None:
        return like.new_ones(len(like))
    counts = mask.view(-1).to(like.dtype)
    return torch.where(counts > 1, math.nan, counts)


def one_hot(labels: torch.Tensor, like: torch.Tensor, options: Options) -> torch.Tensor:
    """Where in this shard the labels are."""
    start, ignored = int(options[3]), int(options[5])
    columns = torch.arange(start, start + like.shape[1], device=like.device)
    return (columns == labels.view(-1, 1)) & (labels.view(-1, 1) != ignored)


def label_fields(labels: torch.Tensor, x: torch.Tensor, options: Options) -> Tensors:
    """The label's logit, the number of shards that hold it, and `counts`."""
    here = one_hot(labels, x, options)
    counts = labels.view(-1) != int(options[5])
    return torch.where(here, x, 0.0).sum(-1), here.sum(-1).to(x.dtype), counts.to(x.dtype)


def counted(counts: torch.Tensor, options: Options, owners: torch.Tensor | None = None) -> torch.Tensor:
    """1, 0 or NaN."""
    valid = counts == options[6] if owners is None else (counts == options[6]) & (owners == 1)
    return torch.where(valid | (counts == 0), counts.clamp(max=1), math.nan)


def scale(row_data: Tensors, options: Options) -> torch.Tensor:
    """The upstream gradient over the divisor and the temperature."""
    upstream, divisor = row_data[1:3]
    return (upstream if divisor is None else upstream / divisor) / options[0]


def if_counted(counted: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
    """Each value where its row counts, and otherwise 0 or NaN."""
    return [torch.where(counted > 0, value, counted) for value in values]
