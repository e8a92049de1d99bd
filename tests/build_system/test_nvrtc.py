"""Which NVRTC is chosen, what is said when none will do, and what it reports of a kernel."""

import sys
from pathlib import Path

import pytest
import torch
from stand_in import SPILLING_SOURCE

from vcollect._build import BuildError, MissingToolError, Target, Unit, driver, nvrtc_search, resource_usage
from vcollect._build.nvrtc_search import find_nvrtc

SM_90 = Target("sm_90")
WHEEL_12, WHEEL_13 = "site/nvidia/cuda_nvrtc/lib", "site/nvidia/cu13/lib"


@pytest.fixture
def install(monkeypatch, tmp_path):
    """Hide the machine's CUDA, and give a function that puts an imitation NVRTC under tmp_path."""

    class Imitation:
        """Reads its release from its file. The folder "system" stands for the loader's search path."""

        def __init__(self, file):
            self.path = tmp_path / "system" / file
            self.release = self.path.read_text()
            if not self.release:
                raise OSError("file too short")
            self.version = tuple(map(int, self.release.split(".")))
            numbers = (60, 70, 75, 90) if self.version[0] == 12 else (75, 90, 100)
            self.targets = [Target(f"sm_{number}") for number in numbers]

    monkeypatch.setattr(nvrtc_search, "Nvrtc", Imitation)
    monkeypatch.setattr(nvrtc_search, "_TOOLKIT_PREFIX", tmp_path / "local")
    monkeypatch.setattr(driver, "cuda_version", lambda: None)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "site/torch/__init__.py"))
    monkeypatch.setattr(sys, "path", [str(tmp_path / "site")])
    monkeypatch.setattr(sys, "prefix", str(tmp_path / "conda"))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path / "conda"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "home"))

    def install(folder, release):
        path = Path(tmp_path, folder, f"libnvrtc.so.{release[:2]}")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(release)
        find_nvrtc.cache_clear()
        return path

    return install


@pytest.mark.parametrize(("release", "wheel"), [("12.8", WHEEL_12), ("13.0", WHEEL_13)])
def test_each_place_comes_before_the_last(install, monkeypatch, release, wheel):
    monkeypatch.setattr(torch.version, "cuda", release)
    for folder in ("local/cuda/lib64", "system", "home/lib64", "conda/lib", wheel, "site/torch/lib"):
        path = install(folder, release)
        assert find_nvrtc(SM_90).path == path


@pytest.mark.parametrize(("release", "other"), [("12.8", "13.0"), ("13.0", "12.8")])
def test_torchs_major_version_is_preferred_wherever_it_is(install, monkeypatch, release, other):
    monkeypatch.setattr(torch.version, "cuda", release)
    install("conda/lib", other)
    install("local/cuda/lib64", release)
    assert find_nvrtc(SM_90).release == release


@pytest.mark.parametrize("variable", ["CUDA_HOME", "CUDA_PATH"])
def test_cpu_torch_takes_the_extra_unless_a_toolkit_is_named(install, monkeypatch, tmp_path, variable):
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.delenv("CUDA_HOME")
    monkeypatch.setenv(variable, str(tmp_path / "named"))
    for folder, release in ((WHEEL_13, "13.0"), ("named/lib64", "12.8")):
        path = install(folder, release)
        assert find_nvrtc(SM_90).path == path


def test_nvrtc_that_is_too_new_for_the_driver_is_passed_over(install, monkeypatch):
    monkeypatch.setattr(driver, "cuda_version", lambda: (12, 2))
    install(WHEEL_13, "13.0")
    with pytest.raises(MissingToolError, match=r"NVRTC 13\.0 .* needs driver 580 or later"):
        find_nvrtc(SM_90)
    install("home/lib64", "12.8")  # a later minor version is no obstacle
    assert find_nvrtc(SM_90).release == "12.8"


def test_nvrtc_that_does_not_load_is_passed_over(install):
    install(WHEEL_13, "13.0").write_text("")
    with pytest.raises(MissingToolError, match=r"libnvrtc\.so\.13 does not load \(file too short\)"):
        find_nvrtc(SM_90)
    path = install("system", "13.0")
    assert find_nvrtc(SM_90).path == path


@pytest.mark.parametrize(
    ("release", "arch", "least"),
    [
        ("12.6", "sm_60", r"need a GPU of sm_70 \(Volta\) or later"),
        ("13.0", "sm_70", "needs a GPU of sm_75 or later, so sm_70 needs NVRTC 12"),
        ("12.6", "sm_100", r"does not know sm_100, which needs NVRTC 12\.8 or later"),
        ("13.0", "sm_990", "does not know sm_990, only sm_75, sm_90, sm_100"),
    ],
)
def test_unsupported_gpu_is_told_the_least_that_is_needed(install, release, arch, least):
    install("system", release)
    with pytest.raises(MissingToolError, match=least):
        find_nvrtc(Target(arch))


def test_missing_nvrtc_names_the_ways_to_get_it(install):
    with pytest.raises(MissingToolError, match=r"CUDA build of torch.*`cuda` extra.*CUDA_HOME"):
        find_nvrtc(SM_90)


def test_report_gives_registers_spills_and_shared_memory(cuda):
    small = resource_usage(*cuda.job())
    assert 0 < small.registers < 32
    assert (small.spills, small.stack_bytes, small.shared_bytes) == (False, 0, 0)
    cramped = resource_usage(Unit("cramped", SPILLING_SOURCE), SM_90)
    assert (cramped.spills, cramped.registers, cramped.shared_bytes) == (True, 32, 64)
    assert min(cramped.stack_bytes, cramped.spill_store_bytes, cramped.spill_load_bytes) >= 32 * 4


def test_report_on_a_unit_without_a_kernel_is_an_error(cuda):
    with pytest.raises(BuildError, match="no kernel"):
        resource_usage(Unit("empty", ""), SM_90)


def test_product_and_sum_are_not_contracted(cuda):
    def machine_code(expression):
        source = f'extern "C" __global__ void kernel(float* x) {{ x[0] = {expression}; }}'
        return find_nvrtc(SM_90).compile(Unit("same", source), SM_90).cubin

    assert machine_code("x[1] * x[2] + x[3]") == machine_code("__fadd_rn(__fmul_rn(x[1], x[2]), x[3])")
