"""Turns what a rank holds into ordinary tensors."""

import logging
from typing import Any

from torch import Tensor


def is_dtensor(x: object) -> bool:
    return isinstance(x, Tensor) and hasattr(x, "full_tensor")  # importing DTensor takes about a second


def gathered(x: Any) -> Tensor:
    """A dense copy on the CPU. A DTensor gives its full tensor, so all ranks of its mesh must call this."""
    x = x.detach()
    if is_dtensor(x):
        x = _full_tensor(x)
    if hasattr(x, "trigger_wait"):  # the result of a functional collective, which may not have arrived
        x = x.trigger_wait()
    return x.to_dense().to("cpu", copy=True)


def _full_tensor(x: Any) -> Tensor:
    """Hides torch's log that a gather on a 2-D mesh is slow, which would seem to be about the model."""

    def is_an_error(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR

    logger = logging.getLogger("torch.distributed.tensor._redistribute")
    logger.addFilter(is_an_error)
    try:
        return x.full_tensor()
    finally:
        logger.removeFilter(is_an_error)
