"""With a CUDA build of torch, installing vcollect is all that a GPU user has to do."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import vcollect
from vcollect._build import cache

FIRST_LOSS = """
import torch, torch.nn.functional as F, vcollect as vc

torch.manual_seed(0)
logits = torch.randn(16, 1000, device="cuda", requires_grad=True)
labels = torch.randint(1000, (16,), device="cuda")
loss, expected = vc.cross_entropy(logits, labels), F.cross_entropy(logits.double(), labels)
torch.testing.assert_close(loss, expected.float())
torch.testing.assert_close(torch.autograd.grad(loss, logits), torch.autograd.grad(expected, logits))
"""


@pytest.mark.gpu
def test_first_loss_and_backward_run_natively_with_an_empty_cache_and_no_compiler():
    environment = {
        name: value for name, value in os.environ.items() if name not in ("CUDA_HOME", "CUDA_PATH")
    }
    finished = subprocess.run(
        [sys.executable, "-c", FIRST_LOSS],
        cwd=Path(vcollect.__file__).parents[1],
        env={**environment, "PATH": os.devnull, "VCOLLECT_BACKEND": "native"},
        capture_output=True,
        text=True,
    )
    assert finished.returncode == 0, finished.stderr
    assert "FallbackWarning" not in finished.stderr
    assert [path.suffix for path in cache.stored_files()] == [".cubin", ".cubin"]  # forward and backward
