"""The twin of kernels/passes/label.h."""

import math

import torch

from . import max_sum
from .fields import Fields, Named, Option, fetch


def active(params: Named, logits: torch.Tensor) -> torch.Tensor:
    """What each row adds to `active_ranks`."""
    if params.labels is None:
        return logits.new_ones(len(logits))
    return (params.labels.reshape(-1) != params.ignore_index).to(logits.dtype)


def one_hot(params: Named, logits: torch.Tensor) -> torch.Tensor:
    """Where in this shard the labels are."""
    if params.labels is None:
        return torch.zeros_like(logits, dtype=torch.bool)
    classes = torch.arange(params.vocab_start, params.vocab_start + logits.shape[1], device=logits.device)
    return (classes == fetch(params.labels)) & (fetch(params.labels) != params.ignore_index)


def fields(is_label: torch.Tensor, logits: torch.Tensor) -> Fields:
    """The label's logit, and the number of shards that hold it."""
    return torch.where(is_label, logits, 0.0).sum(-1), is_label.sum(-1).to(logits.dtype)


def normaliser(
    others: Fields, label: Fields, rate: Option
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The maximum of a whole row, by how much its sum exceeds 1, and log2 of the label's weight."""
    (others_max, others_sum), logit = others, label[0].masked_fill(label[1] == 0, -math.inf)
    top = max_sum.finite_max(torch.stack([others_max, logit], -1))[:, 0]
    log2_weight = (logit - top) * rate
    return top, others_sum * max_sum.weights(others_max, top, rate) + (log2_weight.exp2() - 1), log2_weight


def checked(excess: torch.Tensor) -> torch.Tensor:
    """The excess, or NaN where the row has no softmax."""
    return excess.where((excess > -1) & (excess < math.inf), math.nan)


def softmax_less_label(weights: torch.Tensor, excess: torch.Tensor, is_label: torch.Tensor) -> torch.Tensor:
    """softmax - onehot(label), which keeps its digits where the label's weight is 1."""
    return torch.where(is_label, (weights - 1) - excess, weights) / (1 + excess)
