"""The twin of kernels/passes/centred_dot.h."""

from .fields import Fields, Named
from .sum import finish, merge

__all__ = ["finish", "local_state", "merge"]


def local_state(inputs: Fields, params: Named) -> Fields:
    x, g, centre = inputs
    return merge([g * (x - centre)], params)
