"""Imports run one way, as docs/architecture.md says."""

import ast
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parents[1] / "vcollect"
SHARED = {"_tracing", "_warnings"}
MAY_IMPORT = {"_ops": {"_ranks", "_backend"}, "_ranks": set(), "_backend": set(), "virtual": set()}


def imported_by(file):
    """The parts of vcollect that a file imports."""
    package = ["vcollect", *file.relative_to(PACKAGE).parts[:-1]]
    for node in ast.walk(ast.parse(file.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None)
            start = package[: len(package) + 1 - level] if level else []
            for alias in node.names:
                path = ".".join(filter(None, [*start, module, alias.name])).split(".")
                if path[0] == "vcollect":
                    yield path[1] if path[1:] else "everything"


@pytest.mark.parametrize("layer", MAY_IMPORT)
def test_a_layer_imports_only_those_below_it(layer):
    found = {part for file in (PACKAGE / layer).rglob("*.py") for part in imported_by(file)}
    assert layer in found
    assert found <= {layer, *MAY_IMPORT[layer], *SHARED}
