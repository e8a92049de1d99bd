"""Makes ``torch.compile`` run eagerly."""

from __future__ import annotations

import contextlib
from typing import Any

from .._slot import patched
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
            return original(callback)

        undo.enter_context(patched(dynamo, _callback_from_stance=whatever_the_stance))

    # Importing dynamo takes seconds, so that is left to a rank that needs it.
    when_imported("torch._dynamo.eval_frame", switch_off, undo)
