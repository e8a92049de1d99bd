"""The description of a loss over rows of logits."""

import math
from typing import Any, NamedTuple

from vcollect._ops.schedules import Scheduled


class Loss(NamedTuple):
    """A loss, or a set of statistics, with its options checked."""

    passes: tuple[str, ...]
    """The reductions that read the logits, in turn. The last gives the values, and its map `gradient` is the
    backward. What an earlier one saves is the parameter "<its name>_saved" of all that follow."""
    params: dict[str, Any]
    """What its passes take, apart from what every loss gets."""
    options: dict[str, Any]
    """What the user chose, by name. All ranks have to agree on it."""
    labels_name: str | None = None
    """What the user calls the labels, if it has any."""
    values: tuple[str, ...] = ("loss",)
    """All that the last pass gives for each row."""
    outputs: tuple[str, ...] = ("loss",)
    """Those that the call returns. Each has a gradient, but for "argmax", which comes last."""
    upstream: tuple[str, ...] = ("grad_loss",)
    """The parameters that take those gradients."""
    takes_picks: bool = False
    """Whether the labels may have one more dimension, of K ids for each row."""
    p_index: int = 0
    """Which of the logits are p in KL(p || q)."""
    transform: str | None = None
    """What the kernels apply to the logits as they load them."""


def temperature_params(temperature: Scheduled, prefix: str = "") -> dict[str, Scheduled]:
    """The `Temperature` of kernels/passes/loss.h."""
    return {f"{prefix}rate": math.log2(math.e) / temperature, f"{prefix}inverse_temperature": 1 / temperature}
