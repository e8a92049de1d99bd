import os

import pytest
import torch

from vcollect._backend import plain
from vcollect._backend.plain import picks as plain_picks
from vcollect._tracing import needs_dispatcher

pytest.register_assert_rewrite("harness")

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
    monkeypatch.setattr(plain, "run", lambda *_: pytest.fail("the plain-torch backend ran"))
    for name in ("gather", "scatter"):
        monkeypatch.setattr(plain_picks, name, _only_for_tracers(getattr(plain_picks, name)))


def _only_for_tracers(twin):
    def guarded(*arguments):
        assert needs_dispatcher(arguments) or not arguments[1].numel(), "the plain-torch backend ran"
        return twin(*arguments)

    return guarded


@pytest.fixture(params=["native", "torch"])
def backend(request, monkeypatch):
    if request.param == "native":
        request.getfixturevalue("native_only")
    else:
        monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    return request.param
