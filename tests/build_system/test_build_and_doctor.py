"""`vcollect build` and `vcollect doctor`."""

import errno
import os
import platform
import re
import shutil
from pathlib import Path

import pytest
import torch
from stand_in import CPU, GXX, fail_with, forget, remove_compilers, write_program

from vcollect._backend import build
from vcollect._backend.kernels import KERNELS
from vcollect._backend.target import Target
from vcollect._cli import main


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def doctor(capsys):
    """Run `vcollect doctor`, and give its exit code and its rows by their labels."""

    def run():
        code = main(["doctor"])
        rows = re.split(r"\n(?=\S)", capsys.readouterr().out.strip())
        return code, {row[:19].strip(): row[19:] for row in rows}

    return run


@pytest.fixture
def few_kernels(monkeypatch):
    """Makes a complete cache four libraries."""
    monkeypatch.setattr(build, "KERNELS", {"logsumexp": KERNELS["logsumexp"]})


def test_build_covers_every_pairing_once(compilations, monkeypatch, capsys):
    count = sum(3**kernel.inputs for kernel in KERNELS.values()) + 1  # and read_all
    count -= 6  # `scale` reads fp32 only
    assert main(["build"]) == 0
    assert f"[{count}/{count}]" in capsys.readouterr().err
    assert main(["build"]) == 0
    assert compilations() == count
    remove_compilers(monkeypatch)
    assert build.load("kl_div", (torch.float16, torch.bfloat16), CPU).answer() == 42


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 levels")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"this CPU", "sm_86"}),
        ("--arch 8.0 90 --arch sm_100 sm_90", {"this CPU", "sm_80", "sm_90", "sm_100"}),
        ("--arch x86-64 x86-64-v3", {"x86-64", "x86-64-v3", "sm_86"}),
    ],
)
def test_arch_replaces_the_machines_own_targets_of_its_kind(monkeypatch, arguments, expected):
    asked = []
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(build, "build_missing", lambda libraries, progress: asked.extend(libraries) or {})
    assert main(["build", *arguments.split()]) == 0
    expected = {Target.of(CPU) if arch == "this CPU" else Target(arch) for arch in expected}
    assert {library.target for library in asked} == expected


def test_unknown_arch_is_a_usage_error(capsys):
    assert main(["build", "--arch", "hopper"]) == 2
    assert "'hopper' is neither" in capsys.readouterr().err


def test_build_without_a_compiler_fails_with_the_fix(monkeypatch, capsys):
    remove_compilers(monkeypatch)
    assert main(["build"]) == 1
    assert "install g++" in capsys.readouterr().err


def test_doctor_reports_a_healthy_machine(doctor, cache_folder):
    code, rows = doctor()
    assert code == 0
    assert torch.__version__ in rows["torch"]
    assert "g++" in rows["C++"]
    assert str(cache_folder) in rows["cache"]
    assert rows["backend on cpu"] == "cpu (native kernels)"


def test_doctor_gives_the_fix_for_a_missing_compiler(doctor, monkeypatch):
    remove_compilers(monkeypatch)
    code, rows = doctor()
    assert code == 1
    assert "install g++" in rows["C++"]
    assert "torch (plain and slower), because no C++ compiler" in rows["backend on cpu"]


def test_doctor_accepts_a_cache_without_compilers_only_if_it_is_complete(doctor, monkeypatch, few_kernels):
    def without_compilers():
        with monkeypatch.context() as patch:
            remove_compilers(patch)
            code, rows = doctor()
        return code, rows["backend on cpu"]

    build.library_path("logsumexp", (torch.float32,), CPU)
    code, backend = without_compilers()
    assert code == 1
    assert "only 1 of" in backend
    assert "install g++" in backend
    assert main(["build"]) == 0
    assert without_compilers() == (0, "cpu (native kernels)")


def test_doctor_reports_an_unsafe_cache_and_what_runs_in_spite_of_it(doctor, cache_folder, monkeypatch):
    build.library_path("logsumexp", (torch.float32,), CPU)
    cache_folder.chmod(0o777)
    code, rows = doctor()
    assert (code, rows["backend on cpu"]) == (0, "cpu (native kernels)")
    assert re.match(r"(?s)PROBLEM: other users can write.*TRUST_CACHE=1.*temporary folder", rows["cache"])

    forget()
    remove_compilers(monkeypatch)
    code, rows = doctor()
    assert code == 1
    assert re.search(r"(?s)plain and slower.*install g\+\+.*other users can write", rows["backend on cpu"])


def test_doctor_accepts_a_read_only_cache_only_if_it_is_complete(doctor, monkeypatch, few_kernels):
    def when_read_only():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", fail_with(errno.EROFS))
            return doctor()[1]["cache"]

    build.library_path("logsumexp", (torch.float32,), CPU)
    assert re.match(r"(?s)PROBLEM: .*Read-only file system.*temporary folder", when_read_only())
    assert main(["build"]) == 0
    assert re.fullmatch(r"(?!PROBLEM).*4 libraries.*holds every library", when_read_only())


def test_build_refuses_an_unsafe_cache_until_it_is_trusted(cache_folder, monkeypatch, capsys, few_kernels):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    assert main(["build"]) == 1
    assert re.search(r"(?s)other users can write.*TRUST_CACHE=1.*temporary folder", capsys.readouterr().err)
    assert not list(cache_folder.rglob("*.so"))
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert main(["build"]) == 0
    assert len(list(cache_folder.rglob("*.so"))) == 4


def test_built_cache_can_be_copied_to_a_read_only_image_with_no_compiler(
    doctor, cache_folder, tmp_path, monkeypatch, few_kernels
):
    assert main(["build"]) == 0
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(shutil.copytree(cache_folder, tmp_path / "image")))
    shutil.rmtree(cache_folder)
    remove_compilers(monkeypatch)
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    assert build.load("logsumexp", (torch.float16,), CPU).answer() == 42
    assert doctor()[0] == 0


def test_max_jobs_limits_the_compilers_that_run_at_once(tmp_path, monkeypatch, few_kernels):
    # This compiler fails if another is at work, since only one of them can make the folder.
    busy = tmp_path / "busy"
    compiler = write_program(tmp_path / "c++", f'mkdir "{busy}" && "{GXX}" "$@" && rmdir "{busy}"')
    monkeypatch.setenv("CXX", str(compiler))
    monkeypatch.setenv("MAX_JOBS", "1")
    assert main(["build"]) == 0
