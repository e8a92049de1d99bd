"""For tests that need a library which vcollect does not depend on."""

import importlib.util
import os

import pytest


def require(*modules: str) -> None:
    """Skips the test if a module is missing, or fails it if VCOLLECT_TEST_REQUIRE lists that module."""
    missing = [module for module in modules if importlib.util.find_spec(module) is None]
    if required := set(missing) & set(os.environ.get("VCOLLECT_TEST_REQUIRE", "").split(",")):
        pytest.fail(f"VCOLLECT_TEST_REQUIRE lists {', '.join(sorted(required))}, which is not installed")
    if missing:
        pytest.skip(f"needs {', '.join(missing)}")
