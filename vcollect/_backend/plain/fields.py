"""The forms in which a twin gets its data."""

from collections.abc import Sequence
from types import SimpleNamespace

import torch

Fields = Sequence[torch.Tensor]
"""The inputs of a pass, each [rows, length], or the fields of a state."""
Named = SimpleNamespace
"""The parameters of a pass."""
Option = float | torch.Tensor
"""A parameter that may follow a schedule. Nothing may branch on a tensor, which would wait for the GPU."""


def may_be_set(option: Option) -> bool:
    return isinstance(option, torch.Tensor) or option != 0


def fetch(per_row: torch.Tensor) -> torch.Tensor:
    """A tensor with one entry for each row, or one for all, as a column."""
    return per_row.reshape(-1, 1)


def fetch_fields(tensor: torch.Tensor) -> Fields:
    """The fields of a tensor that is [*rows, fields], each as a column."""
    return tensor.reshape(-1, tensor.shape[-1], 1).unbind(1)
