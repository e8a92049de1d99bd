"""Installs small packages that stand for libraries which the tests do not name."""

import importlib
import sys
import textwrap

import pytest

PRELUDE = "import functools, os, torch, torch.distributed as dist\n"


class Site:
    """A folder of installed packages on `sys.path`. Their names have to start with "toy"."""

    def __init__(self, folder):
        self.folder = folder

    def install(self, name, source="", *, requires=("torch",), prelude=PRELUDE, **submodules):
        (package := self.folder / name).mkdir()
        for module, text in {"__init__": source, **submodules}.items():
            (package / f"{module}.py").write_text(prelude + textwrap.dedent(text))
        (metadata := self.folder / f"{name}-1.0.dist-info").mkdir()
        lines = [f"Name: {name}", *(f"Requires-Dist: {requirement}" for requirement in requires)]
        (metadata / "METADATA").write_text("\n".join(lines))
        (metadata / "RECORD").write_text(f"{name}/__init__.py,,\n")
        importlib.invalidate_caches()

    def load(self, name, *arguments, **options):
        """Install a package and import it, as a caller does before a run."""
        self.install(name, *arguments, **options)
        return importlib.import_module(name)


@pytest.fixture
def site(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.chdir(tmp_path)
    yield Site(folder)
    for name in [name for name in sys.modules if name.startswith("toy")]:
        del sys.modules[name]
