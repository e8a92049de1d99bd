"""Join the real ranks that torchrun started, with the command's one-line errors."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from vcollect._cli.errors import Failure, UsageError
from vcollect._launch import TooFewGpus, joined, launched_world_size

__all__ = ["launched_world_size", "real_ranks"]

# How gloo says that another rank has gone. It has no exception of its own for that.
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")


@contextlib.contextmanager
def real_ranks(device_type: str, **options: Any) -> Iterator[torch.device]:
    """As `vcollect._launch.joined`."""
    try:
        with joined(device_type, **options) as device:
            yield device
    except TooFewGpus as error:
        raise UsageError(str(error)) from None
    except RuntimeError as error:
        if any(words in str(error) for words in _LOST_PEER):
            raise Failure("another rank has ended early: its own output says why") from None
        raise
