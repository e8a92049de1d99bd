"""Runs compiler commands in parallel through ninja, in a scratch folder."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .build_errors import BuildError
from .toolchain import find_ninja

_STATUS = "vcollect-status "
_LOG_LINES = 40
_FIXES = {
    "No space left on device": "Free some space in the temporary folder, or set TMPDIR to another.",
    "unsupported GNU version": "Set CUDAHOSTCXX to a g++ that this nvcc supports.",
    "unsupported clang version": "Set CUDAHOSTCXX to a g++ that this nvcc supports.",
    "Killed": "The compiler may have run out of memory: set MAX_JOBS=1.",
}


def compile_all(
    sources: Mapping[str, bytes],
    commands: Mapping[str, Sequence[str]],
    progress: Callable[[str], None] | None = None,
) -> dict[str, bytes]:
    """Run each command, with `-o <its name>` added, beside a copy of `sources`, and return the outputs.

    Every run has a folder of its own, so compilers that outlive a killed build cannot disturb the next.
    """
    rules = ["rule compile", "  command = $line -o $out", "  description = $out"]
    for name, command in commands.items():
        rules += [f"build {name}: compile", f"  line = {shlex.join(command).replace('$', '$$')}"]
    files = {**sources, "build.ninja": os.fsencode("\n".join(rules) + "\n")}

    with tempfile.TemporaryDirectory(prefix="vcollect-") as scratch:
        for name, content in files.items():
            Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
            Path(scratch, name).write_bytes(content)
        _run_ninja(scratch, progress)
        return {name: Path(scratch, name).read_bytes() for name in commands}


def _run_ninja(folder: str, progress: Callable[[str], None] | None) -> None:
    jobs = os.environ.get("MAX_JOBS", "")
    log = []
    with subprocess.Popen(
        [find_ninja(), *(["-j", jobs] if jobs.isdecimal() and int(jobs) else [])],
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": f"{_STATUS}[%f/%t] "},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        assert ninja.stdout is not None
        try:
            for line in ninja.stdout:
                if not line.startswith(_STATUS):
                    log.append(line)
                elif progress:
                    progress(line.removeprefix(_STATUS).rstrip())
        except BaseException:
            ninja.terminate()  # it stops its compilers in turn
            raise
    if ninja.returncode:
        fixes = (fix for symptom, fix in _FIXES.items() if any(symptom in line for line in log))
        fix = next(fixes, "`vcollect doctor` shows the compilers in use; CXX and CUDA_HOME choose others.")
        raise BuildError(f"the kernels did not compile. {fix}\n{''.join(log[:_LOG_LINES]).rstrip()}")
