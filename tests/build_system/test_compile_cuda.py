"""The CUDA libraries that CI compiles leave out no source file and no dtype on any architecture."""

import re
from pathlib import Path

import pytest
from compile_cuda import libraries_to_compile

from vcollect._backend import build
from vcollect._backend.kernels import NATIVE_DTYPES
from vcollect._backend.target import Target

SOURCES = Path(__file__).resolve().parents[2] / "kernels"
every_architecture = pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100"])


def compiled_for(arch):
    return [library for library in libraries_to_compile() if library.target.arch == arch]


def files_read_by(library):
    """The entry file, the kernel's own header, and all that they include."""
    found, pending = set(), {library.target.source, f"states/{library.kernel}.h"}
    while pending:
        found.add(name := pending.pop())
        pending |= set(re.findall(r'#\s*include "(.*)"', (SOURCES / name).read_text())) - found
    return found


def test_one_architecture_gets_every_library():
    assert compiled_for("sm_90") == build.all_libraries([Target("sm_90")])


@every_architecture
def test_every_source_file_is_compiled(arch):
    files = {str(path.relative_to(SOURCES)) for path in SOURCES.rglob("*") if path.is_file()}
    read = set().union(*map(files_read_by, compiled_for(arch)))
    assert {name for name in files - read if not name.startswith("cpu/")} == set()


@every_architecture
@pytest.mark.parametrize(("inputs", "position"), [(1, 0), (2, 0), (2, 1)])
def test_every_dtype_is_compiled_in_every_position(arch, inputs, position):
    choices = [library.dtypes for library in compiled_for(arch) if len(library.dtypes) == inputs]
    assert {dtypes[position] for dtypes in choices} == set(NATIVE_DTYPES)


@every_architecture
def test_inputs_of_equal_and_of_different_widths_are_compiled(arch):
    pairs = [library.dtypes for library in compiled_for(arch) if len(library.dtypes) == 2]
    assert {first.itemsize == second.itemsize for first, second in pairs} == {True, False}
