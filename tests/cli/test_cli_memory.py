"""When memory runs out, `vcollect verify` says so in one line."""

import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from cli_calls import vcollect

import vcollect as vc
from vcollect._catalog import LogSumExp

TOO_MANY = 2**58  # more floats than any address space holds, so that no memory is touched


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_tensor(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(torch.randn(4, 6), "x.pt")


def failure_of(*argv):
    finished = vcollect("verify", "logsumexp", *argv, "--dim=0")
    assert (finished.code, finished.stdout) == (1, "")
    (line,) = finished.stderr.splitlines()
    return line


def save_large_npy():
    with Path("large").open("wb") as file:
        header = {"descr": "<f4", "fortran_order": False, "shape": (TOO_MANY,)}
        np.lib.format.write_array_header_1_0(file, header)


def save_large_npz():
    save_large_npy()
    array = Path("large").read_bytes()
    with zipfile.ZipFile("large", "w") as archive:
        archive.writestr("x.npy", array)


def save_large_sparse_tensor():
    torch.save(torch.sparse_coo_tensor([[0]], [1.0], (TOO_MANY,), check_invariants=True), "large")


@pytest.mark.parametrize("save", [save_large_npy, save_large_npz, save_large_sparse_tensor])
def test_on_loading(save):
    save()
    assert "not enough host memory to load large: take fewer rows" in failure_of("large")


def test_in_the_reference(monkeypatch):
    monkeypatch.setattr(LogSumExp, "reference", lambda *_: torch.empty(TOO_MANY))
    assert "not enough host memory to compute the float64 reference" in failure_of("x.pt")


def test_in_a_check_on_one_rank(monkeypatch, device):
    right = vc.logsumexp

    def greedy(x, *args, **kwargs):
        return x.new_empty(TOO_MANY) if dist.get_rank() == 2 else right(x, *args, **kwargs)

    monkeypatch.setattr(vc, "logsumexp", greedy)
    where = {"cpu": "host", "cuda": "GPU"}[device]
    line = failure_of("x.pt", "--device", device)
    assert f"not enough {where} memory to check logsumexp (x.pt) on rank 2" in line


def fail_with(monkeypatch, error):
    def fail(*args, **kwargs):
        raise error

    monkeypatch.setattr(vc, "logsumexp", fail)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.\nSee the documentation"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
def test_the_other_ways_in_which_a_gpu_says_so(monkeypatch, error):
    fail_with(monkeypatch, error)
    line = failure_of("x.pt")
    assert ("not enough GPU memory" in line, "--device cpu" in line) == (True, True)


def test_another_error_keeps_its_traceback(monkeypatch):
    fail_with(monkeypatch, RuntimeError("CUDA error: an illegal memory access was encountered"))
    with pytest.raises(RuntimeError, match="illegal memory access"):
        failure_of("x.pt")
