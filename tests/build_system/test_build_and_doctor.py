"""`vcollect build` and `vcollect doctor`."""

import platform

import pytest
import torch
from stand_in import CPU, remove_compilers

from vcollect import _backend
from vcollect._backend import build
from vcollect._backend.kernels import KERNELS
from vcollect._backend.target import Target
from vcollect._cli import main


@pytest.fixture(autouse=True)
def no_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Run `vcollect doctor` over a backend that serves whatever the stand-in sources build."""

    def backend_name(device):
        try:
            build.load("logsumexp", (torch.float32,), device)
        except build.BuildError:
            return "torch"
        return device.type

    def run():
        code = main(["doctor"])
        return code, {line[:19].strip(): line[19:] for line in capsys.readouterr().out.splitlines()}

    monkeypatch.setattr(_backend, "backend_name", backend_name)
    return run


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


def test_doctor_accepts_a_cache_without_compilers_only_if_it_is_complete(doctor, monkeypatch):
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


def test_doctor_reports_an_unsafe_cache(doctor, cache_folder):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    code, rows = doctor()
    assert code == 1
    assert "other users can write" in rows["cache"]
