"""Reads and writes the mutable objects that hold a package's state, each as if it were a dictionary."""

from __future__ import annotations

import collections
import contextlib
import itertools
import operator
from collections.abc import Iterable, Iterator
from types import CellType, MemberDescriptorType
from typing import Any

# Maps a key to its new value, or to ABSENT if the key has been removed.
Changes = dict[Any, Any]
ABSENT = object()

_BATCH_SIZE = 100
_SMALLEST_CATALOGUE = 256


class Container:
    """A dictionary, such as the namespace of a module or an object. The subclasses are for the other kinds.

    Attributes:
        baseline: The contents that every rank starts with, and that the caller gets back.
        is_catalogue: Whether this is a long table of names, such as transformers has of its models. Those are
            most of what a package holds, so they are only watched for entries that come or go.
    """

    def __init__(self, storage: Any) -> None:
        self.storage = storage
        self.baseline = self.read()
        self.is_catalogue = len(self.baseline) >= _SMALLEST_CATALOGUE and all(
            type(key) is str and _is_names(value) for key, value in self.baseline.items()
        )

    def read(self) -> dict[Any, Any]:
        return dict(dict.items(self.storage))  # a subclass can compute its items

    def views(self) -> tuple[Iterable[Any], ...]:
        """Iterables that give the present contents each time, faster than `read`."""
        return dict.keys(self.storage), dict.values(self.storage)

    def changes(self) -> Changes:
        now, baseline = self.read(), self.baseline
        changed = {key: value for key, value in now.items() if baseline.get(key, ABSENT) is not value}
        return changed | dict.fromkeys(baseline.keys() - now.keys(), ABSENT)

    def apply(self, changes: Changes) -> None:
        for key, value in changes.items():
            self._set(key, value)

    def revert(self, changes: Changes) -> None:
        self.apply({key: self.baseline.get(key, ABSENT) for key in changes})

    def add_to_baseline(self, changes: Changes) -> None:
        self.baseline = {key: item for key, item in (self.baseline | changes).items() if item is not ABSENT}

    def _set(self, key: Any, value: Any) -> None:
        plain: Any = collections.OrderedDict if isinstance(self.storage, collections.OrderedDict) else dict
        if value is not ABSENT:
            plain.__setitem__(self.storage, key, value)
        elif plain.__contains__(self.storage, key):
            plain.__delitem__(self.storage, key)


def _is_names(value: Any) -> bool:
    if type(value) is dict:
        return all(map(_is_names, value.values()))
    if type(value) in (list, tuple, set, frozenset):
        return all(map(_is_names, value))
    return value is None or type(value) is str


class _Class(Container):
    def read(self) -> dict[Any, Any]:
        return dict(vars(self.storage))

    def views(self) -> tuple[Iterable[Any], ...]:
        return (vars(self.storage).values(),)

    def _set(self, key: Any, value: Any) -> None:
        if value is not ABSENT:
            type.__setattr__(self.storage, key, value)
        elif key in vars(self.storage):
            type.__delattr__(self.storage, key)


class _Sequence(Container):
    def read(self) -> dict[Any, Any]:
        return dict(enumerate(self.storage))

    def views(self) -> tuple[Iterable[Any], ...]:
        return (self.storage,)

    def apply(self, changes: Changes) -> None:
        items = self.read() | changes
        self.storage.clear()
        self.storage.extend(items[index] for index in sorted(items) if items[index] is not ABSENT)


class _Set(Container):
    def read(self) -> dict[Any, Any]:
        return dict.fromkeys(self.storage)

    def views(self) -> tuple[Iterable[Any], ...]:
        return (self.storage,)

    def _set(self, key: Any, value: Any) -> None:
        (self.storage.discard if value is ABSENT else self.storage.add)(key)


class _Fields(Container):
    """The variable in a cell of a closure, or the ``__slots__`` of an object. The keys are descriptors."""

    def __init__(self, storage: Any) -> None:
        if type(storage) is CellType:
            self._fields = [vars(CellType)["cell_contents"]]
        else:
            members = (member for cls in type(storage).__mro__ for member in vars(cls).values())
            self._fields = [member for member in members if type(member) is MemberDescriptorType]
        super().__init__(storage)

    def read(self) -> dict[Any, Any]:
        values = {}
        for field in self._fields:
            try:  # noqa: SIM105 (``suppress`` would slow every hand-over)
                values[field] = field.__get__(self.storage)
            except (AttributeError, ValueError):  # it is empty
                pass
        return values

    def views(self) -> tuple[Iterable[Any], ...]:
        return (self,)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read().values())

    def _set(self, key: Any, value: Any) -> None:
        if value is ABSENT:
            with contextlib.suppress(AttributeError):
                key.__delete__(self.storage)
        else:
            key.__set__(self.storage, value)


_KINDS = {dict: Container, type: _Class, list: _Sequence, collections.deque: _Sequence, set: _Set}


def container_for(value: Any) -> Container:
    """``value`` is a dictionary, a class, a list, a deque, a set, a cell or an object with slots."""
    return next((made for kind, made in _KINDS.items() if issubclass(type(value), kind)), _Fields)(value)


class _Batch:
    """Containers that have not changed so far. They are checked together, in one fast pass."""

    def __init__(self, containers: list[Container]) -> None:
        self.containers = containers
        self._catalogues = [each.storage for each in containers if each.is_catalogue]
        self._views = [view for each in containers if not each.is_catalogue for view in each.views()]
        self._views.append([object()])  # marks the end, so that a change of length is a difference too
        self._lengths = list(map(len, self._catalogues))
        self._contents = list(itertools.chain.from_iterable(self._views))

    def has_changed(self) -> bool:
        contents = itertools.chain.from_iterable(self._views)
        return (
            any(map(operator.is_not, contents, self._contents))
            or list(map(len, self._catalogues)) != self._lengths
        )


class Containers:
    """Many containers, of which few ever change."""

    def __init__(self) -> None:
        self._changed: list[Container] = []
        self._batches: list[_Batch] = []
        self._catalogues: list[Container] = []

    def extend(self, containers: list[Container]) -> None:
        self._catalogues += (each for each in containers if each.is_catalogue)
        starts = range(0, len(containers), _BATCH_SIZE)
        self._batches += (_Batch(containers[start : start + _BATCH_SIZE]) for start in starts)

    def changes(self) -> dict[Container, Changes]:
        for index, batch in enumerate(self._batches):
            if batch.has_changed():
                unchanged: list[Container] = []
                for container in batch.containers:
                    # There is no telling which rank has overwritten an entry of a catalogue.
                    is_left = container.is_catalogue and len(container.storage) == len(container.baseline)
                    (unchanged if is_left or not container.changes() else self._changed).append(container)
                self._batches[index] = _Batch(unchanged)
        return {container: changes for container in self._changed if (changes := container.changes())}

    def overwritten(self) -> dict[Container, Changes]:
        """The changes to catalogues that `changes` leaves out. This is too slow for every hand-over."""
        unswapped = (each for each in self._catalogues if each not in self._changed)
        return {each: each.changes() for each in unswapped if each.read() != each.baseline}
