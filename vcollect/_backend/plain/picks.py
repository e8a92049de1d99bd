"""The twin of kernels/passes/picks.h."""

import torch

from . import loss
from .fields import Fields, Named, fetch_fields


def log_probs(inputs: Fields, params: Named) -> Fields:
    top, excess, _, status = fetch_fields(params.saved)
    return loss.if_row_counts(status, (inputs[0] - top) * params.inverse_temperature - excess.log1p())


def gradient(inputs: Fields, params: Named) -> Fields:
    _, columns = inputs
    first = torch.searchsorted(columns.sort().values, columns)  # the same for all the picks of one column
    sums = torch.zeros_like(columns).scatter_add(1, first, params.grad_logprobs.reshape(columns.shape))
    status = fetch_fields(params.saved)[-1]
    return loss.if_row_counts(status, sums.gather(1, first) * params.inverse_temperature)
