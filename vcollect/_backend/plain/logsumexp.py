"""The twin of kernels/passes/logsumexp.h."""

import torch

from . import max_sum
from .fields import Fields, Named, fetch, fetch_fields


def local_state(inputs: Fields, params: Named) -> Fields:
    return max_sum.merge(inputs[0], 1.0, params.rate)


def merge(states: Fields, params: Named) -> Fields:
    return max_sum.merge(states[0], states[1], params.rate)


def finish(state: Fields, params: Named) -> Fields:
    top, total = state
    return [top + total.log2() / params.rate]


def gradient(inputs: Fields, params: Named) -> Fields:
    top, total = fetch_fields(params.states)
    factor = torch.where(total == 0, 0.0, fetch(params.upstream) / total)
    return [max_sum.weights(inputs[0], top, params.rate) * factor]
