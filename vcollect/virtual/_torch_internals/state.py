"""Torch's process-wide state, of which each rank has its own."""

from __future__ import annotations

import contextlib
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils import _device, _python_dispatch

from .._slot import Slot, attributes, patched
from .group_names import group_names_slot
from .members import GroupRanks
from .names import C10D_SCALARS, C10D_TABLES, DTENSOR, SWITCHES, c10d, lookup, private


def slots() -> Iterator[Slot]:
    """Torch's private process-wide state. Ranks start without any, as a new process does."""
    members: dict[tuple[int, ...], dict[int, int]] = {}

    def empty_tables(callers: Any, rank: int) -> dict[str, Any]:
        return {name: {} for name in C10D_TABLES} | C10D_SCALARS | {"_pg_group_ranks": GroupRanks(members)}

    yield group_names_slot()
    yield attributes(c10d, *C10D_TABLES, *C10D_SCALARS)._replace(initial=empty_tables)
    yield attributes(c10d._world, *vars(c10d._World()))._replace(
        initial=lambda callers, rank: vars(c10d._World())
    )
    yield Slot(_read_loss_handlers, _write_loss_handlers, lambda callers, rank: {}, comparable=True)
    yield Slot(_read_rng_tracker, _write_rng_tracker, lambda callers, rank: None, comparable=True)
    yield _flags()
    yield _global_hooks()
    yield attributes(torch.nn.modules.module, "_global_is_full_backward_hook")
    yield attributes(torch.nn.utils.parametrize, "_cache", "_cache_enabled")._replace(
        initial=lambda callers, rank: {"_cache": {}, "_cache_enabled": 0}
    )
    yield Slot(_read_early_stop, _write_early_stop, comparable=True)
    # Modes are each thread's own, but as they are entered and left they save and restore these globals.
    yield attributes(_device, "CURRENT_DEVICE")._replace(initial=lambda callers, rank: dict.fromkeys(callers))
    in_modes = [name for name in vars(_python_dispatch) if name.startswith("_is_in_")]
    yield attributes(_python_dispatch, *in_modes)._replace(
        initial=lambda callers, rank: dict.fromkeys(callers, False)
    )


def attention_order() -> tuple[Callable[[], list[int]], Callable[[list[int]], None]]:
    """The getter and the setter of the order in which torch tries attention kernels."""
    return private._C._get_sdp_priority_order, private._C._set_sdp_priority_order


def before_attention_order_is_set(action: Callable[[], None]) -> contextlib.AbstractContextManager[None]:
    _, setter = attention_order()

    def set_order(order: list[int]) -> None:
        action()
        setter(order)

    return patched(private._C, _set_sdp_priority_order=set_order)


def _global_hooks() -> Slot:
    """The hooks on all modules and on all optimizers. Ranks start with the caller's."""
    tables = [
        value
        for module in (torch.nn.modules.module, sys.modules["torch.optim.optimizer"])
        for name, value in vars(module).items()
        if name.startswith("_global_") and isinstance(value, dict)
    ]

    # In place, since the handle that removes a hook refers to its table.
    def write(contents: list[dict[int, Any]]) -> None:
        for table, content in zip(tables, contents or [{}] * len(tables), strict=True):
            table.clear()
            table.update(content)

    return Slot(lambda: list(map(dict, tables)) if any(tables) else [], write, comparable=True)


def _flags() -> Slot:
    """The switches behind ``torch.backends``, determinism and anomaly mode. Ranks start with the caller's."""
    native = private._C

    def precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[..., Any]]:
        getter, setter = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        return functools.partial(getter, backend, op), functools.partial(setter, backend, op)

    flags: list[tuple[Callable[[], Any], Callable[..., Any]]] = [
        *((getattr(native, getter), getattr(native, setter)) for getter, setter in SWITCHES),
        (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            torch.set_anomaly_enabled,
        ),
        (
            lambda: (
                native._get_deterministic_algorithms(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda mode, warn_only: native._set_deterministic_algorithms(mode, warn_only=warn_only),
        ),
        # From the general to the specific, since each of these changes what the later ones read.
        *(precision(backend, "all") for backend in ("generic", "cuda", "mkldnn")),
        (_unless_mixed(torch.get_float32_matmul_precision), torch.set_float32_matmul_precision),
        (_unless_mixed(native._get_cudnn_allow_tf32), native._set_cudnn_allow_tf32),
        *(precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    ]
    getters = [getter for getter, _ in flags]

    def write(values: list[Any]) -> None:
        for (getter, setter), value in zip(flags, values, strict=True):
            if value is not None and getter() != value:
                setter(*value if isinstance(value, tuple) else (value,))

    return Slot(lambda: [getter() for getter in getters], write, comparable=True)


def _unless_mixed(getter: Callable[[], Any]) -> Callable[[], Any]:
    """Torch's older getters of precision raise while ``fp32_precision`` contradicts them. Give None then."""

    def read() -> Any:
        try:
            return getter()
        except RuntimeError:
            return None

    return read


def _loss_parallel_tables() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The handlers that ``loss_parallel`` installs, and the table that it installs them in."""
    handlers = lookup(f"{DTENSOR}.parallel.loss", "customized_loss_ops")
    if handlers is None:
        return {}, {}
    return handlers, lookup(DTENSOR, "DTensor._op_dispatcher._custom_op_handlers")


def _read_loss_handlers() -> dict[Any, Any]:
    handlers, table = _loss_parallel_tables()
    return {op: table[op] for op in handlers if op in table}


def _write_loss_handlers(installed: dict[Any, Any]) -> None:
    handlers, table = _loss_parallel_tables()
    for op in handlers:
        table.pop(op, None)
    table.update(installed)


def _read_rng_tracker() -> Any:
    return lookup(f"{DTENSOR}._random", "_rng_tracker")


def _write_rng_tracker(tracker: Any) -> None:
    vars(sys.modules[f"{DTENSOR}._random"])["_rng_tracker"] = tracker


def _read_early_stop() -> bool | None:
    return getattr(sys.modules.get("torch.utils.checkpoint"), "_enable_checkpoint_early_stop", None)


def _write_early_stop(enabled: bool | None) -> None:
    vars(sys.modules["torch.utils.checkpoint"])["_enable_checkpoint_early_stop"] = enabled


def own_safe_globals(identity: object, original: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """What ``torch.load`` may build, by name. Of several copies of a class, a rank gets its own."""
    allowed = original()
    for marked in private._weights_only_unpickler._marked_safe_globals_set:
        value, *names = marked if isinstance(marked, tuple) else (marked,)
        with contextlib.suppress(AttributeError, KeyError):
            if operator.attrgetter(value.__qualname__)(sys.modules[value.__module__]) is value:
                allowed[names[0] if names else f"{value.__module__}.{value.__qualname__}"] = value
    return allowed
