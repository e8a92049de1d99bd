"""A real rank that dies fails the job at once, and no survivor goes on with a wrong result."""

import signal
import sys

import pytest
from real_ranks import torchrun, without_torchrun

# The group's timeout is far longer than the launcher's, so ranks that only wait for it fail the test.
PROGRAM = """
import datetime, os, signal, sys, torch, torch.distributed as dist, vcollect as vc

dist.init_process_group("gloo", timeout=datetime.timedelta(hours=1))
world, logits = dist.group.WORLD, torch.randn(4, 6)
operations = {
    "gather": lambda: vc.cross_entropy(logits, torch.arange(4), sharding=vc.Sharding(vocab=world)),
    "sum": lambda: vc.kl_div(logits, logits.exp(), sharding=vc.Sharding(vocab=world)),
}
for step in range(2):
    if step == 1 and dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    operations[sys.argv[1]]()
    print("finished step", step, flush=True)
    if step == 0:
        dist.barrier()
"""


@pytest.fixture
def program(tmp_path):
    (tmp_path / "train.py").write_text(PROGRAM)
    return tmp_path / "train.py"


def test_torchrun_names_the_rank_and_the_signal(program):
    finished = torchrun(2, program, "gather")
    assert finished.returncode == 1
    cause = finished.stderr.partition("Root Cause")[2]
    assert "rank      : 1" in cause
    assert "SIGKILL" in cause
    assert "finished step 1" not in finished.stdout


@pytest.mark.parametrize("collective", ["gather", "sum"])
def test_the_survivors_raise_with_no_launcher_to_end_them(program, collective):
    first, killed, last = without_torchrun([[sys.executable, program, collective]] * 3)
    assert killed.returncode == -signal.SIGKILL
    for survivor in (first, last):
        assert survivor.returncode != 0
        assert "by peer" in survivor.stderr
        assert "finished step 1" not in survivor.stdout
