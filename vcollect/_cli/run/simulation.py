"""The options of `vcollect run` that simulate a job and record it, which only virtual ranks can."""

import argparse
import contextlib
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import vcollect as vc
from vcollect._cli.errors import UsageError


def add_simulation_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("simulating a job").add_argument
    add("--fake", action="store_true", help="use tensors without data, so that a job of any size fits")
    add("--schedule", metavar="SEED", type=int, help="draw the order of the ranks from this seed")
    add(
        "--kill",
        metavar="RANK:N",
        type=_rank_and_count,
        action="append",
        default=[],
        help="end this rank as it enters its N-th collective",
    )
    add("--trace", action="store_true", help="end with tables of collectives, traffic and memory, on stderr")
    add("--no-memory", action="store_true", help="do not count memory for --trace, unless tensors are fake")
    add("--chrome-trace", metavar="FILE", type=Path, help="save the collectives for Perfetto")


def refuse_simulation_options(args: argparse.Namespace) -> None:
    """For real ranks."""
    if args.trace:
        raise UsageError("--trace records virtual ranks, so it does not work with --real")
    for name in ("fake", "schedule", "kill", "chrome_trace"):
        if (value := getattr(args, name)) or type(value) is int:
            raise UsageError(
                f"--{name.replace('_', '-')} is for virtual ranks, so it does not work with --real"
            )


@contextlib.contextmanager
def traced(args: argparse.Namespace) -> Iterator[None]:
    """Record the run in the ``with`` block, and give the reports that the options ask for."""
    if (file := args.chrome_trace and args.chrome_trace.absolute()) and (
        file.is_dir() or not file.parent.is_dir()
    ):
        raise UsageError(f"--chrome-trace is {args.chrome_trace}, expected a file in a folder that exists")
    if not (args.trace or file):
        yield
        return
    with vc.virtual.trace(memory=args.trace and not args.no_memory) as record:
        yield
    if args.trace:
        sys.stdout.flush()
        print(record.summary(traffic=True), file=sys.stderr)
    if file:
        record.export_chrome_trace(file)


def _rank_and_count(text: str) -> tuple[int, int]:
    if not (numbers := re.fullmatch(r"(\d+):(\d+)", text)):
        raise argparse.ArgumentTypeError(f"expected RANK:N, such as 1:3, got {text!r}")
    return int(numbers[1]), int(numbers[2])
