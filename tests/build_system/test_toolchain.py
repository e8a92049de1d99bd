"""Which ninja and C++ compiler are chosen."""

import shutil
import sys

import pytest
from stand_in import GXX, write_program

from vcollect._build import MissingToolError, toolchain


def test_without_cxx_gxx_comes_first_and_clang_last(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("clang++", "c++", "g++"):
        program = write_program(tmp_path / name, "echo 1.0")
        assert toolchain.find_cxx().command[0] == str(program)


def test_cxx_may_have_a_launcher_and_flags(cpu, monkeypatch, tmp_path):
    log = tmp_path / "log"
    launcher = write_program(tmp_path / "ccache", f'echo "$@" >> "{log}"\nexec "$@"')
    monkeypatch.setenv("CXX", f"{launcher} g++ -g")
    assert cpu.answer() == 42
    (compilation,) = (line for line in log.read_text().splitlines() if "-shared" in line)
    assert compilation.startswith("g++ -g ")


def test_openmp_is_used_only_where_the_compiler_has_it(cpu, monkeypatch, tmp_path):
    assert "-fopenmp" in toolchain.find_cxx().command
    body = f'case "$*" in *-fopenmp*) exit 1;; esac\nexec "{GXX}" "$@"'
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", body)))
    assert "no OpenMP" in toolchain.find_cxx().caveat
    assert cpu.answer() == 42


@pytest.mark.parametrize(
    ("command", "cause"),
    [("no-such-compiler", "names no program"), ("false", "cannot build"), ("g++ '", "not a command")],
)
def test_bad_cxx_is_a_missing_tool(cpu, monkeypatch, command, cause):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(MissingToolError, match=cause):
        cpu.answer()


def test_ninja_comes_from_its_package_or_from_path(monkeypatch, tmp_path):
    pytest.importorskip("ninja")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which(toolchain.find_ninja())
    monkeypatch.setitem(sys.modules, "ninja", None)
    with pytest.raises(MissingToolError, match="pip install ninja"):
        toolchain.find_ninja()
    on_path = write_program(tmp_path / "ninja", "")
    assert toolchain.find_ninja() == str(on_path)
