"""The pytest plugin of vcollect: ``@pytest.mark.ranks(2, 4)`` and ``--real-ranks``.

pytest loads it in every project, so it lies outside the ``vcollect`` package, and imports torch only to run
a marked test. A real rank imports it before pytest starts, hence PYTEST_DONT_REWRITE.
"""

import sys

import pytest

from pytest_vcollect import _mark, _real, _schedules, _virtual

__all__: list[str] = []


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("vcollect").addoption
    add("--real-ranks", action="store_true", help="run the tests marked `ranks` in real processes")
    add("--rank-schedules", metavar="N", type=int, help="run each marked test under the schedules 0 to N-1")
    add("--rank-schedule", metavar="SEED", type=int, help="run the marked tests under this one schedule")


def pytest_configure(config: pytest.Config) -> None:
    _schedules.check_options(config)
    config.addinivalue_line("markers", _mark.HELP)
    config.pluginmanager.register(_real.Runner() if config.option.real_ranks else _virtual, _mark.RUNNER)


@pytest.hookimpl(trylast=True)  # so that the number of ranks ends the test's id
def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    _schedules.parametrize(metafunc)
    _mark.parametrize(metafunc)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    """vcollect warns once for each line. Each test starts afresh, so that their order does not matter."""
    if record := sys.modules.get("vcollect._warnings"):
        record.forget()
