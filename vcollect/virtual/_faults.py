"""The errors of virtual and of watched ranks, and the wording of their reports."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
import os
import re
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import FrameType

import torch
import typing_extensions

from vcollect._warnings import VirtualRankWarning, warn_once

_VIRTUAL = f"{Path(__file__).parent}{os.sep}"
_VCOLLECT = f"{Path(__file__).parents[1]}{os.sep}"
_WATCHER = f"{_VCOLLECT}_watch{os.sep}"
_TORCH = f"{Path(torch.__file__).parent}{os.sep}"
# Torch wraps its functions in context managers, and some of them in ``deprecated``.
_WRAPPERS = (_VIRTUAL, _WATCHER, contextlib.__file__, inspect.getfile(typing_extensions.deprecated.__call__))
_PLUMBING = (*_WRAPPERS, _TORCH, "<eval_with_key>")  # the last is a graph of torch.compile
_C10D = (
    *_WRAPPERS,
    *(str(Path(_TORCH, "distributed", name)) for name in ("distributed_c10d.py", "c10d_logger.py")),
    *(str(Path(_TORCH, *name)) for name in (["overrides.py"], ["utils", "_device.py"])),
)
# Every call asks these of each frame above it.
_is_plumbing = functools.lru_cache(1024)(lambda file: file.startswith(_PLUMBING))
_is_c10d = functools.lru_cache(1024)(lambda file: file.startswith(_C10D))
_RANK_ENTRY = _VIRTUAL + "_run.py"

UNKNOWN_SITE = "an unknown line"

# Lists and reports up to this length are shown in full.
_SHORT = 8


class CollectiveMismatch(RuntimeError):
    """Ranks met in a collective or a message, and disagree on its kind, shape, dtype, op or root."""

    __module__ = "vcollect.virtual"


class Deadlock(RuntimeError):
    """Ranks wait for each other, or for a rank that has returned, so their calls can never complete."""

    __module__ = "vcollect.virtual"


def call_site(frame: FrameType | None) -> str:
    """``file:line`` of the user's innermost frame, or of vcollect's if the rank runs no code of the user."""
    fallback = None
    while frame is not None and (file := frame.f_code.co_filename) != _RANK_ENTRY:
        if not (_is_plumbing(file) or _is_from_inductor(frame)):
            if not file.startswith(_VCOLLECT):
                return f"{file}:{frame.f_lineno}"
            fallback = fallback or f"{file}:{frame.f_lineno}"
        frame = frame.f_back
    return fallback or UNKNOWN_SITE


def warn_at(site: str, message: str) -> None:
    """Give a `VirtualRankWarning`, once for each result of `call_site`."""
    file, _, line = site.rpartition(":")
    warn_once(message, VirtualRankWarning, (file, int(line)) if line.isdigit() else (site, 0))


def _is_from_inductor(frame: FrameType) -> bool:
    """Its generated modules lie in a cache folder, which can be anywhere."""
    return str(frame.f_globals.get("__name__")).startswith("torch._inductor.")


def called_by_torch(frame: FrameType | None) -> bool:
    """Whether a layer of torch, such as DDP, made this call of ``torch.distributed`` and holds its handle."""
    while frame is not None and _is_c10d(frame.f_code.co_filename):
        frame = frame.f_back
    return frame is not None and frame.f_code.co_filename.startswith(_TORCH)


def abridge(items: list[str]) -> list[str]:
    """A long list without its middle."""
    return items if len(items) <= _SHORT else [*items[:4], "...", items[-1]]


def format_ranks(ranks: Iterable[int]) -> str:
    """For example ``rank 3``, ``ranks 0-5, 7``, or ``ranks 0, 2, 4, 6, ..., 510 (256 in all)``."""
    ordered = sorted(ranks)
    parts: list[str] = []
    for _, pairs in itertools.groupby(enumerate(ordered), key=lambda pair: pair[1] - pair[0]):
        span = [rank for _, rank in pairs]
        parts += [f"{span[0]}-{span[-1]}"] if len(span) > 2 else map(str, span)
    count = f" ({len(ordered)} in all)" if len(parts) > _SHORT else ""
    return ("rank " if len(ordered) == 1 else "ranks ") + ", ".join(abridge(parts)) + count


def report(headline: str, states: Mapping[int, str]) -> str:
    """The headline, then a line for each distinct state with the ranks that are in it.

    Many states of one line of code that differ only in numbers, such as the peers in a ring, are cut down to
    the most common ones. A rank that does something else always keeps its line.
    """
    ranks_by_state: dict[str, list[int]] = {}
    for rank in sorted(states):
        ranks_by_state.setdefault(states[rank], []).append(rank)
    families: dict[tuple[str, str], list[str]] = {}
    for state in ranks_by_state:
        what, _, site = state.partition(" at ")
        families.setdefault((re.sub(r"\d[-\d,. ]*", "", what), site), []).append(state)
    lines = [f"{headline}:"]
    for family in families.values():
        shown = family if len(family) <= _SHORT else sorted(family, key=lambda s: -len(ranks_by_state[s]))[:3]
        lines += [f"  {format_ranks(ranks_by_state[state])}: {state}" for state in shown]
        if rest := [rank for state in family if state not in shown for rank in ranks_by_state[state]]:
            lines.append(f"  {format_ranks(rest)}: likewise, with other numbers")
    return "\n".join(lines)


def name_rank(error: BaseException, rank: int, world_size: int) -> None:
    """Make the traceback of ``error`` say which rank raised it, without changing its type."""
    add_note(error, f"raised on virtual rank {rank} of {world_size}")


def add_note(error: BaseException, note: str) -> None:
    vars(error).setdefault("__notes__", []).append(note)
    # Python prints notes from 3.11 on, or with the backport. Otherwise only the message can carry the rank.
    notes_show = sys.version_info >= (3, 11) or "exceptiongroup" in sys.modules
    if not notes_show and error.args in ((), (str(error),)) and isinstance(error, Exception):
        error.args = (f"{error}\n{note}",)


def unsupported(what: str) -> NotImplementedError:
    return NotImplementedError(f"virtual ranks do not support {what}")


def needs_data(what: str, frame: FrameType) -> RuntimeError:
    return RuntimeError(
        f"at {call_site(frame)}, the program needs {what}, which depends on data. Fake tensors have none"
    )


def nested_job(what: str, remedy: str) -> RuntimeError:
    return RuntimeError(
        f"a virtual rank calls {what}, so every rank would start a whole job of real processes. {remedy}. "
        "Or start this program with plain python, for real ranks"
    )
