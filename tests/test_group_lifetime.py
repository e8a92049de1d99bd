"""The benchmarks end their gloo groups before they exit, and the check for that notices one that does not.

The tests of the other benchmarks, the examples, the launch scripts and `verify` make this check as they run.
"""

from real_ranks import ROOT, forked_torchrun
from strict_exit import COMPLAINT

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def test_a_group_in_a_global_is_noticed(tmp_path):
    (script := tmp_path / "job.py").write_text(
        "import torch.distributed as dist; dist.init_process_group('gloo')\n"
        "world = dist.group.WORLD; dist.barrier(); dist.destroy_process_group()"
    )
    finished = forked_torchrun(1, script)
    assert (finished.returncode, COMPLAINT in finished.stderr) == (1, True)


def test_the_real_ranks_of_the_benchmark_of_virtual_ranks():
    finished = forked_torchrun(2, ROOT / "benchmarks" / "virtual_ranks.py")
    assert finished.returncode == 0, finished.stderr
