"""Correct programs for four real ranks, which a careless watcher would take for faulty."""

import collections
import contextlib
import copy
import ctypes
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook
from torch.nn.parallel import DistributedDataParallel

import vcollect as vc

SIZE = 4
# Seconds. A deadlock is reported sooner than this.
A_WHILE = 3


def total(group=None):
    x = torch.ones(1)
    dist.all_reduce(x, group=group)
    return x.item()


def subgroups_at_their_own_pace():
    rank = dist.get_rank()
    half, _ = dist.new_subgroups(2)
    alone, _ = dist.new_subgroups(1)
    for _ in range(1 + 5 * (rank // 2)):
        assert (total(half), total(alone)) == (2, 1)
    x = torch.full((1 + rank // 2,), rank)
    dist.broadcast(x, group_src=1, group=half)
    assert x[0] == rank | 1
    dist.destroy_process_group(half)
    assert total() == SIZE


def async_calls_in_another_order_on_each_rank():
    groups, x = [dist.new_group(), dist.new_group()], torch.ones(2, 3)
    order = [0, 1] if dist.get_rank() % 2 else [1, 0]
    works = [dist.all_reduce(x[index], group=groups[index], async_op=True) for index in order]
    while not works[0].is_completed():
        time.sleep(0.001)
    works[1].wait(timedelta(seconds=60))
    assert (x == SIZE).all()


def receives_posted_early_and_from_anyone():
    rank = dist.get_rank()
    if rank == 0:
        boxes = torch.zeros(SIZE - 1, 1)
        works = [dist.irecv(box, tag=5) for box in boxes]
        dist.barrier()
        for work in works:
            work.wait()
        assert sorted(boxes.flatten().tolist()) == [1, 2, 3]
    else:
        dist.barrier()
        dist.send(torch.tensor([float(rank)]), 0, tag=5)


def a_thread_ends_the_wait_later():
    """Ranks 0 and 1 wait for each other, and the rest for both, until a thread of rank 0 sends."""

    def send_later():
        time.sleep(A_WHILE)
        dist.send(torch.ones(1), 1)

    if dist.get_rank() == 0:
        (thread := threading.Thread(target=send_later)).start()
        dist.recv(torch.ones(1), 1)
        thread.join()
    if dist.get_rank() == 1:
        dist.recv(torch.ones(1), 0)
        dist.send(torch.ones(1), 0)
    dist.barrier()


def a_slow_rank_and_a_suspected_deadlock():
    """Rank 0 is slow while a thread of it listens. Ranks 2 and 3 wait for each other until a thread sends."""
    rank, x = dist.get_rank(), torch.ones(1)

    def send_later():
        time.sleep(3 * A_WHILE)
        dist.send(torch.ones(1), rank + 1)

    with mock.patch.object(logging.getLogger("vcollect"), "warning") as warning:
        if rank % 2:
            dist.recv(x, rank - 1)
            dist.send(x, rank - 1)
        else:
            jobs = [send_later, lambda: dist.recv(x, rank + 1)]
            in_main, in_thread = jobs if rank == 0 else reversed(jobs)
            (thread := threading.Thread(target=in_thread)).start()
            in_main()
            thread.join()
        dist.barrier()
    return [call.args[0] for call in warning.call_args_list]


def a_group_for_each_thread():
    groups = [dist.new_group(), dist.new_group()]
    with ThreadPoolExecutor(2) as pool:
        totals = pool.map(lambda group: [total(group) for _ in range(10)], groups)
    assert list(totals) == [[SIZE] * 10] * 2


def half_leave_while_the_rest_work_on():
    pair = dist.new_group([2, 3])
    if dist.get_rank() == 3:
        time.sleep(A_WHILE)
    if dist.get_rank() >= 2:
        assert total(pair) == 2


def a_rank_holds_the_gil():
    """Its watcher falls silent, as that of a dead rank does."""
    if dist.get_rank() == 1:
        ctypes.PyDLL(None).sleep(2 * A_WHILE)
    assert total() == SIZE


def ddp_with_a_hook_and_a_static_graph():
    torch.manual_seed(0)
    plain = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model = DistributedDataParallel(copy.deepcopy(plain), static_graph=True, bucket_cap_mb=1e-5)
    model.register_comm_hook(None, fp16_compress_hook)
    for each in (plain, model):
        for _ in range(3):
            each.zero_grad()
            each(torch.ones(2)).sum().backward()
    torch.testing.assert_close(model.module[0].weight.grad.half(), plain[0].weight.grad.half())


def what_virtual_ranks_refuse():
    x = torch.eye(SIZE)[dist.get_rank()].to_sparse()
    dist.all_reduce(x)
    assert x.to_dense().tolist() == [1] * SIZE
    dist.monitored_barrier()


def a_call_that_the_backend_refuses_on_one_rank():
    if dist.get_rank() == 0:
        with pytest.raises((RuntimeError, ValueError)):
            dist.all_gather([torch.empty(1)], torch.ones(1))
    assert total() == SIZE


def a_group_keeps_its_timeout():
    group = dist.new_group([0, 1])
    if dist.get_rank() == 0:
        group._get_backend(torch.device("cpu"))._set_default_timeout(timedelta(seconds=0.1))
        with pytest.raises(RuntimeError, match="Timed out"):
            total(group)
    dist.barrier()
    if dist.get_rank() == 1:
        with pytest.raises(RuntimeError, match="by peer"):
            total(group)


def watches_and_virtual_ranks_inside():
    with vc.testing.watch():
        assert total() == SIZE
    if dist.get_rank() == 0:
        assert vc.virtual.run(total, 2) == [2, 2]
    assert total() == SIZE


@contextlib.contextmanager
def recorded_requests():
    """Yields a list that gains the name and the size of each request that this thread makes of a store."""
    requests, thread = [], threading.current_thread()

    def recording(name, request):
        def record(store, *arguments):
            if threading.current_thread() is thread:
                requests.append((name, len(repr(arguments))))
            return request(store, *arguments)

        return record

    with contextlib.ExitStack() as patches:
        for name in ("add", "append", "check", "compare_set", "delete_key", "get", "multi_get", "set"):
            patches.enter_context(
                mock.patch.object(dist.Store, name, recording(name, getattr(dist.Store, name)))
            )
        yield requests


def a_long_job():
    """For a few steps early in the job and as many late in it: the store's keys, and this rank's requests."""
    store, rank = dist.distributed_c10d._get_default_store(), dist.get_rank()

    def steps(numbers):
        for step in numbers:
            total()
            dist.all_to_all_single(torch.empty(SIZE), torch.ones(SIZE))
            send = dist.isend(torch.ones(1), (rank + 1) % SIZE, tag=step)
            dist.recv(torch.ones(1), (rank - 1) % SIZE, tag=step)
            send.wait()

    def measure(numbers):
        with recorded_requests() as requests:
            steps(numbers)
        # Only `check` is repeated while a rank waits, and only the last rank to arrive deletes.
        counts = collections.Counter(name for name, _ in requests if name not in ("check", "delete_key"))
        dist.barrier()
        return {"keys": store.num_keys(), "counts": counts, "largest": max(size for _, size in requests)}

    early = measure(range(5))
    steps(range(5, 95))
    return early, measure(range(95, 100))


PROGRAMS = [
    subgroups_at_their_own_pace,
    async_calls_in_another_order_on_each_rank,
    receives_posted_early_and_from_anyone,
    a_thread_ends_the_wait_later,
    a_slow_rank_and_a_suspected_deadlock,
    a_group_for_each_thread,
    half_leave_while_the_rest_work_on,
    a_rank_holds_the_gil,
    ddp_with_a_hook_and_a_static_graph,
    what_virtual_ranks_refuse,
    a_call_that_the_backend_refuses_on_one_rank,
    a_group_keeps_its_timeout,
    watches_and_virtual_ranks_inside,
    a_long_job,
]
