"""Makes the plain-torch backend fail a test.

This is not in conftest.py: torch.compile finds a traced function's globals by the name of its module, and
several modules have that name.
"""

import pytest

from vcollect._backend import plain
from vcollect._backend.plain import picks
from vcollect._tracing import needs_dispatcher


def forbid_plain_torch(monkeypatch):
    monkeypatch.setattr(plain, "run", lambda *_: pytest.fail("the plain-torch backend ran"))
    for name in ("gather", "scatter"):
        monkeypatch.setattr(picks, name, _only_for_tracers(getattr(picks, name)))


def _only_for_tracers(twin):
    def guarded(*arguments):
        assert needs_dispatcher(arguments) or not arguments[1].numel(), "the plain-torch backend ran"
        return twin(*arguments)

    return guarded
