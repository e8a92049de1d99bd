"""A thread that a rank starts belongs to that rank."""

import _thread
import os
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh

import vcollect as vc
from vcollect.virtual import CollectiveMismatch, Deadlock, _gate, run


def in_a_pool(fn, *args):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(fn, *args).result()


def in_a_thread(fn, *args):
    results = []
    thread = threading.Thread(target=lambda: results.append(fn(*args)))
    thread.start()
    thread.join()
    return results[0]


both_ways = pytest.mark.parametrize("elsewhere", [in_a_pool, in_a_thread])


def who():
    return dist.get_rank(), os.environ["RANK"], torch.initial_seed()


@both_ways
def test_a_thread_finds_the_groups_of_its_rank(elsewhere):
    def fn():
        mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "tp"))
        return elsewhere(lambda: (mesh.get_local_rank("dp"), mesh.get_local_rank("tp")))

    assert run(fn, 4, timeout=60) == [(0, 0), (0, 1), (1, 0), (1, 1)]


def test_a_thread_finds_a_group_that_is_younger_than_it():
    def fn():
        meshes, ranks = queue.Queue(), queue.Queue()
        threading.Thread(target=lambda: ranks.put(meshes.get().get_local_rank(1))).start()
        meshes.put(init_device_mesh("cpu", (2, 2)))
        return ranks.get()

    assert run(fn, 4, timeout=60) == [0, 1, 0, 1]


@pytest.mark.parametrize("wait", ["event", "sleep"])
def test_a_thread_that_wakes_in_the_turn_of_another_rank_has_its_own_state(wait):
    go, done, seen = threading.Event(), threading.Event(), []

    def watch():
        go.wait()
        seen.append(who())
        done.set()

    def fn():
        torch.manual_seed(10 + dist.get_rank())
        if dist.get_rank() == 0:
            threading.Thread(target=watch).start()
        else:
            go.set()
            while not done.is_set():
                done.wait() if wait == "event" else time.sleep(0.01)
        mine = who()
        dist.barrier()
        return mine

    assert run(fn, 2, timeout=60) == [(0, "0", 10), (1, "1", 11)]
    assert seen == [(0, "0", 10)]


def test_a_thread_that_prefetches_draws_its_own_ranks_random_numbers():
    def draws(seed):
        random.seed(seed)
        torch.manual_seed(seed)
        return (random.random() + torch.rand(64).sum().item() for _ in range(200))

    def fn():
        batches, source, taken = queue.Queue(8), draws(dist.get_rank()), []
        threading.Thread(target=lambda: [batches.put(batch) for batch in source]).start()
        for _ in range(200):
            taken.append(batches.get())
            dist.barrier()
        return taken

    assert run(fn, 3, timeout=120) == [list(draws(rank)) for rank in range(3)]


def test_a_task_in_a_shared_pool_belongs_to_the_rank_that_gave_it():
    def fn():
        mesh = init_device_mesh("cpu", (3,))
        task = pool.submit(lambda: time.sleep(0.01) or (dist.get_rank(), mesh.get_local_rank()))
        dist.barrier()
        return task.result()

    with ThreadPoolExecutor(1) as pool:
        assert run(fn, 3, timeout=60) == [(0, 0), (1, 1), (2, 2)]
        assert pool.submit(dist.is_initialized).result() is False


@both_ways
def test_a_thread_can_call_collectives(elsewhere):
    def totals():
        x = torch.tensor(dist.get_rank())
        dist.all_reduce(x)
        group = dist.new_group()
        return x.item(), funcol.all_reduce(x, "sum", group).item()

    assert run(elsewhere, 3, (totals,), timeout=60) == [(3, 9)] * 3


def test_a_checkpoint_is_saved_in_the_background_while_training_goes_on(tmp_path):
    def fn():
        name, total = f"x{dist.get_rank()}", torch.ones(())
        state = {name: torch.full((2,), dist.get_rank() + 1.0)}
        saving = dcp.async_save(state, checkpoint_id=tmp_path, process_group=dist.new_group())
        for _ in range(5):
            dist.all_reduce(total)
        saving.result()
        loaded = {"x0": torch.zeros(2), "x1": torch.zeros(2)}
        dcp.load(loaded, checkpoint_id=tmp_path)
        return total.item(), [x.tolist() for x in loaded.values()]

    assert run(fn, 2, timeout=60) == [(32, [[1, 1], [2, 2]])] * 2


@both_ways
def test_faults_on_threads_are_named(elsewhere):
    with pytest.raises(CollectiveMismatch, match=r"(?s)shape=\[1\].*test_virtual_threads.py.*shape=\[2\]"):
        run(elsewhere, 2, (lambda: dist.all_reduce(torch.ones(1 + dist.get_rank())),), timeout=60)
    with pytest.raises(Deadlock, match=r"rank 0: waits in barrier.*test_virtual_threads.py"):
        run(elsewhere, 2, (lambda: dist.get_rank() or dist.barrier(),), timeout=60)


def test_a_deadlock_is_named_though_threads_are_alive():
    stop = threading.Event()

    def fn():
        threading.Thread(target=stop.wait).start()
        dist.recv(torch.ones(1), 1 - dist.get_rank())

    try:
        with pytest.raises(Deadlock):
            run(fn, 2, timeout=60)
    finally:
        stop.set()


def test_a_rank_waits_for_a_thread_that_it_has_not_joined():
    seen = []
    run(lambda: threading.Timer(0.02, lambda: seen.append(dist.get_rank())).start(), 3, timeout=60)
    assert seen == [0, 1, 2]


def test_a_thread_goes_on_with_a_warning_if_a_rank_blocks_on_it_in_native_code(monkeypatch):
    monkeypatch.setattr(_gate, "STALL", 0.1)
    go, done = threading.Event(), _thread.allocate_lock()
    done.acquire()

    def serve():
        go.wait()
        torch.rand(1)
        done.release()

    def fn():
        if dist.get_rank() == 0:
            threading.Thread(target=serve).start()
        else:
            go.set()
            done.acquire()
        dist.barrier()

    with pytest.warns(vc.VirtualRankWarning, match="a thread of virtual rank 0 uses torch"):
        run(fn, 2, timeout=60)


def test_a_forked_worker_of_a_data_loader_is_left_alone():
    def fn():
        loader = torch.utils.data.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        totals = []
        for x in loader:
            dist.all_reduce(x)
            totals.append(x.item())
        return totals

    assert run(fn, 2, timeout=120) == [[0, 2, 4, 6]] * 2


def long_shuffle():
    items = list(range(30_000))
    random.shuffle(items)
    return items[:3]


def draws_without_python_calls():
    return sum([numpy.random.rand() for _ in range(400_000)])


@pytest.mark.parametrize("draw", [long_shuffle, draws_without_python_calls])
def test_a_thread_that_computes_for_long_keeps_its_ranks_generator(draw):
    def seed(rank):
        random.seed(rank)
        numpy.random.seed(rank)

    def fn():
        seed(dist.get_rank())
        with ThreadPoolExecutor(1) as pool:
            drawn = pool.submit(draw)
            for _ in range(20):
                sum(range(100_000))
                dist.barrier()
            return drawn.result()

    assert run(fn, 2) == [seed(rank) or draw() for rank in range(2)]


def test_a_rank_can_wait_on_a_simple_queue_for_its_threads_collective():
    def fn():
        results = queue.SimpleQueue()
        with pytest.raises(queue.Empty):
            results.get(timeout=0.01)
        threading.Thread(target=lambda: results.put(dist.barrier() or dist.get_rank())).start()
        return results.get(timeout=20)

    assert run(fn, 2) == [0, 1]
