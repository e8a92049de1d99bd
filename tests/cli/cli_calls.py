"""Call the command in this process."""

import contextlib
import io
import json
from typing import NamedTuple

import pytest

from vcollect._cli import main


class Finished(NamedTuple):
    code: int
    stdout: str
    stderr: str

    def json(self):
        def reject(constant):
            raise ValueError(f"{constant} is not JSON")

        return json.loads(self.stdout, parse_constant=reject)


def vcollect(*argv) -> Finished:
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            code = main([str(word) for word in argv])
        except SystemExit as stop:
            code = stop.code
    return Finished(code, stdout.getvalue(), stderr.getvalue())


def assert_verified(*argv, value=None):
    finished = vcollect("verify", *argv, "--json")
    assert finished.code == 0, finished
    checks = finished.json()["checks"]
    if value is not None:
        assert [float(check["value"]) for check in checks] == pytest.approx(
            [float(value)] * len(checks), rel=1e-5
        )
    return checks


def assert_refused(finished: Finished, *causes: str) -> None:
    """Exit 2, nothing on stdout, and one line on stderr that holds every cause."""
    assert (finished.code, finished.stdout) == (2, "")
    (line,) = finished.stderr.splitlines()
    for cause in causes:
        assert cause in line
