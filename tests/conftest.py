import os

import pytest
import torch
from fallbacks import forbid_plain_torch

pytest.register_assert_rewrite("harness")

# Inductor's own CPU code is not under test, and without vectors it compiles in two thirds of the time.
os.environ.setdefault("TORCHINDUCTOR_VEC_ISA_OK", "0")

if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)  # the workers fill the cores already


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def native_only(monkeypatch):
    """Fails the test if the plain-torch backend runs, for whatever reason."""
    monkeypatch.setenv("VCOLLECT_BACKEND", "native")
    forbid_plain_torch(monkeypatch)


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native_only")
    else:
        monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    return request.param
