"""Where virtual ranks differ from processes. Each test backs a statement in docs/virtual-ranks.md."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode
from torch.nn.attention import SDPBackend, sdpa_kernel

from vcollect.virtual import run, trace


def test_a_patch_that_is_open_across_a_collective_is_shared_and_stays():
    library = SimpleNamespace(device="cpu")

    def fn():
        with mock.patch.object(library, "device", "meta"):
            dist.barrier()
        dist.barrier()
        return library.device

    assert run(fn, 2) == ["meta", "meta"]
    assert library.device == "meta"


def test_a_global_module_hook_fires_once_for_each_rank_that_has_set_it():
    def fn():
        calls = []
        with torch.nn.modules.module.register_module_forward_hook(lambda *_: calls.append(1)):
            dist.barrier()
            torch.nn.Identity()(torch.ones(1))
            dist.barrier()
        return len(calls)

    assert run(fn, 2) == [2, 2]


def test_all_ranks_run_the_custom_operator_that_was_defined_last():
    def fn():
        rank = dist.get_rank()

        @torch.library.custom_op("virtual_limits::add_rank", mutates_args=())
        def add_rank(x: torch.Tensor) -> torch.Tensor:
            return x + rank

        dist.barrier()
        return torch.ops.virtual_limits.add_rank(torch.zeros(())).item()

    assert run(fn, 2) == [1, 1]


def test_an_operator_cannot_be_defined_by_each_rank():
    library = torch.library.Library("virtual_limits", "FRAGMENT")
    with pytest.raises(RuntimeError, match="multiple times"):
        run(lambda: torch.library.define("virtual_limits::f", "(Tensor x) -> Tensor", lib=library), 2)


def test_the_priority_of_attention_kernels_is_shared_and_not_restored():
    def fn():
        with sdpa_kernel([SDPBackend.MATH], set_priority=True):
            dist.barrier()

    before = torch._C._get_sdp_priority_order()
    try:
        run(fn, 2)
        assert torch._C._get_sdp_priority_order()[0] == int(SDPBackend.MATH) != before[0]
    finally:
        torch._C._set_sdp_priority_order(before)


def test_thread_locals_are_a_ranks_own_but_can_reach_a_later_run():
    local = threading.local()

    def fn():
        local.rank = dist.get_rank()
        dist.barrier()
        return local.rank

    assert run(fn, 2) == [0, 1]
    assert sorted(run(lambda: dist.barrier() or local.rank, 2)) == [0, 1]


def test_a_thread_sees_the_running_rank_and_is_not_waited_for():
    pools = []

    def fn():
        if dist.get_rank() == 0:
            pools.append(ThreadPoolExecutor(1))
        return pools[0].submit(lambda: (threading.current_thread(), dist.get_rank())).result()

    try:
        (thread, first), (same_thread, second) = run(fn, 2)
        assert (thread is same_thread, thread.is_alive(), first, second) == (True, True, 0, 1)
    finally:
        pools[0].shutdown()


def test_a_mesh_cannot_find_its_group_on_a_thread_that_a_rank_starts():
    def fn():
        with ThreadPoolExecutor(1) as pool:
            pool.submit(init_device_mesh("cpu", (2,)).get_local_rank).result()

    with pytest.raises(RuntimeError, match="Could not resolve the process group"):
        run(fn, 2)


def test_a_checkpoint_cannot_be_saved_in_the_background(tmp_path):
    with pytest.raises(RuntimeError, match="from another thread"):
        run(lambda: dcp.async_save({"x": torch.ones(2)}, checkpoint_id=tmp_path).result(), 2)


def test_a_rank_cannot_set_a_signal_handler():
    with pytest.raises(ValueError, match="main thread"):
        run(signal.signal, 1, (signal.SIGUSR1, print))


def test_rendezvous_opens_a_real_port():
    def fn():
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store, _, _ = next(dist.rendezvous("env://"))
        return type(store), store.port > 0

    assert run(fn, 1) == [(dist.TCPStore, True)]


def test_timeouts_of_groups_and_of_waits_are_ignored():
    def fn():
        group, x = dist.new_group(timeout=timedelta(milliseconds=1)), torch.ones(())
        time.sleep(0.01 * dist.get_rank())
        dist.all_reduce(x, group=group, async_op=True).wait(timedelta(milliseconds=1))
        return x.item()

    assert run(fn, 2) == [2, 2]


def test_the_name_nccl_does_not_rule_out_tags_or_any_source():
    def fn():
        group, x = dist.new_group(backend="nccl", timeout=timedelta(hours=1)), torch.tensor(dist.get_rank())
        if dist.get_rank() == 0:
            dist.recv(x, group=group, tag=7)
        else:
            dist.send(x, 0, group, tag=7)
        return dist.get_backend(group), x.item()

    assert run(fn, 2) == [("nccl", 1)] * 2


def test_comm_debug_mode_misses_the_plain_collectives_that_a_trace_counts():
    def fn():
        with CommDebugMode() as mode, trace() as record:
            dist.all_reduce(torch.ones(1))
            funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).wait()
        return mode.get_total_counts(), len(record)

    assert run(fn, 1) == [(1, 2)]
