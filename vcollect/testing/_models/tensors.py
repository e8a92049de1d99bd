"""Turns what a rank holds into ordinary tensors."""

from typing import Any

from torch import Tensor


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "full_tensor")  # importing DTensor takes about a second


def gathered(x: Any) -> Tensor:
    """A dense copy on the CPU. A DTensor gives its full tensor, so all ranks of its mesh must call this."""
    x = x.detach()
    if is_dtensor(x):
        x = x.full_tensor()
    if hasattr(x, "trigger_wait"):  # the result of a functional collective, which may not have arrived
        x = x.trigger_wait()
    return x.to_dense().to("cpu", copy=True)
