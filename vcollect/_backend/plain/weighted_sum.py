"""The twin of kernels/passes/weighted_sum.h."""

import torch

from .fields import Fields, Named
from .max_sum import weigh, weights
from .sum import finish, merge

__all__ = ["finish", "local_state", "merge", "terms"]


def local_state(inputs: Fields, params: Named) -> Fields:
    return merge(terms(inputs, params), params)


def terms(inputs: Fields, params: Named) -> Fields:
    x, log_weight, top, total = inputs
    return [weigh(torch.where(total == 0, 0.0, weights(log_weight, top, params.rate) / total), x)]
