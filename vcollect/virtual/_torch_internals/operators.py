"""Gives each rank its own custom operators, although a process has only one dispatcher.

Ranks that define an operator with the same schema share the definition. What is registered as a kernel is a
function that looks up the kernel of the calling rank. Both go into libraries of this module, and last for as
long as the library that the rank has used.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from types import FrameType
from typing import Any

import torch

from vcollect._warnings import VirtualRankWarning, warn_once

from .identity import Identity, this_thread
from .names import private

# The modules between a program and the methods of ``Library``.
_PLUMBING = ("torch.library", "torch._library", "torch._custom_op", "functools", "contextlib", __package__)
# A registration by these is the same for all ranks, and they make it only once.
_REGISTER_FOR_ALL = ("torch", "vcollect")

# What a rank can register for an operator, besides a kernel for each dispatch key.
_DEFINITION, _FAKE = "definition", "fake"


class _Holder(torch.library.Library):
    """A library that holds a registration for ranks. The patches leave it alone."""

    def __init__(self, namespace: str) -> None:
        super().__init__(namespace, "FRAGMENT")
        self._ended = threading.Event()
        _when_destroyed(self, self._ended.set)

    def release(self) -> None:
        if not self._ended.is_set():  # at exit, torch destroys all libraries itself
            self._destroy()


@dataclass(eq=False)
class _Registration:
    """A definition or a kernel that one rank has registered."""

    identity: Identity
    module: dict[str, Any] | None  # the globals of the module that the rank was importing, if any
    place: _Place
    holder: Any
    kernel: Any = None

    def is_from_loaded_module(self) -> bool:
        """Whether whoever runs now has the very module whose import made this registration."""
        loaded = self.module and sys.modules.get(self.module["__name__"])
        return self.module is not None and getattr(loaded, "__dict__", None) is self.module

    def applies(self) -> bool:
        own = self.identity is this_thread.identity
        return own or self.identity.run_is_over() or self.is_from_loaded_module()

    def release(self) -> None:
        if self in self.place.registrations:
            self.place.registrations.remove(self)
            if self.holder and all(other.holder is not self.holder for other in self.place.registrations):
                self.holder.release()


@dataclass
class _Place:
    """The registrations of all ranks for one dispatch key of an operator, or its definitions."""

    registrations: list[_Registration] = field(default_factory=list)
    beneath: Any = None  # the kernel that ran before a rank registered one

    def own(self) -> _Registration | None:
        return next((each for each in reversed(self.registrations) if each.applies()), None)


# By the operator's name, and a dispatch key, `_DEFINITION` or `_FAKE`. It outlives a run, as operators can.
_places: dict[tuple[str, str], _Place] = {}


class RankOperators:
    """The replacements of torch's functions for one run. `close` ends it."""

    def __init__(self) -> None:
        self._made: list[_Registration] = []
        self._ranks_by_place: dict[int, set[int]] = {}
        self._custom_ops: dict[tuple[int, str], Any] = {}
        self._callers_custom_ops: dict[str, Any] = {}

    def patches(self) -> Iterator[tuple[Any, str, Callable[..., Any]]]:
        library = torch.library.Library
        yield library, "__init__", _for_programs(_open_library)
        yield library, "define", _for_programs(self._define)
        yield library, "impl", _for_programs(self._impl)
        yield library, "_register_fake", _for_programs(self._register_fake)
        yield private._library.custom_ops.CustomOpDef, "__init__", _for_programs(self._custom_op)
        yield torch.library, "_maybe_get_opdef", self._find_custom_op

    def close(self) -> None:
        """Remove what the caller would register anew, like each rank. What one rank made for all stays."""
        ended = [each for each in self._made if self._is_ranks_own(each)]
        for registration in reversed(ended):
            registration.release()
        tables = private._library.custom_ops
        for (serial, name), op in self._custom_ops.items():
            definitions = _place(name, _DEFINITION).registrations
            if all(each.identity.serial != serial for each in definitions):
                op._lib._destroy()
                if tables.OPDEF_TO_LIB.get(name) is op._lib:
                    del tables.OPDEF_TO_LIB[name]
                    tables.OPDEFS.pop(name, None)
        for name, op in self._callers_custom_ops.items():
            tables.OPDEFS[name], tables.OPDEF_TO_LIB[name] = op, op._lib

    def _is_ranks_own(self, registration: _Registration) -> bool:
        if registration.module is not None:
            return not registration.is_from_loaded_module()
        return len(self._ranks_by_place[id(registration.place)]) > 1

    def _add(self, library: Any, identity: Identity, place: _Place, holder: Any, kernel: Any = None) -> None:
        registration = _Registration(identity, _module_being_imported(), place, holder, kernel)
        place.registrations.append(registration)
        self._made.append(registration)
        self._ranks_by_place.setdefault(id(place), set()).add(identity.rank)
        _when_destroyed(library, registration.release)

    def _define(
        self, identity: Identity, original: Any, library: Any, schema: str, *args: Any, **kwargs: Any
    ) -> Any:
        name = _qualified(library, schema.partition("(")[0].strip())
        place, defined = _place(name, _DEFINITION), _schema_of(name)
        # The caller's definition is this rank's too, unless the rank imports its own copy of the same module.
        by_other_ranks = bool(place.registrations) and not _registered_by(identity, place)
        by_original_module = not place.registrations and _module_being_imported() is not None
        holder: _Holder | None
        if defined is None or not (by_other_ranks or by_original_module):
            holder = _Holder(library.ns)
            result = original(holder, schema, *args, **kwargs)  # torch refuses a second definition
        else:
            wanted = private._C.parse_schema(_qualified(library, schema.strip()))
            if str(wanted) != str(defined):
                raise RuntimeError(
                    f"virtual rank {identity.rank} defines the operator {wanted}, but this process already "
                    f"has {defined}. Give the two different names, or use real ranks: vcollect run --real"
                )
            holder = place.registrations[0].holder if place.registrations else None
            result = wanted.name.partition("::")[2]
        self._add(library, identity, place, holder)
        return result

    def _impl(
        self,
        identity: Identity,
        original: Any,
        library: Any,
        op_name: Any,
        fn: Any,
        dispatch_key: str = "",
        *,
        with_keyset: bool = False,
        **kwargs: Any,
    ) -> None:
        key = dispatch_key or library.dispatch_key or "CompositeImplicitAutograd"
        name = _qualified(library, op_name)
        place, holder = _place(name, key), _Holder(library.ns)
        if not place.registrations:
            place.beneath = _kernel_of(name, key)
        if not _registered_by(identity, place):
            kwargs["allow_override"] = True
        as_it_is = fn is torch.library.fallthrough_kernel or not callable(fn)
        with _overriding_quietly(bool(place.registrations) or _module_being_imported() is not None):
            kernel = fn if as_it_is else functools.partial(_call_own_kernel, name, place)
            original(holder, op_name, kernel, key, with_keyset=True, **kwargs)
        self._add(library, identity, place, holder, fn if with_keyset else _without_keyset(fn))

    def _register_fake(
        self,
        identity: Identity,
        original: Any,
        library: Any,
        op_name: str,
        fn: Any,
        _stacklevel: int = 1,
        **kwargs: Any,
    ) -> None:
        place, holder = _place(_qualified(library, op_name), _FAKE), _Holder(library.ns)
        if not _registered_by(identity, place):
            kwargs["allow_override"] = True

        def own_fake(*args: Any, **kwargs: Any) -> Any:
            return (place.own() or place.registrations[-1]).kernel(*args, **kwargs)

        with _overriding_quietly(True):
            original(holder, op_name, own_fake, _stacklevel + _FRAMES_OF_A_PATCH, **kwargs)
        self._add(library, identity, place, holder, fn)

    def _custom_op(
        self, identity: Identity, original: Any, op: Any, namespace: str, name: str, *args: Any, **kwargs: Any
    ) -> None:
        """``custom_op`` destroys an earlier operator of the same name. Spare that of another rank."""
        tables, qualified = private._library.custom_ops, f"{namespace}::{name}"
        if own := self._custom_ops.get((identity.serial, qualified)):
            tables.OPDEF_TO_LIB[qualified] = own._lib
        elif any(known == qualified for _, known in self._custom_ops):
            tables.OPDEF_TO_LIB.pop(qualified, None)
        elif qualified in tables.OPDEFS and _module_being_imported() is not None:
            self._callers_custom_ops[qualified] = tables.OPDEFS[qualified]
            tables.OPDEF_TO_LIB.pop(qualified, None)
        original(op, namespace, name, *args, **kwargs)
        self._custom_ops[identity.serial, qualified] = op

    def _find_custom_op(self, identity: Identity, original: Any, op: Any) -> Any:
        found = original(op)
        if found is None or found is op:
            return found
        return self._custom_ops.get((identity.serial, found._qualname), found)


# `on_ranks`, `_for_programs` and the replacement itself.
_FRAMES_OF_A_PATCH = 3


def _for_programs(replacement: Callable[..., Any]) -> Callable[..., Any]:
    """Apply ``replacement`` only to what a program or a library registers, and not torch or vcollect."""

    def choose(identity: Identity, original: Any, subject: Any, *args: Any, **kwargs: Any) -> Any:
        modules = (frame.f_globals.get("__name__") or "" for frame in _frames())
        caller = next((module for module in modules if not module.startswith(_PLUMBING)), "")
        if isinstance(subject, _Holder) or caller.partition(".")[0] in _REGISTER_FOR_ALL:
            return original(subject, *args, **kwargs)
        return replacement(identity, original, subject, *args, **kwargs)

    return choose


def _open_library(
    identity: Identity, original: Any, library: Any, ns: str, kind: str, *args: Any, **kwargs: Any
) -> None:
    # A process can have only one library of the kind DEF for a namespace. A fragment does all that it does.
    original(library, ns, "FRAGMENT" if kind == "DEF" else kind, *args, **kwargs)


def _call_own_kernel(name: str, place: _Place, keyset: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (registration := place.own()) is None:
        # A rank that calls an operator which it has not defined got it from a rank that made it for all.
        definitions = _place(name, _DEFINITION)
        borrowed = bool(definitions.registrations) and definitions.own() is None
        if place.beneath is not None and not borrowed:
            return place.beneath.call_boxed(keyset, *args, **kwargs)
        registration = place.registrations[-1]
        if registration.module is not None:
            warn_once(
                f"{name} runs a kernel of another virtual rank's copy of {registration.module['__name__']}, "
                "with that copy's globals. Register it on every import, or use real ranks",
                VirtualRankWarning,
            )
    return registration.kernel(keyset, *args, **kwargs)


def _when_destroyed(library: Any, action: Callable[[], None]) -> None:
    library._registration_handles.append(private._library.utils.RegistrationHandle(action))


def _without_keyset(fn: Callable[..., Any]) -> Callable[..., Any]:
    return lambda keyset, /, *args, **kwargs: fn(*args, **kwargs)


def _place(name: str, what: str) -> _Place:
    return _places.setdefault((name, what), _Place())


def _registered_by(identity: Identity, place: _Place) -> bool:
    return any(each.identity is identity for each in place.registrations)


def _qualified(library: Any, op: Any) -> str:
    name = op.name() if isinstance(op, private._ops.OpOverload) else str(op)
    return name if "::" in name.partition("(")[0] else f"{library.ns}::{name}"


def _schema_of(name: str) -> Any:
    packet, _, overload = name.partition(".")
    try:
        return private._C._dispatch_find_schema_or_throw(packet, overload).schema()
    except RuntimeError:
        return None


def _kernel_of(name: str, key: str) -> Any:
    try:
        return torch.library.get_kernel(name, key)
    except (RuntimeError, ValueError):  # there is none, or the key stands for several others
        return None


@contextlib.contextmanager
def _overriding_quietly(quiet: bool) -> Iterator[None]:
    with warnings.catch_warnings():
        if quiet:
            warnings.filterwarnings("ignore", "Warning only once for all operators")
        yield


def _frames() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield frame
        frame = frame.f_back


def _module_being_imported() -> dict[str, Any] | None:
    modules = (frame.f_globals for frame in _frames() if frame.f_code.co_name == "<module>")
    return next((module for module in modules if module.get("__name__", "__main__") != "__main__"), None)
