"""The twin of kernels/passes/argmax.h."""

import math

import torch

from .fields import Fields


def merge(logits: torch.Tensor, ids: torch.Tensor) -> Fields:
    """The state of a row of states. An element is a state too."""
    if not logits.shape[-1]:
        return empty(logits)
    top = logits.amax(-1)
    return top, torch.where((logits == top[:, None]) | logits.isnan(), ids, math.inf).amin(-1)


def empty(logits: torch.Tensor) -> Fields:
    return logits.new_full((len(logits),), -math.inf), logits.new_full((len(logits),), math.inf)
