"""Notices when a rank replaces one of torch's functions by plain assignment, as ``init_empty_weights`` does.

Such a patch is the rank's own if each rank is sure to make it for itself. Otherwise a shared module may make
it only once, so all ranks get it. If it then changes again, that guess was wrong, which is reported.
"""

from __future__ import annotations

import inspect
import operator
import sys
from collections.abc import Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
import torch.distributed as dist

from vcollect._warnings import VirtualRankWarning, warn_once

from ._patches import MISSING, RankPatches, attribute

# What libraries are known to patch for the length of a block. Each hand-over pays for looking at them.
_NAMESPACES: dict[str, object] = {
    "torch.Tensor": torch.Tensor,
    "torch.distributed": dist,
    **{
        f"torch.nn.{name}": getattr(torch.nn, name)
        for name in ("Conv2d", "Dropout", "Embedding", "LayerNorm", "Linear", "MultiheadAttention", "RMSNorm")
    },
    "torch.nn.Module": torch.nn.Module,
    "torch.nn.functional": torch.nn.functional,
    "torch.nn.init": torch.nn.init,
    "torch.utils.data.BatchSampler": torch.utils.data.BatchSampler,
    "torch.utils.data.DataLoader": torch.utils.data.DataLoader,
}
# The namespace ``torch`` is too large to be looked at whole.
_FUNCTIONS_OF_TORCH = (
    *("arange", "empty", "full", "ones", "rand", "randn", "tensor", "zeros"),
    *("addmm", "bmm", "cat", "einsum", "matmul", "mm", "softmax", "stack"),
    *("compile", "load", "manual_seed", "save"),
)


class Assignments:
    """Compares the watched attributes with what they were when the process last had no rank's patches."""

    def __init__(self, patches: RankPatches) -> None:
        self._patches = patches
        self._tables = [vars(owner).values() for owner in _NAMESPACES.values()]
        self._functions_of_torch = operator.itemgetter(*_FUNCTIONS_OF_TORCH)
        self._seen = self._glance()
        self._values = _watched_values()
        self._shared: dict[tuple[str, str], tuple[Any, Any]] = {}  # the original, and the first patch
        self._contested: set[tuple[str, str]] = set()

    def sort_out(self, rank: int) -> None:
        """Deal with what ``rank`` has assigned in its turn, once the process has the next one's modules."""
        if self._glance() == self._seen:
            return
        for place, old, new in _changes(self._values, _watched_values()):
            # Torch patches itself as its parts are imported, and its submodules become attributes.
            by_torch = _package_of(new) == "torch" and place not in self._shared
            if by_torch or isinstance(new, ModuleType):
                continue
            if place in self._shared:
                self._contested.add(place)
            elif _made_by_each_rank(new):
                self._patches.track(attribute(_owner(place), place[1]), old)
            elif callable(new):
                self._shared[place] = old, new
        self._patches.put_away(rank)
        self._seen, self._values = self._glance(), _watched_values()

    def undo_contested(self) -> None:
        """Ranks that save and restore a function in turn can leave any version of it behind."""
        for place in self._contested:
            attribute(_owner(place), place[1]).write(self._shared[place][0])

    def report_contested(self) -> None:
        for place in sorted(self._contested):
            code = getattr(self._shared[place][1], "__code__", None)
            warn_once(
                f"{'.'.join(place)} was replaced by assignment and changed again, while all virtual ranks "
                "shared it. Use mock.patch, which is each rank's own, or real ranks: vcollect run --real",
                VirtualRankWarning,
                code and (code.co_filename, code.co_firstlineno),
            )

    def _glance(self) -> list[Any]:
        return [self._functions_of_torch(vars(torch)), *map(tuple, self._tables)]


def _watched_values() -> dict[str, dict[str, Any]]:
    values = {path: vars(owner).copy() for path, owner in _NAMESPACES.items()}
    return values | {"torch": {name: vars(torch)[name] for name in _FUNCTIONS_OF_TORCH}}


def _changes(
    before: dict[str, dict[str, Any]], after: dict[str, dict[str, Any]]
) -> Iterator[tuple[tuple[str, str], Any, Any]]:
    for path, values in before.items():
        for name in values.keys() | after[path].keys():
            old, new = values.get(name, MISSING), after[path].get(name, MISSING)
            if new is not old:
                yield (path, name), old, new


def _owner(place: tuple[str, str]) -> object:
    return _NAMESPACES.get(place[0], torch)


def _package_of(value: object) -> str:
    module = value.__globals__ if type(value) is FunctionType else {}
    return str(module.get("__name__")).partition(".")[0]


def _made_by_each_rank(value: object) -> bool:
    """Whether ``value`` is from a context manager, or from a module of which each rank has its own copy."""
    if not isinstance(value, FunctionType):
        return False
    module = value.__globals__
    if getattr(sys.modules.get(module.get("__name__", "")), "__dict__", None) is not module:
        return True
    return any(value.__code__ in _nested_code(code) for code in _generators_of(module))


def _generators_of(module: dict[str, Any]) -> Iterator[CodeType]:
    """The generator functions of a module and of its classes, also those behind decorators."""
    classes = [value for value in module.values() if issubclass(type(value), type)]
    for namespace in (module, *map(vars, classes)):
        for value in list(namespace.values()):
            function = (
                inspect.unwrap(value) if type(value) in (FunctionType, staticmethod, classmethod) else None
            )
            if inspect.isgeneratorfunction(function):
                yield function.__code__


def _nested_code(code: CodeType) -> Iterator[CodeType]:
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield constant
            yield from _nested_code(constant)
