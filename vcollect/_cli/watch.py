"""`vcollect watch`: run a program as one real rank of a job, and report the job's faults."""

import argparse
import atexit
import multiprocessing
import os
import sys
from pathlib import Path
from typing import Any

from vcollect._cli.errors import UsageError
from vcollect._cli.program import program_of, without_launchers
from vcollect._launch import TooFewGpus, share_gpus
from vcollect._watch import FAULTS, Watcher
from vcollect.virtual._main_module import run_as_main

NOTHING_WATCHED = (
    "vcollect watch: nothing was watched, since this process was in no process group with other ranks. Start "
    "it with torchrun. Processes that a program starts itself need vc.testing.watch()"
)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "watch",
        help="run a program as a real rank, and name mismatched collectives and deadlocks",
        usage="torchrun [OPTION...] -m %(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description="Run a program unchanged, as one rank of a job on gloo or NCCL. A mismatch or a deadlock "
        "raises an error with each rank's file and line.",
        epilog="Exit code: the program's own, 1 for a fault, 2 for bad usage.",
        allow_abbrev=False,  # or the program's own options could be refused as ambiguous
    )
    parser.set_defaults(run=run)
    parser.add_argument("-m", "--module", action="store_true", help="run a module, as 'python -m' does")
    parser.add_argument(
        "--share-gpus", action="store_true", help="let NCCL accept several ranks on one GPU, on a single node"
    )
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    argv = program_of(args, is_module=args.module)
    if args.share_gpus:
        try:
            share_gpus()
        except TooFewGpus as error:
            raise UsageError(str(error)) from None
    watcher = Watcher()
    # The program's threads and exit handlers may still make calls. This handler runs after both.
    atexit.register(_stop, watcher, None)
    try:
        _run_program(argv, args.module)
    except BaseException as error:
        if not isinstance(error, SystemExit) or error.code:
            _stop(watcher, error)
        if not isinstance(error, Exception):
            raise
        _print_as_uncaught(error)
        return 1
    finally:
        if multiprocessing.parent_process() is not None:  # such a process may end without its exit handlers
            _stop(watcher, None)
    if not watcher.has_watched:
        print(NOTHING_WATCHED, file=sys.stderr)
    return 0


def _run_program(argv: list[str], is_module: bool) -> None:
    sys.argv = argv
    folder = str(Path.cwd() if is_module else Path(argv[0]).resolve().parent)
    if sys.path[:1] == [
        str(Path.cwd())
    ]:  # `python -m vcollect` has put it there, and `python SCRIPT` would not
        del sys.path[0]
    sys.path.insert(0, folder)
    run_as_main(argv[0] if is_module else str(Path(argv[0]).absolute()), is_module=is_module)


def _stop(watcher: Watcher, error: BaseException | None) -> None:
    try:
        watcher.stop(error)
    except FAULTS as fault:
        sys.stdout.flush()
        _print_as_uncaught(fault)
        sys.stderr.flush()
        os._exit(1)  # an exit handler has no other way to set the exit code


def _print_as_uncaught(error: BaseException) -> None:
    """Through the program's own hook, or torch's, which starts each line with the rank."""
    frames = without_launchers(error)
    sys.excepthook(type(error), error.with_traceback(frames), frames)
