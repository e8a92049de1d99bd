"""The categories of vcollect's warnings, and the one function that gives them."""

import sys
import warnings
from pathlib import Path

import torch

from vcollect._tracing import run_while_compiling


class VcollectWarning(RuntimeWarning):
    """The base of all of vcollect's warnings."""


class ShardingWarning(VcollectWarning):
    """A call is legal, but its inputs are probably not split in the way that its `Sharding` says."""


class GradientWarning(VcollectWarning):
    """A call is legal, but a part of the gradient is probably lost."""


class FallbackWarning(VcollectWarning):
    """The kernels, their cache or a fused layer cannot be used, so vcollect is slower. Results are right."""


class ToleranceWarning(VcollectWarning):
    """A comparison in `vcollect.testing` passed, but would have passed wrong code too."""


class VirtualRankWarning(VcollectWarning, UserWarning):
    """Virtual ranks do something other than real ranks would."""


Site = tuple[str, int]
"""A file's name, and a line of it."""

_LIBRARIES = tuple(f"{Path(file).parent}/" for file in (__file__, torch.__file__))
_given: set[tuple[str, Site]] = set()
_calls = 0


@run_while_compiling
def warn_once(message: str, category: type[VcollectWarning], site: Site | None = None) -> None:
    """Warns at `site`, by default the caller's line, unless this message has been given there already.

    Python's own record of what it has shown is not enough: it is cleared whenever any library changes a
    filter, which many do at every step. A warning that a filter turns into an error raises every time.
    """
    global _calls
    _calls += 1
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    site = site or (frame.f_code.co_filename, frame.f_lineno)
    if (message, site) not in _given:
        warnings.warn_explicit(message, category, *site, module=frame.f_globals.get("__name__", site[0]))
        _given.add((message, site))


def calls() -> int:
    """How often `warn_once` has been called, whether or not it warned."""
    return _calls


def forget() -> None:
    """Lets every warning be given again, so that one test does not hide a warning from the next."""
    _given.clear()
