"""The errors of a virtual run, and the wording of their reports."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType

import torch

_VIRTUAL = f"{Path(__file__).parent}{os.sep}"
_VCOLLECT = f"{Path(__file__).parents[1]}{os.sep}"
_PLUMBING = (_VIRTUAL, f"{Path(torch.__file__).parent}{os.sep}", contextlib.__file__)
_RANK_ENTRY = _VIRTUAL + "_run.py"


class CollectiveMismatch(RuntimeError):
    """The ranks of a group met in a collective, and disagree on its kind, shape, dtype, op or root."""

    __module__ = "vcollect.virtual"


class Deadlock(RuntimeError):
    """Every rank that has not returned waits for a collective that can never complete."""

    __module__ = "vcollect.virtual"


def call_site(frame: FrameType | None) -> str:
    """``file:line`` of the user's innermost frame, or of vcollect's if the rank runs no code of the user."""
    fallback = None
    while frame is not None and (file := frame.f_code.co_filename) != _RANK_ENTRY:
        if not file.startswith(_PLUMBING):
            if not file.startswith(_VCOLLECT):
                return f"{file}:{frame.f_lineno}"
            fallback = fallback or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback or "an unknown line"


def format_ranks(ranks: Iterable[int]) -> str:
    """For example ``rank 3``, or ``ranks 0-5, 7``."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        span = [rank for _, rank in pairs]
        parts += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else map(str, span)
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(parts)


def report(headline: str, states: Mapping[int, str]) -> str:
    """The headline, then a line for each distinct state with the ranks that are in it."""
    ranks_by_state: dict[str, list[int]] = {}
    for rank in sorted(states):
        ranks_by_state.setdefault(states[rank], []).append(rank)
    lines = [f"  {format_ranks(ranks)}: {state}" for state, ranks in ranks_by_state.items()]
    return "\n".join([f"{headline}:", *lines])


def name_rank(error: BaseException, rank: int, world_size: int) -> None:
    """Make the traceback of ``error`` say which rank raised it, without changing its type."""
    note = f"raised on virtual rank {rank} of {world_size}"
    vars(error).setdefault("__notes__", []).append(note)
    # Python prints notes from 3.11 on. Before that, only the message can carry the rank.
    if sys.version_info < (3, 11) and error.args in ((), (str(error),)) and isinstance(error, Exception):
        error.args = (f"{error}\n{note}",)


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"virtual ranks do not support {what}")
