"""Runs every `on_ranks` test again in real processes, with the native backend."""

import os
import re
import sys

import pytest
import torch.distributed as dist
from harness import on_ranks
from real_ranks import TESTS, run_launcher

SIZES = ("-2ranks", "-3ranks", "-4ranks")  # as they end the tests' ids


@pytest.mark.slow
def test_on_real_ranks(device):
    # One run takes all sizes, so that it imports and collects once. It stops at the first failure, since each
    # one costs a new set of processes.
    options = ["--real-ranks", "-x", "-q", "-rfEp", "-p", "no:cacheprovider"]
    chosen = ["-m", "ranks", "-k", f"{device}-native- and ({' or '.join(SIZES)})"]
    command = [sys.executable, "-m", "pytest", *options, *chosen, TESTS / "ops", TESTS / "compat"]
    result = run_launcher(command, timeout=400 * len(SIZES))
    assert result.returncode == 0, result.stdout + result.stderr
    for size in SIZES:
        assert re.search(rf"^PASSED .*{size}\]", result.stdout, re.MULTILINE)


@on_ranks(2, 3, 4)
def test_the_ranks_are_of_the_kind_asked_for(device, pytestconfig):
    real = pytestconfig.getoption("real_ranks")
    processes = [None] * dist.get_world_size()
    dist.all_gather_object(processes, os.getpid())
    assert len(set(processes)) == (len(processes) if real else 1)
    assert dist.get_backend() == ("nccl" if real and device == "cuda" else "gloo")
