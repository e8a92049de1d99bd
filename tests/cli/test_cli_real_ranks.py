import json
import os
import sys

import pytest
import torch
from real_ranks import torchrun, without_torchrun

from vcollect._cli import ranks
from vcollect._cli.errors import UsageError

WRONG_ON_RANK_1 = """
import os, sys, vcollect as vc
from vcollect._cli import main
right = vc.logsumexp
vc.logsumexp = lambda *args, **kwargs: right(*args, **kwargs) + int(os.environ["RANK"])
sys.exit(main())
"""


def test_verify_passes_under_torchrun_and_one_rank_prints(device):
    quiet = {"NCCL_DEBUG": "NONE"}  # NCCL logs to stdout
    finished = torchrun(2, "-m", "vcollect", "verify", "--device", device, "--json", env=quiet)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    report = json.loads(finished.stdout)
    assert (report["ok"], report["ranks"]) == (True, 2)
    assert {check["split"] for check in report["checks"]} == {"rows", "columns"}
    assert report["transport"] == {"cpu": "gloo", "cuda": "nccl"}[device]


def verify_on_two_ranks(program, files):
    command = [sys.executable, *program, "verify", "logsumexp"]
    return without_torchrun([[*command, file, "--dim", 0, "--device", "cpu"] for file in files])


@pytest.fixture
def x(tmp_path):
    torch.save(torch.randn(4, 6), tmp_path / "x.pt")
    return tmp_path / "x.pt"


def test_a_mismatch_on_one_rank_is_exit_1_on_all(x):
    first, second = verify_on_two_ranks(["-c", WRONG_ON_RANK_1], [x, x])
    assert (first.returncode, second.returncode) == (1, 1)
    assert "MISMATCH on rank 1" in first.stdout
    assert second.stdout == ""


def test_a_file_that_one_rank_lacks_is_exit_2_on_all(x):
    first, second = verify_on_two_ranks(["-m", "vcollect"], [x, x.with_name("absent.pt")])
    assert (first.returncode, second.returncode) == (2, 2)
    assert "error" not in first.stderr
    assert "on rank 1: cannot read" in second.stderr


@pytest.fixture
def claim_gpu(monkeypatch):
    """Choose the GPU of rank 3 on a pretended node. Returns its index and the NCCL settings made."""

    def claim(gpus, local_ranks, world_size):
        launch = {"RANK": 3, "LOCAL_RANK": 3, "LOCAL_WORLD_SIZE": local_ranks, "WORLD_SIZE": world_size}
        with monkeypatch.context() as patch:
            patch.setattr(os, "environ", {name: str(value) for name, value in launch.items()})
            patch.setattr(torch.cuda, "device_count", lambda: gpus)
            patch.setattr(torch.cuda, "set_device", lambda device: None)
            return ranks._claim_gpu().index, {name: os.environ[name] for name in os.environ.keys() - launch}

    return claim


def test_with_enough_gpus_nccl_is_left_alone(claim_gpu):
    assert claim_gpu(gpus=4, local_ranks=4, world_size=8) == (3, {})


def test_ranks_share_gpus_over_loopback_on_one_node_only(claim_gpu):
    settings = {"NCCL_HOSTID": "vcollect-rank-3", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
    assert claim_gpu(gpus=2, local_ranks=4, world_size=4) == (1, settings)
    with pytest.raises(UsageError, match="--nproc-per-node 2"):
        claim_gpu(gpus=2, local_ranks=4, world_size=8)
