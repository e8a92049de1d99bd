"""Compiles CPU units in parallel through ninja, in a scratch folder."""

import os
import shlex
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

from .errors import BuildError
from .parallel import max_jobs
from .sources import Unit, included_files
from .target import Target
from .toolchain import find_cxx, find_ninja

_STATUS = "vcollect-status "
_FINISHED = "vcollect-finished "
_LOG_LINES = 40
_FIXES = {
    "No space left on device": "Free some space in the temporary folder, or set TMPDIR to another.",
    "Killed": "The compiler may have run out of memory: set MAX_JOBS=1.",
}


def compile_libraries(jobs: Sequence[tuple[Unit, Target]], on_finished: Callable[[int, bytes], None]) -> None:
    """Compile each unit to a shared library, and pass on its index in `jobs` and its bytes as it finishes.

    Every run has a folder of its own, so compilers that outlive a killed build cannot disturb the next.
    """
    try:
        files = _build_files(jobs)
        with tempfile.TemporaryDirectory(prefix="vcollect-") as scratch:
            for name, text in files.items():
                Path(scratch, name).parent.mkdir(parents=True, exist_ok=True)
                Path(scratch, name).write_text(text, encoding="utf-8", errors="surrogateescape")
            _run_ninja(scratch, lambda out: on_finished(int(Path(out).stem), Path(scratch, out).read_bytes()))
    except OSError as error:
        raise BuildError(
            f"cannot run the build ({error}): check that TMPDIR is writable and has free space"
        ) from error


def _build_files(jobs: Sequence[tuple[Unit, Target]]) -> dict[str, str]:
    """build.ninja and the sources. The library of job 7 is 7.so."""
    compiler = find_cxx().command
    rules = [
        "rule compile",
        # The first echo ends any unfinished line of the compiler's, so that the marker starts its own.
        f"  command = $line -o $out && echo && echo {_FINISHED}$out",
        "  description = $out",
    ]
    files = {}
    for index, (unit, target) in enumerate(jobs):
        source = f"{index}/{unit.name[:200]}.cpp"
        files[source] = unit.source
        files |= {f"kernels/{path}": text for path, text in included_files(unit).items()}
        line = shlex.join([*compiler, *target.flags, "-Ikernels", source])
        rules += [f"build {index}.so: compile", f"  line = {line.replace('$', '$$')}"]
    return {**files, "build.ninja": "\n".join(rules) + "\n"}


def _run_ninja(folder: str, on_finished: Callable[[str], None]) -> None:
    log = []
    with subprocess.Popen(
        [find_ninja(), "-j", str(max_jobs())],
        cwd=folder,
        env={**os.environ, "NINJA_STATUS": _STATUS},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        assert ninja.stdout is not None
        try:
            for line in ninja.stdout:
                if line.startswith(_FINISHED):
                    on_finished(line.removeprefix(_FINISHED).strip())
                elif not line.startswith(_STATUS):
                    log.append(line)
        except BaseException:
            ninja.terminate()  # it stops its compilers in turn
            raise
    if ninja.returncode:
        fixes = (fix for symptom, fix in _FIXES.items() if any(symptom in line for line in log))
        fix = next(fixes, "`vcollect doctor` shows the compiler in use, and CXX chooses another.")
        raise BuildError(f"the kernels did not compile. {fix}\n{''.join(log[:_LOG_LINES]).rstrip()}")
