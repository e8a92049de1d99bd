"""The `vcollect` command.

Each subcommand is a module with `add_parser(subparsers)`, which sets `run` to a function from the parsed
arguments to the exit code: 0 for success, 1 for a wrong result or a failure, 2 for bad usage.
"""

import argparse
import sys
from collections.abc import Sequence
from typing import NoReturn

import vcollect
from vcollect._build import BuildError
from vcollect._cli import bench, build, doctor, run, verify, watch
from vcollect._cli.errors import Failure, UsageError, report

SUBCOMMANDS = (run, watch, verify, bench, doctor, build)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        """Give one line, as for every other mistake. Subcommands inherit this."""
        self.exit(2, f"{self.prog}: error: {message} (see '{self.prog} --help')\n")


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line `argv` (by default the process's own) and return its exit code."""
    parser = _Parser(
        prog="vcollect",
        description="Run programs on virtual ranks, or watch real ones. Check, time and build vcollect's "
        "reductions over tensors that are split across ranks.",
        epilog="Run 'vcollect COMMAND --help' for a command's options.",
    )
    parser.add_argument("--version", action="version", version=f"vcollect {vcollect.__version__}")
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", dest="command", required=True)
    for subcommand in SUBCOMMANDS:
        subcommand.add_parser(subparsers)
    args = parser.parse_args(argv)
    try:
        return int(args.run(args))
    except UsageError as error:
        report(args.command, error)
        return 2
    except Failure as error:
        report(args.command, error)
        return 1
    except BuildError as error:
        print(f"vcollect {args.command}: error: {error}", file=sys.stderr)  # whole: it quotes the compiler
        return 1
