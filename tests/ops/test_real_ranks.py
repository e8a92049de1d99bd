"""Runs every `on_ranks` test again in real processes, with the native backend."""

import os
import sys

import pytest
import torch.distributed as dist
from harness import on_ranks
from real_ranks import TESTS, run_launcher


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_on_real_ranks(device, world_size):
    # It stops at the first failure, since each one costs a new set of processes.
    options = ["--real-ranks", "-x", "-q", "-p", "no:cacheprovider"]
    chosen = [
        "-m",
        "ranks",
        "-k",
        f"{device}-native- and -{world_size}ranks",
        TESTS / "ops",
        TESTS / "compat",
    ]
    result = run_launcher([sys.executable, "-m", "pytest", *options, *chosen], timeout=400)
    assert result.returncode == 0, result.stdout + result.stderr
    assert " passed" in result.stdout.splitlines()[-1]


@on_ranks(2, 3, 4)
def test_the_ranks_are_of_the_kind_asked_for(device, pytestconfig):
    real = pytestconfig.getoption("real_ranks")
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())
    assert len(set(processes)) == (len(processes) if real else 1)
    assert dist.get_backend() == ("nccl" if real and device == "cuda" else "gloo")
