"""Runs a rank's program, and fails it if a gloo process group is still alive when it ends.

    python tests/strict_exit.py (SCRIPT | -m MODULE) [ARGUMENT...]

Such a group's threads abort the process now and then as Python exits. This makes that failure certain. It
looks for the threads, since C++ code can hold a group that has no Python object any more.
"""

import contextlib
import gc
import importlib.util
import sys
import time
import types
from pathlib import Path

COMPLAINT = "a gloo process group has outlived the program"


def gloo_threads() -> list[str]:
    names = []
    for thread in Path("/proc/self/task").iterdir():
        with contextlib.suppress(OSError):  # the thread has ended since the listing
            names.append((thread / "comm").read_text().strip())
    return [name for name in names if "gloo" in name]


def gloo_threads_that_stay() -> list[str]:
    """Linux can list a thread for a moment after it has been joined."""
    for _ in range(100):
        if not gloo_threads():
            break
        time.sleep(0.01)
    return gloo_threads()


def main(name: str, *arguments: str) -> None:
    if name == "-m":
        name, arguments = importlib.util.find_spec(f"{arguments[0]}.__main__").origin, arguments[1:]
    else:
        sys.path.insert(0, str(Path(name).parent))
    # Unlike runpy, this keeps the program's globals until the check, as an interpreter does until its exit.
    program = types.ModuleType("__main__")
    program.__file__, sys.argv = name, [name, *arguments]
    gc.disable()  # whether a collection happens to free a group in time is a matter of luck
    code = 0
    try:
        exec(compile(Path(name).read_bytes(), name, "exec"), vars(program))
    except SystemExit as stop:
        code = stop.code
    if threads := gloo_threads_that_stay():
        sys.exit(f"{COMPLAINT}: {len(threads)} of gloo's threads are left")
    if code:  # under --run-path, torchrun waits for ever for a rank that exits with 0 instead of returning
        sys.exit(code)


if __name__ == "__main__":
    main(*sys.argv[1:])
