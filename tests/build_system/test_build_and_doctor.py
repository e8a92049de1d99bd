"""`vcollect build` and `vcollect doctor`."""

import errno
import os
import platform
import re
import shutil
from pathlib import Path

import pytest
import torch
from stand_in import CPU, ON_CPU, ON_CUDA, fail_with, remove_compilers, remove_cxx

from vcollect import _backend
from vcollect._backend import selection
from vcollect._build import BuildError, Target, cache, driver, nvrtc_search
from vcollect._cli import build, main


def stand_in_units(target):
    return [(ON_CUDA if target.is_cuda else ON_CPU).job(name)[0] for name in ("first", "second")]


def stand_in_backend_name(device):
    """`backend_name`, for the stand-in units and with no tensor on the device."""
    loaded = selection.load(stand_in_units(Target.of(device))[0], device, selection.setting())
    return "torch" if loaded is None else device.type


@pytest.fixture(autouse=True)
def two_kernels_and_no_gpu(monkeypatch, cpu):
    monkeypatch.setattr(_backend, "all_units", stand_in_units)
    monkeypatch.setattr(_backend, "probe_unit", lambda target: stand_in_units(target)[0])
    monkeypatch.setattr(_backend, "backend_name", stand_in_backend_name)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(driver, "cuda_version", lambda: None)


@pytest.fixture
def two_gpus(monkeypatch):
    """Two imitation GPUs, on which any cubin loads."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: (8, 6))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "A10")
    monkeypatch.setattr(driver, "cuda_version", lambda: (99, 1))
    monkeypatch.setattr(selection.driver, "load_function", lambda cubin, name, device: name)


@pytest.fixture
def doctor(capsys):
    """Run `vcollect doctor` as a new process would, and give its exit code and its rows by their labels."""

    def run():
        _backend.forget()
        capsys.readouterr()
        code = main(["doctor"])
        rows = re.split(r"\n(?=\S)", capsys.readouterr().out.strip())
        return code, {row[:19].strip(): row[19:] for row in rows}

    return run


def test_build_compiles_every_unit_once(compilations, monkeypatch, capsys):
    assert main(["build"]) == 0
    assert "[2/2]" in capsys.readouterr().err
    assert main(["build"]) == 0
    assert compilations() == 2
    remove_compilers(monkeypatch)
    assert ON_CPU.answer("second") == 42


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names x86 levels")
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ("", {"this CPU", "sm_86"}),
        ("--arch 8.0 90 --arch sm_100 sm_90", {"this CPU", "sm_80", "sm_90", "sm_100"}),
        ("--arch x86-64 x86-64-v3", {"x86-64", "x86-64-v3", "sm_86"}),
    ],
)
def test_arch_replaces_the_machines_own_targets_of_its_kind(two_gpus, monkeypatch, arguments, expected):
    asked = []
    monkeypatch.setattr(build, "build_missing", lambda jobs, progress: asked.extend(jobs))
    assert main(["build", *arguments.split()]) == 0
    expected = {Target.of(CPU) if arch == "this CPU" else Target(arch) for arch in expected}
    assert {target for _, target in asked} == expected


def test_unknown_arch_is_a_usage_error(capsys):
    assert main(["build", "--arch", "hopper"]) == 2
    assert "'hopper' is neither" in capsys.readouterr().err


def test_build_for_a_gpu_needs_no_gpu_and_no_cxx(cuda, monkeypatch, capsys):
    remove_cxx(monkeypatch)
    assert main(["build", "--arch", "sm_90"]) == 0
    output = capsys.readouterr()
    assert "CPU kernels are left out, because no C++ compiler" in output.err
    assert output.out.startswith("2 kernels for sm_90 are in")
    remove_compilers(monkeypatch)
    assert cuda.answer("second") == 42


@pytest.mark.parametrize("arguments", [[], ["--arch", "sm_90", ON_CPU.target.arch]], ids=["alone", "named"])
def test_build_for_the_cpu_without_a_compiler_fails_with_the_fix(cuda, monkeypatch, capsys, arguments):
    remove_cxx(monkeypatch)
    assert main(["build", *arguments]) == 1
    assert "error: no C++ compiler was found: install g++" in capsys.readouterr().err


def test_build_for_an_unsupported_gpu_fails_before_it_compiles(capsys):
    assert main(["build", "--arch", "sm_60"]) == 1
    assert "sm_70 (Volta) or later" in capsys.readouterr().err
    assert not cache.stored_files()


def test_build_refuses_an_unsafe_cache_until_it_is_trusted(cache_folder, monkeypatch, capsys):
    cache_folder.mkdir()
    cache_folder.chmod(0o777)
    assert main(["build"]) == 1
    assert re.search(r"(?s)other users can write.*TRUST_CACHE=1.*temporary folder", capsys.readouterr().err)
    assert not cache.stored_files()
    monkeypatch.setenv("VCOLLECT_TRUST_CACHE", "1")
    assert main(["build"]) == 0
    assert len(cache.stored_files()) == 2


def test_built_cache_can_be_copied_to_a_read_only_image_with_no_compiler(
    cuda, doctor, cache_folder, tmp_path, monkeypatch
):
    assert main(["build", "--arch", "sm_90"]) == 0
    monkeypatch.setenv("VCOLLECT_CACHE_DIR", str(shutil.copytree(cache_folder, tmp_path / "image")))
    shutil.rmtree(cache_folder)
    remove_compilers(monkeypatch)
    monkeypatch.setattr(os, "open", fail_with(errno.EROFS))
    assert ON_CPU.answer("second") == cuda.answer("second") == 42
    assert doctor()[0] == 0


def test_doctor_reports_a_healthy_machine(cuda, doctor, cache_folder):
    code, rows = doctor()
    assert code == 0
    assert torch.__version__ in rows["torch"]
    assert "g++" in rows["C++"]
    assert re.fullmatch(r"/.*libnvrtc.*, CUDA 1\d\.\d+, for sm_\d+ to sm_\d+", rows["NVRTC"])
    assert rows["driver"] == "none"
    assert rows["cache"].startswith(f"{cache_folder}, 1 kernels")
    assert rows["backend on cpu"] == "cpu (native kernels)"


def test_doctor_gives_the_fix_for_a_missing_compiler(doctor, monkeypatch):
    remove_compilers(monkeypatch)
    code, rows = doctor()
    assert code == 1
    assert re.match(r"PROBLEM: .*install g\+\+", rows["C++"])
    assert rows["NVRTC"].startswith("not needed without a GPU")
    assert "torch (plain and slower), because no C++ compiler" in rows["backend on cpu"]
    monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    assert doctor()[0] == 0


@pytest.mark.parametrize("backend", ["", "native"])
def test_doctor_accepts_a_gpu_machine_without_cxx(cuda, two_gpus, doctor, monkeypatch, backend):
    monkeypatch.setenv("VCOLLECT_BACKEND", backend)
    remove_cxx(monkeypatch)
    code, rows = doctor()
    assert code == 0
    assert (rows["GPU"], rows["driver"]) == ("2 x A10 (sm_86)", "runs CUDA up to 99.1")
    assert rows["backend on cuda:0"] == "cuda (native kernels)"
    for label in ("C++", "backend on cpu"):
        assert re.search(r"(?s)install g\+\+.*only the CPU kernels are affected", rows[label])
    assert "PROBLEM" not in "".join(rows.values())


@pytest.mark.parametrize(
    ("capability", "backend", "whose"),
    [((9, 0), "", "vcollect"), ((9, 0), "torch", "torch"), ((8, 6), "", "torch")],
)
def test_doctor_says_whose_product_the_output_layer_takes(
    cuda, two_gpus, doctor, monkeypatch, capability, backend, whose
):
    monkeypatch.setenv("VCOLLECT_BACKEND", backend)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    remove_cxx(monkeypatch)
    assert doctor()[1]["output layer"].startswith("on sm_{}{}, {}'s product".format(*capability, whose))


def test_doctor_fails_a_gpu_machine_without_nvrtc(two_gpus, doctor, monkeypatch):
    monkeypatch.setattr(nvrtc_search, "_candidates", list)
    code, rows = doctor()
    assert (code, rows["backend on cpu"]) == (1, "cpu (native kernels)")
    assert rows["NVRTC"].startswith("PROBLEM: NVRTC was not found")
    assert "torch (plain and slower), because NVRTC was not found" in rows["backend on cuda:0"]


def test_doctor_gives_the_reason_why_the_driver_refuses_a_kernel(cuda, two_gpus, doctor, monkeypatch):
    def refuse(cubin, name, device):
        raise BuildError("the CUDA driver cannot load it")

    monkeypatch.setattr(selection.driver, "load_function", refuse)
    code, rows = doctor()
    assert code == 1
    assert rows["backend on cuda:0"].endswith("because the CUDA driver cannot load it")


def test_doctor_names_the_least_driver(doctor, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 4))
    code, rows = doctor()
    assert code == 1
    assert re.match(r"PROBLEM: it runs CUDA up to 12\.4, .* need driver 580 or later", rows["driver"])


def test_doctor_accepts_a_cache_without_compilers_only_if_it_is_complete(doctor, monkeypatch):
    def without_compilers():
        with monkeypatch.context() as patch:
            remove_compilers(patch)
            code, rows = doctor()
        return code, rows["backend on cpu"]

    ON_CPU.path()
    code, backend = without_compilers()
    assert code == 1
    assert "only 1 of 2" in backend
    assert "install g++" in backend
    assert main(["build"]) == 0
    assert without_compilers() == (0, "cpu (native kernels)")


def test_doctor_reports_an_unsafe_cache_and_what_runs_in_spite_of_it(doctor, cache_folder, monkeypatch):
    ON_CPU.path()
    cache_folder.chmod(0o777)
    code, rows = doctor()
    assert (code, rows["backend on cpu"]) == (0, "cpu (native kernels)")
    assert re.match(r"(?s)PROBLEM: other users can write.*TRUST_CACHE=1.*temporary folder", rows["cache"])

    remove_compilers(monkeypatch)
    code, rows = doctor()
    assert code == 1
    assert re.search(r"(?s)plain and slower.*install g\+\+.*other users can write", rows["backend on cpu"])


def test_doctor_accepts_a_read_only_cache_only_if_it_is_complete(doctor, monkeypatch):
    def when_read_only():
        with monkeypatch.context() as patch:
            patch.setattr(Path, "write_bytes", fail_with(errno.EROFS))
            return doctor()[1]["cache"]

    ON_CPU.path()
    assert re.match(r"(?s)PROBLEM: .*Read-only file system.*temporary folder", when_read_only())
    assert main(["build"]) == 0
    assert re.fullmatch(r"(?!PROBLEM).*2 kernels.*holds every kernel", when_read_only())
