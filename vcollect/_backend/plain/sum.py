"""The twin of kernels/passes/sum.h."""

from .fields import Fields, Named


def merge(states: Fields, params: Named) -> Fields:
    return [field.sum(-1) for field in states]


def finish(state: Fields, params: Named) -> Fields:
    return state
