import collections
import json
import os
import sys
from typing import NamedTuple

import pytest
import torch
from real_ranks import forked_torchrun, free_port, torchrun, without_torchrun

from vcollect import _launch
from vcollect._cli import ranks
from vcollect._cli.errors import UsageError

# Several runs of `verify` share one pair of processes, which take seconds to start. Each has its own port.
BAD_RUNS = """
import contextlib, gc, io, json, os, sys, torch, vcollect as vc
from strict_exit import gloo_threads_that_stay
from vcollect._catalog import LogSumExp
from vcollect._cli import main

gc.disable()
rank, (file, *ports) = int(os.environ["RANK"]), sys.argv[1:]
right, reference = vc.logsumexp, LogSumExp.reference

def run(name, file=file):
    os.environ["MASTER_PORT"] = ports.pop()
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        code = main(["verify", "logsumexp", file, "--dim=0", "--device=cpu"])
    print(json.dumps([name, [code, out.getvalue(), err.getvalue(), gloo_threads_that_stay()]]))

def greedy_on_rank_1(function):
    return lambda *args, **kwargs: torch.empty(2**58) if rank else function(*args, **kwargs)

run("missing file", file + rank * ".absent")
vc.logsumexp = lambda *args, **kwargs: right(*args, **kwargs) + rank
run("mismatch")
vc.logsumexp = greedy_on_rank_1(right)
run("no memory for a check")
LogSumExp.reference = greedy_on_rank_1(reference)
run("no memory for the reference")
"""


def test_verify_passes_under_torchrun_and_one_rank_prints(device):
    quiet = {"NCCL_DEBUG": "NONE"}  # NCCL logs to stdout
    launch = forked_torchrun if device == "cpu" else torchrun
    finished = launch(2, "-m", "vcollect", "verify", "--device", device, "--json", env=quiet)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = json.loads(finished.stdout)
    assert (report["ok"], report["ranks"]) == (True, 2)
    assert {check["split"] for check in report["checks"]} == {"rows", "columns"}
    assert report["transport"] == {"cpu": "gloo", "cuda": "nccl"}[device]


class Ending(NamedTuple):
    code: int
    stdout: str
    stderr: str
    gloo_threads: list[str]


@pytest.fixture(scope="module")
def bad_runs(tmp_path_factory):
    """How each of `BAD_RUNS` ended on rank 0 and on rank 1."""
    torch.save(torch.randn(4, 6), file := tmp_path_factory.mktemp("verify") / "x.pt")
    command = [sys.executable, "-c", BAD_RUNS, file, *(free_port() for _ in range(4))]
    endings = collections.defaultdict(list)
    for rank in without_torchrun([command, command]):
        assert rank.returncode == 0, rank.stderr
        for name, ending in map(json.loads, rank.stdout.splitlines()):
            endings[name].append(Ending(*ending))
    return dict(endings)


def test_a_mismatch_on_one_rank_is_exit_1_on_all(bad_runs):
    first, second = bad_runs["mismatch"]
    assert (first.code, second.code) == (1, 1)
    assert "MISMATCH on rank 1" in first.stdout
    assert second.stdout == ""


def test_a_file_that_one_rank_lacks_is_exit_2_on_all(bad_runs):
    first, second = bad_runs["missing file"]
    assert (first.code, second.code) == (2, 2)
    assert "error" not in first.stderr
    assert "on rank 1: cannot read" in second.stderr


@pytest.mark.parametrize(("task", "lines"), [("the reference", 0), ("a check", 1)])
def test_a_lack_of_memory_on_one_rank_is_exit_1_on_all(bad_runs, task, lines):
    first, second = bad_runs[f"no memory for {task}"]
    assert (first.code, second.code) == (1, 1)
    assert ["another rank has ended early" in line for line in first.stderr.splitlines()] == [True] * lines
    (line,) = second.stderr.splitlines()
    assert "not enough host memory" in line


def test_no_process_group_outlives_a_failed_run(bad_runs):
    assert [ending.gloo_threads for endings in bad_runs.values() for ending in endings] == [[]] * 8


@pytest.fixture
def claim_gpu(monkeypatch):
    """Choose the GPU of rank 3 on a pretended node. Returns its index and the NCCL settings made."""

    def claim(gpus, local_ranks, world_size):
        launch = {"RANK": 3, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": local_ranks, "WORLD_SIZE": world_size}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in launch.items()})
            patch.setattr(torch.cuda, "device_count", lambda: gpus)
            patch.setattr(torch.cuda, "set_device", lambda device: None)
            return _launch.claim_gpu().index, {name: os.environ[name] for name in os.environ.keys() - launch}

    return claim


def test_with_enough_gpus_nccl_is_left_alone(claim_gpu):
    assert claim_gpu(gpus=4, local_ranks=4, world_size=8) == (3, {})


def test_ranks_share_gpus_over_loopback_on_one_node_only(claim_gpu, monkeypatch):
    settings = {"NCCL_HOSTID": "vcollect-rank-3", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    assert claim_gpu(gpus=2, local_ranks=4, world_size=4) == (1, settings)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(os, "environ", {**os.environ, "LOCAL_WORLD_SIZE": "4", "WORLD_SIZE": "8"})
    with pytest.raises(UsageError, match="--nproc-per-node 2"), ranks.real_ranks("cuda"):
        pass
