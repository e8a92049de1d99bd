"""What saving and loading do in a fake run, which must leave real checkpoints as they are."""

from __future__ import annotations

import os
import sys
from concurrent.futures import Future
from typing import Any

import torch

from vcollect._warnings import VirtualRankWarning, warn_once

from .._faults import needs_data
from .identity import Identity
from .real_tensors import any_is_stale


def save(identity: Identity, original: Any, obj: object, f: Any, *args: Any, **kwargs: Any) -> None:
    if isinstance(f, (str, os.PathLike)):
        skip_saving()
    elif isinstance(obj, (torch.TypedStorage, torch.UntypedStorage)):  # a real tensor is being pickled
        original(obj, f, *args, **kwargs)
    else:  # the program would go on to put the empty result in place of a checkpoint
        refuse_saving()


def pickle_real(identity: Identity, original: Any, tensor: torch.Tensor, protocol: int) -> Any:
    """A plain tensor is pickled out of the sight of function modes."""
    if any_is_stale([tensor]):
        raise needs_data("the content of a tensor", sys._getframe())
    return original(tensor, protocol)


def skip_saving(*args: Any, **kwargs: Any) -> None:
    # Even an attempt that failed would already have emptied the checkpoint of a real run.
    warn_once("fake tensors have no data, so nothing is saved", VirtualRankWarning)


def refuse_saving(*args: Any, **kwargs: Any) -> None:
    raise needs_data("the bytes that torch.save writes", sys._getframe())


def skip_staging(identity: Identity, original: Any, stager: Any, *args: Any, **kwargs: Any) -> Any:
    """For the first half of ``async_save``."""
    is_async = getattr(getattr(stager, "_config", None), "use_async_staging", False)
    return _done({}) if is_async else {}


def skip_upload(*args: Any, **kwargs: Any) -> Future[Any]:
    """For the second half, which can be the work of another process."""
    skip_saving()
    return _done(None)


def skip_loading(*args: Any, **kwargs: Any) -> None:
    warn_once("fake tensors have no data, so nothing is loaded, not even other values", VirtualRankWarning)


def _done(result: object) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(result)
    return future
