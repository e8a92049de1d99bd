"""A virtual rank can meet the others through a rendezvous, but cannot launch a job of its own."""

import os
import shlex
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing as mp

from vcollect.virtual import run


def work(rank):
    raise AssertionError("a process was started")


@pytest.mark.parametrize(
    "launch", [lambda: mp.spawn(work, (), 2), lambda: mp.start_processes(work, nprocs=2)]
)
def test_spawning_is_refused_with_the_remedy(launch):
    with pytest.raises(RuntimeError, match=r"spawn with nprocs=2.*Call work\(int\(os.environ"):
        run(launch, 2)


@pytest.mark.parametrize(
    "launch",
    [
        lambda: subprocess.run(["torchrun", "--help"], check=False),
        lambda: subprocess.Popen(args=[sys.executable, "-m", "torch.distributed.run", "--help"]),
        lambda: subprocess.call("cd . && A=1 /no/such/folder/torchrun --help", shell=True),
        lambda: subprocess.call(["sh", "-c", "accelerate launch --help"]),
        lambda: os.system("torchrun --help"),
    ],
)
def test_a_launcher_in_a_subprocess_is_refused(launch):
    with pytest.raises(RuntimeError, match="Give the script that it launches to vcollect run"):
        run(launch, 2)


def test_torchruns_launcher_is_refused_as_a_function_too():
    def fn():
        from torch.distributed.launcher import LaunchConfig, elastic_launch

        config = LaunchConfig(1, 1, 2, rdzv_backend="c10d", rdzv_endpoint="127.0.0.1:0")
        elastic_launch(config, work)()

    with pytest.raises(RuntimeError, match="torchrun's launcher"):
        run(fn, 2)


def test_other_subprocesses_run():
    def fn():
        return subprocess.check_output(shlex.split("sh -c 'echo $RANK without torchrun'"), text=True)

    assert run(fn, 2) == [f"{rank} without torchrun\n" for rank in range(2)]


def test_a_rendezvous_gives_the_ranks_one_store_and_opens_no_port():
    def fn():
        dist.destroy_process_group()
        os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="0")
        store, rank, size = next(dist.rendezvous("env://"))
        store.set(f"from {rank}", str(rank))
        dist.init_process_group("gloo", store=dist.PrefixStore("job", store), rank=rank, world_size=size)
        total = torch.ones(())
        dist.all_reduce(total)
        return rank, total.item(), store.get(f"from {1 - rank}"), isinstance(store, dist.TCPStore)

    assert run(fn, 2) == [(0, 2, b"1", False), (1, 2, b"0", False)]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_worker_cannot_start_a_job():
    def worker():
        dist.destroy_process_group()
        with pytest.raises(RuntimeError, match="init_process_group in a forked process"):
            dist.init_process_group("gloo")

    def fn():
        process = mp.get_context("fork").Process(target=worker)
        process.start()
        process.join()
        return process.exitcode

    assert run(fn, 1) == [0]
