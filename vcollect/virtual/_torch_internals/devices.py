"""Redirects the CUDA indices that a function mode does not see."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._slot import patched
from .names import private, require

# Each has its own binding of the function through which its API turns a device argument into an index.
_DEVICE_INDEX_USERS = (
    "torch.accelerator",
    "torch.accelerator.memory",
    "torch.accelerator.random",
    "torch.cuda",
    "torch.cuda.memory",
    "torch.nn.parallel.distributed",
)


def cuda_is_usable() -> bool:
    return torch.cuda.is_available() and not private.cuda._is_in_bad_fork()


@contextlib.contextmanager
def device_indices_through(redirect: Callable[[int], int]) -> Iterator[None]:
    """Apply ``redirect`` to the device arguments of ``torch.cuda``, ``torch.accelerator`` and DDP."""

    def redirecting(original: Callable[..., int]) -> Callable[..., int]:
        return lambda *args, **kwargs: redirect(original(*args, **kwargs))

    with contextlib.ExitStack() as undo:
        for module in filter(None, map(sys.modules.get, _DEVICE_INDEX_USERS)):
            original = require(module, "_get_device_index")
            undo.enter_context(patched(module, _get_device_index=redirecting(original)))
        yield


def backward_within(
    context: Callable[[], contextlib.AbstractContextManager[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Run autograd's engine inside ``context()``. Torch sets function modes aside on the way there."""
    original = require(torch.autograd, "_engine_run_backward")

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return patched(torch.autograd, _engine_run_backward=run_backward)
