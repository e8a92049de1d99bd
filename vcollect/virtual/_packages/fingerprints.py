"""Notices changes to the objects in a package's state whose contents cannot be swapped."""

from __future__ import annotations

import itertools
import random
import sys
from typing import Any

import torch


def fingerprint(value: Any) -> object:
    """Something that differs once ``value`` has been changed in place. None for a value of any other kind."""
    kind = type(value)
    if issubclass(kind, torch.Tensor):
        return None if value.is_inference() else value._version
    if issubclass(kind, torch.nn.Module):
        return [fingerprint(tensor) for tensor in (*value.parameters(), *value.buffers())]
    if kind is torch.Generator:
        return value.get_state().tolist()
    if kind is random.Random:
        return value.getstate()
    if kind in (itertools.count, bytearray):
        return repr(value)
    if kind.__module__.startswith("numpy") and (numpy := sys.modules.get("numpy")):
        if kind is numpy.ndarray:
            return hash(value.tobytes())
        if kind.__name__ in ("Generator", "RandomState"):
            return repr(value.bit_generator.state if kind.__name__ == "Generator" else value.get_state())
    return None
