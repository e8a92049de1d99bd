"""The watcher's keys in the job's store. No method waits for another rank, so threads can share a board.

A call has two keys while it is open: the description that came first, and the number of ranks that have
arrived. The last rank to arrive deletes both, which is how the others learn that the call is matched.
"""

from __future__ import annotations

import json
import os

import torch.distributed as dist

from vcollect.virtual import CollectiveMismatch, Deadlock
from vcollect.virtual._agreement import Description

from ._status import UNKNOWN, Status, parse_description, parse_status

Fault = tuple[type[RuntimeError], str]
"""An error's class and its report. A stored exception would keep its frames, and their groups, alive."""

FAULTS = (CollectiveMismatch, Deadlock)


class Board:
    def __init__(self, store: dist.Store, rank: int, world_size: int) -> None:
        self._rank, self._world_size = rank, world_size
        if isinstance(_innermost(store), dist.TCPStore):
            # A connection of its own, since the job's is locked while any thread waits for a key.
            store = store.clone()  # type: ignore[attr-defined]
        root = dist.PrefixStore(f"vcollect-watch/{_attempt()}", store)
        # A store can outlive a watch, so each rank counts the watches that it has begun.
        self._store = dist.PrefixStore(str(root.add(f"watches/{rank}", 1)), root)
        self._status_keys = [f"status/{each}" for each in range(world_size)]

    def describe(self, key: str, description: Description) -> dict[int, Description]:
        """Publish a call. Returns, by rank, the earlier calls that it has to be compared with."""
        line = json.dumps([self._rank, description]) + "\n"
        if description.name.startswith("all_to_all"):  # each pair of ranks has a size of its own to agree on
            self._store.append(key, line)  # type: ignore[attr-defined]
            lines = self._store.get(key).splitlines()
        else:
            lines = self._store.compare_set(key, "", line).splitlines()
        calls = map(json.loads, lines)
        return {rank: parse_description(fields) for rank, fields in calls if rank != self._rank}

    def is_described(self, key: str) -> bool:
        return self._store.check([key])

    def arrive(self, key: str, parties: int) -> bool:
        """Count this rank in. Returns whether that matches the call."""
        if self._store.add(f"{key}/arrived", 1) < parties:
            return False
        self.forget(key)
        return True

    def is_matched(self, key: str) -> bool:
        """For a call at which this rank has arrived."""
        return not self._store.check([f"{key}/arrived"])

    def forget(self, key: str) -> None:
        self._store.delete_key(f"{key}/arrived")
        self._store.delete_key(key)

    def give_up_on(self, mailbox: str) -> None:
        """Tell the senders to a mailbox that its receives are no longer published."""
        self._store.set(f"{mailbox}/unwatched", "1")

    def is_given_up(self, mailbox: str) -> bool:
        return self._store.check([f"{mailbox}/unwatched"])

    def publish(self, status: Status) -> None:
        self._store.set(self._status_keys[self._rank], json.dumps(status))

    def statuses(self) -> list[Status]:
        if not self._store.check(self._status_keys):
            for key in self._status_keys:  # reading a key that is not there would wait for it
                self._store.compare_set(key, "", json.dumps(UNKNOWN))
        return [parse_status(text) for text in self._store.multi_get(self._status_keys)]

    def report(self, error: RuntimeError) -> Fault:
        """Make ``error`` the job's fault, unless another rank was quicker. Returns the one that holds."""
        return _parse_fault(self._store.compare_set("fault", "", f"{type(error).__name__}:{error}"))

    def fault(self) -> Fault | None:
        return _parse_fault(self._store.get("fault")) if self._store.check(["fault"]) else None

    def leave(self) -> None:
        """The last rank to leave clears the board."""
        if self._store.add("left", 1) == self._world_size:
            for key in (*self._status_keys, "fault", "left"):
                self._store.delete_key(key)

    def all_have_left(self) -> bool:
        """For a rank that has left."""
        return not self._store.check(["left"])


def _parse_fault(text: bytes) -> Fault:
    name, _, report = text.decode().partition(":")
    return next(error for error in FAULTS if error.__name__ == name), report


def _attempt() -> str:
    """torchrun may keep its store when it restarts a job. Each node counts its own restarts."""
    one_node = os.environ.get("GROUP_WORLD_SIZE") == "1"
    return os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") if one_node else "0"


def is_served_by_a_rank(store: dist.Store) -> bool:
    """Whether the store may end with rank 0, as it does unless it is a file or torchrun's."""
    by_torchrun = os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"
    return isinstance(_innermost(store), dist.TCPStore) and not by_torchrun


def _innermost(store: dist.Store) -> dist.Store:
    while isinstance(store, dist.PrefixStore):
        store = store.underlying_store
    return store
