"""Makes a rank hand over while it waits on a store, whichever store that is."""

from __future__ import annotations

import contextlib
import functools
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from . import _faults
from ._scheduler import owning_rank
from ._slot import patched

_NATIVE = dict(vars(dist.Store))
_NATIVE_TCP_INIT: Any = dist.TCPStore.__init__

# Polls of a ``HashStore`` by one rank, with the same question and answer, that count as waiting.
_POLL_LIMIT = 2000


@contextlib.contextmanager
def cooperative_stores() -> Iterator[None]:
    """Replace the methods of ``dist.Store`` that block or poll. Off a rank they act as before."""
    methods = {method.__name__: method for method in (get, multi_get, wait, queue_pop, check, add)}
    with patched(dist.Store, **methods), patched(dist.TCPStore, __init__=_init_tcp_store):
        yield


# These keep the names of the methods. By them pybind tells a Python store's override from a call of the base.


def get(store: dist.Store, key: str) -> Any:
    _await_keys("get", store, [key])
    return _NATIVE["get"](store, key)


def multi_get(store: dist.Store, keys: Sequence[str]) -> Any:
    _await_keys("multi_get", store, keys)
    return _NATIVE["multi_get"](store, keys)


def wait(store: dist.Store, keys: Sequence[str], *timeout: timedelta) -> None:
    _await_keys("wait", store, keys, *timeout)
    _NATIVE["wait"](store, keys, *timeout)


def queue_pop(store: dist.Store, key: str, block: bool = True) -> Any:
    if block:
        _await(f"queue_pop({key!r})", store, lambda: store.queue_len(key) > 0)
    return _NATIVE["queue_pop"](store, key, block)


def check(store: dist.Store, keys: Sequence[str]) -> Any:
    present = _NATIVE["check"](store, keys)
    if not present:
        _poll(f"check({keys!r})", store, functools.partial(_NATIVE["check"], store, keys), present)
    return present


def add(store: dist.Store, key: str, amount: int) -> Any:
    total = _NATIVE["add"](store, key, amount)
    if amount == 0:  # the idiom for polling a counter
        _poll(f"add({key!r}, 0)", store, functools.partial(_NATIVE["add"], store, key, 0), total)
    return total


def _init_tcp_store(store: dist.TCPStore, *args: Any, **kwargs: Any) -> None:
    if owning_rank() is not None:
        # By default the server waits for its clients, which cannot connect before it hands over.
        if len(args) > 5:
            args = (*args[:5], False, *args[6:])
        else:
            kwargs["wait_for_workers"] = False
    _NATIVE_TCP_INIT(store, *args, **kwargs)


@dataclass(eq=False)
class _Wait:
    call: str
    site: str

    def __str__(self) -> str:
        return f"store.{self.call} at {self.site}"


def _poll(call: str, store: dist.Store, ask: Callable[[], object], answer: object) -> None:
    """Give the others a turn. A loop that polls for something that never comes has to end as a deadlock."""
    rank, base = owning_rank(), _base(store)
    if rank is None:
        return
    if isinstance(base, dist.HashStore):
        key_count = base.num_keys()
        rank.store_polls[call, answer, key_count] += 1
        if rank.store_polls[call, answer, key_count] > _POLL_LIMIT:
            rank.store_polls.clear()
            # Any new key ends the wait, since the loop may poll several.
            wait = _Wait(call, _faults.call_site(sys._getframe()))
            rank.wait_until(lambda: ask() != answer or base.num_keys() != key_count, wait, None)
    rank.pass_turn()


def _base(store: Any) -> Any:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store


def _await_keys(method: str, store: dist.Store, keys: Sequence[str], timeout: Any = None) -> None:
    call = f"{method}({keys[0] if method == 'get' else keys!r})"
    _await(call, store, functools.partial(_NATIVE["check"], store, keys), timeout)


def _await(call: str, store: Any, condition: Callable[[], bool], timeout: timedelta | None = None) -> None:
    """Hand over until ``condition`` holds, so that the native call returns at once."""
    rank, base = owning_rank(), _base(store)
    # A store written in Python need not have ``check``. If it wraps a native store, it hands over there.
    if rank is None or not isinstance(base, (dist.HashStore, dist.FileStore, dist.TCPStore)) or condition():
        return
    if isinstance(base, dist.HashStore):
        # Only ranks write to it, so once none can run there is nothing to wait for.
        deadline = None if timeout is None else 0.0
    else:
        deadline = time.monotonic() + (timeout or store.timeout).total_seconds()
    rank.wait_until(condition, _Wait(call, _faults.call_site(sys._getframe())), deadline)
    if not condition():
        raise dist.DistStoreError(f"wait timeout in store.{call}")
