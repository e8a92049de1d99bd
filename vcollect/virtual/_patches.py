"""Keeps a patch that a rank makes, as with ``mock.patch``, from being seen by other ranks or the caller."""

from __future__ import annotations

import contextlib
import operator
import os
import pkgutil
import sys
import threading
from collections.abc import Callable, Hashable, Iterator, MutableMapping
from typing import Any, NamedTuple
from unittest import mock

from . import _torch_internals
from ._scheduler import owning_rank
from ._slot import patched

MISSING: Any = object()
"""The value of an attribute or an entry that does not exist."""

_IS_OPEN = "_vcollect_is_open"


class Location(NamedTuple):
    """Something that can be patched."""

    key: Hashable
    read: Callable[[], Any]
    write: Callable[[Any], object]
    same: Callable[[Any, Any], bool] = operator.is_


class RankPatches:
    """The patches of every rank. Only those of the rank that has the turn are applied."""

    def __init__(self, world_size: int) -> None:
        # Each location with the value beneath the patch while that is applied, and otherwise with the patch.
        self._applied: dict[Hashable, tuple[Location, Any]] = {}
        self._put_away: list[list[tuple[Location, Any]]] = [[] for _ in range(world_size)]

    def track(self, location: Location, beneath: Any) -> None:
        """Make a change to ``location``, whose value was ``beneath``, the running rank's own."""
        self._applied.setdefault(location.key, (location, beneath))

    def put_away(self, rank: int) -> None:
        """Undo the patches that are applied, and keep them for the next turn of ``rank``."""
        while self._applied:
            location, beneath = self._applied.popitem()[1]
            if not location.same(value := location.read(), beneath):
                self._put_away[rank].append((location, value))
                location.write(beneath)

    def apply(self, rank: int) -> None:
        while self._put_away[rank]:
            location, value = self._put_away[rank].pop()
            self.track(location, location.read())
            location.write(value)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Track the patches of ``unittest.mock`` and pytest, and torch's order of attention kernels."""
        of_attribute, of_dict = vars(mock)["_patch"], vars(mock)["_patch_dict"]
        enter, patch_dict, unpatch_dict = of_attribute.__enter__, of_dict._patch_dict, of_dict._unpatch_dict

        def enter_on_rank(patcher: Any) -> Any:
            if owning_rank() is None:
                return enter(patcher)
            self._track_patcher(patcher)
            target, name = patcher.getter(), patcher.attribute
            in_namespace, computed = attribute(target, name), _computed_attribute(target, name)
            before = in_namespace.read(), computed.read()
            new = enter(patcher)
            if in_namespace.read() is MISSING:
                self.track(computed, before[1])
            else:
                self.track(in_namespace, before[0])
            return new

        def patch_dict_on_rank(patcher: Any) -> None:
            if owning_rank() is not None:
                self._track_patcher(patcher)
                self._track_entries(patcher)
            patch_dict(patcher)

        def unpatch_dict_on_rank(patcher: Any) -> None:
            if is_open := vars(patcher).pop(_IS_OPEN, None):
                is_open.clear()
            unpatch_dict(patcher)

        # The order cannot be a slot: torch also sets it itself, once, when any rank first runs attention.
        read_order, write_order = _torch_internals.attention_order()
        order = Location("attention order", read_order, write_order, operator.eq)

        def track_order() -> None:
            if owning_rank() is not None:
                self.track(order, read_order())

        with (
            patched(of_attribute, __enter__=enter_on_rank),
            patched(of_dict, _patch_dict=patch_dict_on_rank, _unpatch_dict=unpatch_dict_on_rank),
            self._watching_monkeypatch(),
            _torch_internals.before_attention_order_is_set(track_order),
        ):
            yield

    def _watching_monkeypatch(self) -> contextlib.AbstractContextManager[None]:
        module: Any = sys.modules.get("_pytest.monkeypatch")
        if module is None:
            return contextlib.nullcontext()
        not_set = vars(module).get("NOTSET") or module.notset

        def tracking(method: Callable[..., None]) -> Callable[..., None]:
            def call(patcher: Any, *args: Any, **kwargs: Any) -> None:
                if owning_rank() is None:
                    method(patcher, *args, **kwargs)
                    return
                # The patcher lists what it has replaced, and the fixture is one object for all ranks.
                attributes, entries = (self._own_list(patcher, name) for name in ("_setattr", "_setitem"))
                known = len(attributes), len(entries)
                method(patcher, *args, **kwargs)
                for owner, name, old in attributes[known[0] :]:
                    location = (attribute if isinstance(owner, type) else _computed_attribute)(owner, name)
                    self.track(location, MISSING if old is not_set else old)
                for table, key, old in entries[known[1] :]:
                    if table is not os.environ:
                        self.track(_entry(table, key), MISSING if old is not_set else old)

            return call

        names = ("setattr", "delattr", "setitem", "delitem")
        return patched(
            module.MonkeyPatch, **{name: tracking(vars(module.MonkeyPatch)[name]) for name in names}
        )

    def _own_list(self, owner: object, name: str) -> list[Any]:
        """Give the running rank its own copy of the list in an attribute."""
        location = attribute(owner, name)
        if location.key not in self._applied:
            self.track(location, location.read())
            location.write(list(location.read()))
        own: list[Any] = location.read()
        return own

    def _track_patcher(self, patcher: Any) -> None:
        # A patcher remembers what it has replaced, and one that decorates a function is entered by all ranks.
        self.track(_whole_table(vars(patcher)), dict(vars(patcher)))
        self._own_list(vars(mock)["_patch"], "_active_patches")  # for ``patch.stopall``

    def _track_entries(self, patcher: Any) -> None:
        table = patcher.in_dict
        if isinstance(table, str):
            table = pkgutil.resolve_name(table)
        if isinstance(table, dict) and table is not sys.modules:
            # The block may change any entry, so the table is the rank's own until the block ends.
            is_open = vars(patcher)[_IS_OPEN] = threading.Event()
            is_open.set()
            whole = _whole_table(table)
            self.track(
                whole._replace(same=lambda a, b: not is_open.is_set() and whole.same(a, b)), whole.read()
            )
        elif table is not os.environ:  # which is each rank's own anyway
            for key in [*patcher.values, *(table if patcher.clear else ())]:
                entry = _entry(table, key)
                self.track(entry, entry.read())


def attribute(owner: object, name: str) -> Location:
    """An attribute in the ``__dict__`` of a module, a class or an object."""

    def read() -> Any:
        return getattr(owner, "__dict__", {}).get(name, MISSING)

    return Location((id(owner), name), read, _attribute_writer(owner, name, read))


def _whole_table(table: dict[Any, Any]) -> Location:
    def write(entries: dict[Any, Any]) -> None:
        table.clear()
        table.update(entries)

    def same(first: dict[Any, Any], second: dict[Any, Any]) -> bool:
        return first.keys() == second.keys() and all(first[key] is second[key] for key in first)

    return Location(id(table), lambda: dict(table), write, same)


def _computed_attribute(owner: object, name: str) -> Location:
    """An attribute that lives elsewhere, such as behind a property or in ``__slots__``."""

    def read() -> Any:
        return getattr(owner, name, MISSING)

    return Location((id(owner), name), read, _attribute_writer(owner, name, read))


def _attribute_writer(owner: object, name: str, read: Callable[[], Any]) -> Callable[[Any], None]:
    def write(value: Any) -> None:
        if value is not MISSING:
            setattr(owner, name, value)
        elif read() is not MISSING:
            delattr(owner, name)

    return write


def _entry(table: MutableMapping[Any, Any], key: Any) -> Location:
    def read() -> Any:
        return table[key] if key in table else MISSING  # noqa: SIM401 (``patch.dict`` asks for no ``get``)

    def write(value: Any) -> None:
        if value is not MISSING:
            table[key] = value
        elif key in table:
            del table[key]

    return Location((id(table), "entry", key), read, write)
