"""Imports run one way, as docs/architecture.md says."""

import ast
import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE, PLUGIN = ROOT / "vcollect", ROOT / "pytest_vcollect"
SHARED = {"_tracing", "_warnings"}
MAY_IMPORT = {
    "_catalog": {"everything"},  # `import vcollect`: it describes the public functions
    "_ops": {"_ranks", "_backend"},
    "_ranks": set(),
    "_backend": {"_build"},
    "_build": set(),
    "_watch": {"virtual"},
    "virtual": set(),
}


def imported_by(file, top="vcollect"):
    """The parts of the package `top` that a file imports."""
    package = file.relative_to(ROOT).parts[:-1]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = package[: len(package) + 1 - level] if level else []
            for alias in node.names:
                path = ".".join(filter(None, [*start, module, alias.name])).split(".")
                if path[0] == top:
                    yield path[1] if path[1:] else "everything"


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    found = {part for file in (PACKAGE / layer).rglob("*.py") for part in imported_by(file)}
    assert layer in found
    assert found <= {layer, *MAY_IMPORT[layer], *SHARED}


def test_launching_ranks_needs_nothing_else_of_vcollect():
    assert not set(imported_by(PACKAGE / "_launch.py"))


def test_the_pytest_plugin_has_no_cycle_and_does_not_use_the_command_line():
    files = list(PLUGIN.glob("*.py"))
    imports = {file.stem: set(imported_by(file, PLUGIN.name)) for file in files}
    assert set(graphlib.TopologicalSorter(imports).static_order()) == imports.keys()
    of_vcollect = {part for file in files for part in imported_by(file)}
    assert "_launch" in of_vcollect
    assert "_cli" not in of_vcollect
