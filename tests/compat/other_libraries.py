"""Runs other libraries in processes of their own, since they are slow to import and keep global state.

Each run_*.py runs a library beside the manual's recipe and saves the results, which the tests compare.
"""

import sys
from pathlib import Path

import torch
from real_ranks import run_launcher, torchrun


def results_of(program: str, folder: Path, ranks: int) -> list[dict]:
    """Runs a program on the CPU, and returns what each rank saved in `folder`."""
    env = {
        "CUDA_VISIBLE_DEVICES": "",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "TORCHDYNAMO_DISABLE": "1",  # Megatron and verl would spend most of the test compiling
        "TRITON_INTERPRET": "1",
    }
    command = [Path(__file__).with_name(program), folder]
    if ranks == 1:
        finished = run_launcher([sys.executable, *command], timeout=400, env=env)
    else:
        finished = torchrun(ranks, *command, timeout=400, env=env)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]
