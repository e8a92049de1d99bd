"""Turns DTensor inputs into ordinary ones, for every function that takes logits, dense or linear."""

from typing import Any

import torch

from vcollect._ranks.sharding import Sharding

from . import dtensor_layers, dtensors
from .arguments import is_dtensor
from .linear.logits import LinearLogits

Split = dtensors.Split | dtensor_layers.LayerSplit


def has_dtensor(*logits: object) -> bool:
    """Whether any is a DTensor, or a `LinearLogits` with one among its tensors."""
    for x in logits:
        if type(x) is torch.Tensor or x is None:
            continue
        if is_dtensor(x.hidden, x.weight, x.bias) if isinstance(x, LinearLogits) else is_dtensor(x):
            return True
    return False


def split_logits(logits: dict[str, Any], sharding: Sharding | None, reduction: str) -> Split:
    """This rank's part of a call. `logits` has the student, then any teacher, by their arguments' names.

    The result has:
        locals: The logits over ordinary tensors, in the same order.
        sharding: How those are split.
        local_rows(name, x): This rank's part of labels, a mask, or any tensor that starts with the rows.
        per_row(local), replicated(local): A result for each row, or a reduced one, as the caller gets it.
            That is a DTensor if dense logits or `hidden` were.
    """
    if any(isinstance(x, LinearLogits) for x in logits.values()):
        return dtensor_layers.LayerSplit(logits, sharding, reduction)
    return dtensors.Split(logits, sharding, reduction)
