"""Which ninja, C++ compiler and nvcc are chosen."""

import shutil
import sys

import pytest
import torch
from stand_in import CPU, GXX, REQUEST, write_program

from vcollect._backend import build, toolchain
from vcollect._backend.target import Target

SM_90 = Target("sm_90")


@pytest.fixture
def install_nvcc(monkeypatch, tmp_path):
    """Hide the machine's CUDA, and give a function that puts an imitation nvcc under tmp_path."""
    monkeypatch.setenv("CXX", GXX)
    monkeypatch.setenv("PATH", str(tmp_path / "path" / "bin"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(toolchain, "_TOOLKIT_PREFIX", tmp_path / "local")
    monkeypatch.setattr(toolchain, "driver_cuda_major", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    for variable in ("CUDA_HOME", "CUDA_PATH"):
        monkeypatch.delenv(variable, raising=False)

    def install(home, release, codes="sm_80 sm_90"):
        body = f'if [ "$1" = --version ]; then echo "release {release}, V1"; else echo {codes}; fi'
        return str(write_program(tmp_path / home / "bin" / "nvcc", body))

    return install


@pytest.mark.parametrize("home", ["path", "site/nvidia/cu13", "local/cuda-13.0"])
def test_nvcc_of_torchs_cuda_is_preferred_wherever_it_is(install_nvcc, home):
    install_nvcc("site/nvidia/cu12", "12.8")
    nvcc = install_nvcc(home, "13.0")
    assert toolchain.find_compiler(SM_90).command[0] == nvcc


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_cuda_home_wins(install_nvcc, monkeypatch, tmp_path, variable):
    install_nvcc("path", "13.0")
    nvcc = install_nvcc("chosen", "12.8")
    monkeypatch.setenv(variable, str(tmp_path / "chosen"))
    assert toolchain.find_compiler(SM_90).command[0] == nvcc


def test_the_extra_comes_before_path_and_path_before_installed_toolkits(install_nvcc):
    for home in ("local/cuda", "path", "site/nvidia/cu12"):
        nvcc = install_nvcc(home, "12.8")  # none has torch's major version
        assert toolchain.find_compiler(SM_90).command[0] == nvcc


def test_nvcc_that_is_too_new_for_the_driver_is_refused(install_nvcc, monkeypatch):
    monkeypatch.setattr(toolchain, "driver_cuda_major", lambda: 12)
    install_nvcc("path", "13.0")
    with pytest.raises(build.MissingToolError, match="driver stops at CUDA 12"):
        toolchain.find_compiler(SM_90)
    nvcc = install_nvcc("local/cuda", "12.8")
    assert toolchain.find_compiler(SM_90).command[0] == nvcc


def test_nvcc_must_know_the_gpu(install_nvcc):
    install_nvcc("path", "13.0")
    with pytest.raises(build.MissingToolError, match="does not know sm_70"):
        toolchain.find_compiler(Target("sm_70"))


def test_missing_nvcc_names_the_extra(install_nvcc):
    with pytest.raises(build.MissingToolError, match="`cuda` extra"):
        toolchain.find_compiler(SM_90)


def test_nvcc_gets_the_host_compiler_without_launcher_or_flags(install_nvcc, monkeypatch, tmp_path):
    install_nvcc("path", "13.0")
    write_program(tmp_path / "path" / "bin" / "ccache", 'exec "$@"')
    monkeypatch.setenv("CXX", f"ccache {GXX} -g")
    assert toolchain.find_compiler(SM_90).command[1:] == ("-ccbin", GXX)


def test_cudahostcxx_chooses_the_compiler_for_nvcc_alone(install_nvcc, monkeypatch, tmp_path):
    install_nvcc("path", "13.0")
    for_cpu = toolchain.fingerprint(Target.of(CPU))
    older = str(write_program(tmp_path / "g++-11", ""))
    monkeypatch.setenv("CUDAHOSTCXX", older)
    assert toolchain.find_compiler(SM_90).command[1:] == ("-ccbin", older)
    assert toolchain.fingerprint(Target.of(CPU)) == for_cpu


def test_upgraded_nvcc_changes_the_fingerprint(install_nvcc):
    install_nvcc("path", "13.0")
    before = toolchain.fingerprint(SM_90)
    install_nvcc("path", "13.2", "sm_80 sm_90 sm_100")
    assert toolchain.fingerprint(SM_90) != before


def test_without_cxx_gxx_comes_first_and_clang_last(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    for name in ("clang++", "c++", "g++"):
        program = write_program(tmp_path / name, "echo 1.0")
        assert toolchain.find_compiler(Target.of(CPU)).command[0] == str(program)


def test_cxx_may_have_a_launcher_and_flags(monkeypatch, tmp_path):
    log = tmp_path / "log"
    launcher = write_program(tmp_path / "ccache", f'echo "$@" >> "{log}"\nexec "$@"')
    monkeypatch.setenv("CXX", f"{launcher} g++ -g")
    assert build.load(*REQUEST).answer() == 42
    (compilation,) = (line for line in log.read_text().splitlines() if "VC_KERNEL" in line)
    assert compilation.startswith("g++ -g ")


def test_openmp_is_used_only_where_the_compiler_has_it(monkeypatch, tmp_path):
    assert "-fopenmp" in toolchain.find_compiler(Target.of(CPU)).command
    body = f'case "$*" in *-fopenmp*) exit 1;; esac\nexec "{GXX}" "$@"'
    monkeypatch.setenv("CXX", str(write_program(tmp_path / "c++", body)))
    assert "no OpenMP" in toolchain.find_compiler(Target.of(CPU)).caveat
    assert build.load(*REQUEST).answer() == 42


@pytest.mark.parametrize(
    ("command", "cause"),
    [("no-such-compiler", "names no program"), ("false", "cannot build"), ("g++ '", "not a command")],
)
def test_bad_cxx_is_a_missing_tool(monkeypatch, command, cause):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(build.MissingToolError, match=cause):
        build.load(*REQUEST)


def test_ninja_comes_from_its_package_or_from_path(monkeypatch, tmp_path):
    pytest.importorskip("ninja")
    monkeypatch.setenv("PATH", str(tmp_path))
    assert shutil.which(toolchain.find_ninja())
    monkeypatch.setitem(sys.modules, "ninja", None)
    with pytest.raises(build.MissingToolError, match="pip install ninja"):
        toolchain.find_ninja()
    on_path = write_program(tmp_path / "ninja", "")
    assert toolchain.find_ninja() == str(on_path)
