"""Makes ``torch.compile`` run eagerly."""

from __future__ import annotations

import contextlib
from typing import Any

from vcollect._warnings import VirtualRankWarning, warn_once

from .._slot import patched
from .identity import this_thread
from .imports import when_imported
from .names import require


def force_eager(undo: contextlib.ExitStack) -> None:
    """Switch ``torch.compile`` off. Ranks would share compiled code, with the first one's rank baked in."""

    def switch_off(dynamo: Any) -> None:
        undo.callback(setattr, dynamo, "_stance", require(dynamo, "_stance"))
        eager = dynamo._stance = require(dynamo, "DynamoStance")("force_eager")
        original = require(dynamo, "_callback_from_stance")

        def whatever_the_stance(callback: Any) -> Any:
            dynamo._stance = eager  # a rank may have called ``set_stance``
            if this_thread.identity is not None and _has_own_backend(callback):
                warn_once(
                    "virtual ranks run torch.compile eagerly, so this program's own backend is never called. "
                    "Use real ranks: vcollect run --real",
                    VirtualRankWarning,
                )
            return original(callback)

        undo.enter_context(patched(dynamo, _callback_from_stance=whatever_the_stance))

    # Importing dynamo takes seconds, so that is left to a rank that needs it.
    when_imported("torch._dynamo.eval_frame", switch_off, undo)


def _has_own_backend(callback: Any) -> bool:
    """Whether the backend is not one of those that torch has names for, which all compute what eager does."""
    while (inner := getattr(callback, "_torchdynamo_orig_backend", None)) is not None:
        callback = inner
    backend = getattr(callback, "compiler_fn", None)
    return backend is not None and not str(getattr(backend, "__module__", "")).startswith(
        "torch._dynamo.backends"
    )
