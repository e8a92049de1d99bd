"""As other_libraries.py, for two ranks that are forked once their library has been imported for both."""

import os
from pathlib import Path

import torch
from real_ranks import ROOT, forked_torchrun

HERE = Path(__file__).parent


def results_of(program: str, folder: Path, library: str) -> list[dict]:
    path = os.pathsep.join([str(ROOT), str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])
    env = {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "PYTHONPATH": path}
    # A library may keep its groups for good. That is harmless in a fork, which ends without any clean-up.
    finished = forked_torchrun(2, HERE / program, folder, preload=[library], strict=False, env=env)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]
