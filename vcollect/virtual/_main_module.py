"""Runs a program as ``__main__``, which it stays for its threads and exit handlers, unlike under `runpy`."""

from __future__ import annotations

import pkgutil
import runpy
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any


def run_as_main(program: str, *, is_module: bool) -> None:
    """``program`` is the name of a module, or the absolute path of a file, a folder or a zip file."""
    sys.modules.pop("__main__", None)
    main = ModuleType("__main__")
    is_archive = not is_module and pkgutil.get_importer(program) is not None
    if is_archive:
        sys.path.insert(0, program)
    else:  # the packages around a module are imported first, and may look for it
        sys.modules["__main__"] = main
    if is_module or is_archive:
        spec, code = _find(program if is_module else "__main__")
        vars(main).update(__spec__=spec, __loader__=spec.loader, __package__=spec.parent)
        vars(main).update(__file__=spec.origin, __cached__=spec.cached)
    else:
        code = _read(program)
        vars(main).update(__file__=program, __cached__=None)
    sys.modules["__main__"] = main
    sys.argv[0] = vars(main)["__file__"] if is_module else program
    exec(code, vars(main))


def _find(module: str) -> tuple[ModuleSpec, CodeType]:
    """As ``python -m`` does. There is no public function for it, so pdb and trace use this one too."""
    _, spec, code = vars(runpy)["_get_module_details"](module)
    return spec, code


def _read(path: str) -> CodeType:
    with Path(path).open("rb") as file:
        compiled: Any = pkgutil.read_code(file)
    return compiled or compile(Path(path).read_bytes(), path, "exec", dont_inherit=True)
