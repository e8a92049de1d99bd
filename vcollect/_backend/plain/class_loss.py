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


def counted(counts: torch.Tensor, owners: torch.Tensor | None = None) -> torch.Tensor:
    """1, 0 or NaN."""
    result = counts.clamp(max=1)
    return result if owners is None else torch.where((counts == 0) | (owners == 1), result, math.nan)


def if_counted(counted: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
    """Each value where its row counts, and otherwise 0 or NaN."""
    return [torch.where(counted > 0, value, counted) for value in values]
