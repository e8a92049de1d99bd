"""The description of a loss over rows of logits."""

import math
from typing import Any, NamedTuple


class Loss(NamedTuple):
    """A loss, with its options checked."""

    passes: tuple[str, ...]
    """The reductions that read the logits, in turn. The last gives the values, and its map `gradient` is the
    backward. What an earlier one saves is the parameter "<its name>_saved" of all that follow."""
    params: dict[str, Any]
    """The numbers that its passes take, apart from those that every loss gets."""
    options: dict[str, Any]
    """What the user chose, by name. All ranks have to agree on it."""
    upstream: tuple[str, ...] = ("grad_loss",)
    """For each of its values, the parameter that takes the gradient of that."""
    transform: str | None = None
    """What the kernels apply to the logits as they load them."""

    @property
    def has_labels(self) -> bool:
        """Whether labels say which rows count. If not, a mask may."""
        return "ignore_index" in self.params


def temperature_params(temperature: float) -> dict[str, float]:
    """The `Temperature` of kernels/passes/loss.h."""
    return {"rate": math.log2(math.e) / temperature, "inverse_temperature": 1 / temperature}
