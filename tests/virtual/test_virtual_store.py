"""A wait on a store hands over, and any other block is named."""

import logging
import socket
import threading
from datetime import timedelta

import pytest
import torch.distributed as dist

from vcollect.virtual import Deadlock, _scheduler, _store, run


def default_store():
    return dist.distributed_c10d._get_default_store()


def poll(done):
    while not done():
        pass


WAITS = {
    "get": lambda store: store.get("key"),
    "multi_get": lambda store: store.multi_get(["key"]),
    "wait": lambda store: store.wait(["key"]),
    "wait with a timeout": lambda store: store.wait(["key"], timedelta(hours=1)),
    "polling check": lambda store: poll(lambda: store.check(["key"])),
    "polling add": lambda store: poll(lambda: store.add("key", 0)),
}


@pytest.mark.parametrize("wait", WAITS)
def test_a_wait_for_a_later_rank_hands_over(wait):
    def fn():
        store = default_store()
        if dist.get_rank() == 2:
            store.add("key", 7)
        WAITS[wait](store)
        return store.get("key")

    assert run(fn, 3, timeout=30) == [b"7"] * 3


def test_ranks_that_wait_on_a_queue_get_an_item_each():
    def fn():
        store = default_store()
        if dist.get_rank() < 2:
            item = store.queue_pop("queue")
            store.set(item.decode(), "taken")
            return item
        for item in "ab":
            store.queue_push("queue", item)
            store.wait([item])
        return None

    assert run(fn, 3, timeout=30) == [b"a", b"b", None]


def test_a_waiting_rank_is_not_starved_by_ranks_that_keep_running():
    def fn():
        store, pair = default_store(), dist.new_group([1, 2])
        if dist.get_rank() == 0:
            store.set("answer", store.get("question"))
            return None
        store.set("question", "42")
        for _ in range(3):
            dist.barrier(pair)
        return store.num_keys()

    assert run(fn, 3) == [None, 2, 2]


def test_a_key_that_no_rank_sets_is_a_deadlock():
    def fn():
        if dist.get_rank() < 2:
            default_store().get("missing")

    with pytest.raises(Deadlock) as caught:
        run(fn, 3)
    line = fn.__code__.co_firstlineno + 2
    assert f"ranks 0, 1: waits in store.get('missing') at {__file__}:{line}" in str(caught.value)


def test_a_wait_with_a_timeout_expires_once_no_rank_can_run():
    def fn():
        if dist.get_rank() == 0:
            with pytest.raises(dist.DistStoreError, match="missing"):
                default_store().wait(["missing"], timedelta(hours=1))
        dist.barrier()
        return "went on"

    assert run(fn, 2, timeout=30) == ["went on"] * 2


def test_ranks_meet_on_a_tcp_store_of_their_own():
    listener = socket.create_server(("127.0.0.1", 0))
    port, descriptor = listener.getsockname()[1], listener.detach()

    def fn():
        rank = dist.get_rank()
        store = dist.TCPStore("127.0.0.1", port, 2, rank == 0, master_listen_fd=None if rank else descriptor)
        store.set(str(rank), f"from {rank}")
        message = store.get(str(1 - rank))
        dist.barrier()
        return message

    assert run(fn, 2, timeout=30) == [b"from 1", b"from 0"]


def test_a_file_store_can_be_written_from_outside_the_run(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"))
    writer = threading.Timer(0.05, store.set, ("key", "late"))

    def fn():
        if dist.get_rank() == 1:
            writer.start()
        return store.get("key")

    assert run(fn, 2, timeout=30) == [b"late"] * 2
    writer.join()


def test_a_wait_on_a_file_store_ends_with_the_timeout_of_the_run_or_of_the_store(tmp_path):
    store = dist.FileStore(str(tmp_path / "store"))
    with pytest.raises(TimeoutError, match=r"ranks 0, 1: waits in store\.get\('missing'\)"):
        run(lambda: store.get("missing"), 2, timeout=0.5)
    store.set_timeout(timedelta(seconds=0.01))
    with pytest.raises(dist.DistStoreError, match="missing"):
        run(lambda: store.get("missing"), 2)


def test_the_store_has_its_own_methods_back():
    before = dict(vars(dist.Store)), dict(vars(dist.TCPStore))
    run(dist.barrier, 2)
    assert (dict(vars(dist.Store)), dict(vars(dist.TCPStore))) == before


def test_a_rank_that_blocks_is_named_in_the_log_without_a_timeout(monkeypatch, caplog):
    monkeypatch.setattr(_scheduler, "IDLE_TIME", 0.05)
    logged = threading.Event()
    monkeypatch.setattr(logging.getLogger("vcollect"), "filters", [lambda record: logged.set() or True])

    def fn():
        return logged.wait(30)

    assert run(fn, 2) == [True, True]
    assert "virtual rank 0 is blocked" in caplog.text
    assert f"rank 0: is at {__file__}:{fn.__code__.co_firstlineno + 1}" in caplog.text


@pytest.mark.parametrize("wait", ["polling check", "polling add"])
def test_an_endless_poll_is_a_deadlock(wait):
    with pytest.raises(Deadlock, match=r"ranks 0, 1: waits in store\.(check|add)\(.*key"):
        run(lambda: dist.get_rank() < 2 and WAITS[wait](default_store()), 3, timeout=30)


def test_polls_between_collectives_or_for_one_of_several_keys_are_no_deadlock(monkeypatch):
    monkeypatch.setattr(_store, "_POLL_LIMIT", 4)

    def fn():
        store, others = default_store(), dist.new_group([1, 2])
        if dist.get_rank() == 0:
            poll(lambda: store.check(["never"]) or store.check(["key"]))
            return
        for _ in range(20):
            store.check(["stop"])
            dist.barrier(others)
        store.set("key", "")

    run(fn, 3, timeout=30)
