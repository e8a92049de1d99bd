"""How the command tells the user of a mistake, or of a failure that needs no traceback."""

import contextlib
import sys
from collections.abc import Iterator

import torch

from vcollect._cli.output import error_text

# Only torch's caching allocator for GPUs has an exception of its own. The others differ by their words.
_OUT_OF_MEMORY = (
    "out of memory",
    "can't allocate memory",
    "cannot allocate memory",
    "not enough memory",
    "bad_alloc",
    "alloc_failed",
)


class UsageError(Exception):
    """A bad argument or input file. `main` prints it as one line on stderr and exits with 2."""


class Failure(Exception):
    """A failure that one line explains. `main` prints it on stderr and exits with 1."""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError | torch.OutOfMemoryError):
        return True
    return isinstance(error, RuntimeError | OSError) and any(s in str(error).lower() for s in _OUT_OF_MEMORY)


@contextlib.contextmanager
def needing_memory(task: str) -> Iterator[None]:
    """Turn a lack of memory, on the host or on a GPU, into a `Failure`. `task` is like "load p.pt"."""
    try:
        yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        on_gpu = isinstance(error, torch.OutOfMemoryError) or "CUDA" in str(error)
        where, remedy = (
            ("GPU", "free the GPU or use --device cpu") if on_gpu else ("host", "free some memory")
        )
        raise Failure(
            f"not enough {where} memory to {task}: take fewer rows, or {remedy} ({error_text(error)[:200]})"
        ) from None


def report(command: str, error: object) -> None:
    """Print an error as one line on stderr."""
    print(f"vcollect {command}: error: {' '.join(str(error).splitlines())}", file=sys.stderr, flush=True)
