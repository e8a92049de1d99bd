"""The settings of the property tests: the same examples on every run, and no files left behind."""

import atexit
import shutil
import tempfile

import hypothesis
from hypothesis import HealthCheck
from hypothesis.configuration import set_hypothesis_home_dir

# Even with no database of examples, hypothesis keeps caches, by default in the working directory.
_home = tempfile.mkdtemp(prefix="vcollect-hypothesis-")
atexit.register(shutil.rmtree, _home, ignore_errors=True)
set_hypothesis_home_dir(_home)


def seeded(examples):
    """A decorator for a test of that many examples. They share the test's fixtures."""
    return hypothesis.settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
    )
