"""The CPU kernels for the x86 levels below this machine's, whose arithmetic differs."""

import sys

import pytest
import torch
from real_ranks import TESTS, run_launcher

LEVELS = {"DEFAULT": "x86-64", "AVX2": "x86-64-v3", "AVX512": "x86-64-v4"}  # by torch's name, lowest first
CHOSEN = [TESTS / "ops" / "test_logsumexp.py", "-m", "not gpu", "-k", "infinities or long_sums"]


@pytest.mark.parametrize("capability", ["DEFAULT", "AVX2"])
def test_a_lower_level_is_as_accurate(capability, tmp_path):
    own, order = torch.backends.cpu.get_cpu_capability(), list(LEVELS)
    if own not in order[order.index(capability) + 1 :]:
        pytest.skip(f"{capability} is not below this CPU's {own}")
    choices = {
        "ATEN_CPU_CAPABILITY": capability.lower(),
        "VCOLLECT_BACKEND": "native",
        "VCOLLECT_CACHE_DIR": str(tmp_path),
    }
    finished = run_launcher([sys.executable, "-m", "pytest", "-q", *CHOSEN], env=choices)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    built = {library.parents[1].name for library in tmp_path.rglob("*.so")}
    assert built == {LEVELS[capability]}
