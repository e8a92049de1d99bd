"""How the command tells the user of a mistake."""

import sys


class UsageError(Exception):
    """A bad argument or input file. `main` prints it as one line on stderr and exits with 2."""


def report(command: str, error: object) -> None:
    """Print an error as one line on stderr."""
    print(f"vcollect {command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr, flush=True)
