"""The twin of kernels/passes/log_softmax.h."""

import torch

from . import max_sum
from .fields import Fields, Named, fetch, fetch_fields


def forward(inputs: Fields, params: Named) -> Fields:
    top, total = fetch_fields(params.states)
    return [(inputs[0] - top) - max_sum.normaliser(total).log()]


def gradient(inputs: Fields, params: Named) -> Fields:
    x, upstream = inputs
    top, total = fetch_fields(params.states)
    factor = fetch(params.upstream_sum) / max_sum.normaliser(total)
    return [torch.where(total == 0, 0.0, upstream - (x - top).exp() * factor)]
