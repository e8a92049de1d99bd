"""The Python program that `vcollect run` and `vcollect watch` are given."""

import argparse
import runpy
from pathlib import Path
from types import TracebackType

import vcollect as vc
from vcollect._cli.errors import UsageError


def program_of(args: argparse.Namespace, *, is_module: bool) -> list[str]:
    """The script or module, and its arguments."""
    argv: list[str] = args.argv[1:] if args.argv[:1] == ["--"] else args.argv
    if not argv:
        raise UsageError("name a script, or a module after -m")
    if not is_module and not Path(argv[0]).exists():
        raise UsageError(f"{argv[0]}: no such file")
    return argv


def without_launchers(error: BaseException) -> TracebackType | None:
    """The traceback from where the program starts. A fault that no line of it raised is left with none."""
    frames = error.__traceback__
    launchers = (f"{vc.__name__}.", runpy.__name__)
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(launchers):
        frames = frames.tb_next
    return frames
