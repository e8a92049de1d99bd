"""`vcollect verify` on the files that users have: a right answer, or one line that names the cause."""

import math
import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_calls import assert_refused, assert_verified, vcollect

P, Q = (2 * torch.randn(2, 5, 37, generator=torch.Generator().manual_seed(0))).softmax(-1)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(P, "p.pt")
    torch.save(Q, "q.pt")


def kl(p, q):
    return F.kl_div(p.double().log(), q.double(), reduction="batchmean")


def save_npy(array, path):
    with Path(path).open("wb") as file:
        np.save(file, array)


def save_npz(path, save=np.savez, **arrays):
    with Path(path).open("wb") as file:
        save(file, **{name: np.asarray(array) for name, array in arrays.items()})


def save_safetensors(path, metadata=None, **tensors):
    pytest.importorskip("safetensors.torch").save_file(tensors, path, metadata)


def save_safetensors_that_start_like_a_pickle(path):
    for length in range(256):
        save_safetensors(path, {"note": "x" * length}, p=P)
        if Path(path).read_bytes()[0] == 0x80:
            return
    pytest.fail("no header had that length")


def save_as_if_from_a_gpu(path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch.serialization, "location_tag", lambda storage: "cuda:7")
        torch.save(P, path)
    assert b"cuda:7" in Path(path).read_bytes()


READABLE = {
    "pt": lambda path: torch.save(P, path),
    "from a GPU": save_as_if_from_a_gpu,
    "parameter": lambda path: torch.save(torch.nn.Parameter(P), path),
    "transposed": lambda path: torch.save(P.T.contiguous().T, path),
    "sparse": lambda path: torch.save(P.to_sparse(), path),
    "dict with one tensor": lambda path: torch.save({"step": 3, "probs": P}, path),
    "list with one tensor": lambda path: torch.save([3, P], path),
    "npy": lambda path: save_npy(P.numpy(), path),
    "npz": lambda path: save_npz(path, p=P),
    "compressed npz": lambda path: save_npz(path, np.savez_compressed, p=P),
    "safetensors": lambda path: save_safetensors(path, p=P),
    "safetensors like a pickle": save_safetensors_that_start_like_a_pickle,
    "big-endian": lambda path: save_npy(P.numpy().astype(">f4"), path),
    "Fortran order": lambda path: save_npy(np.asfortranarray(P.numpy()), path),
    "float64 beside float32": lambda path: save_npy(P.double().numpy(), path),
}


@pytest.mark.parametrize("form", READABLE)
def test_every_form_of_a_tensor_gives_the_same_answer(form):
    READABLE[form]("file")
    assert_verified("kl_div", "file", "q.pt", value=kl(P, Q))


@pytest.mark.parametrize("save", [save_npz, save_safetensors, lambda path, **both: torch.save(both, path)])
def test_a_name_chooses_among_several_tensors(save):
    save("at 12:30", **{"p": P, "layer:q": Q})
    assert_verified("kl_div", "at 12:30:p", "at 12:30:layer:q", value=kl(P, Q))
    assert_refused(vcollect("verify", "kl_div", "at 12:30", "q.pt"), "'p'", "'layer:q'", "FILE:NAME")
    assert_refused(vcollect("verify", "kl_div", "at 12:30:r", "q.pt"), "has no 'r'", "'layer:q'")
    assert_refused(vcollect("verify", "kl_div", "p.pt:p", "q.pt"), "leave out ':p'")


def test_safetensors_may_hold_bf16_logits_and_their_labels():
    logits, labels = P.log().bfloat16(), torch.arange(5, dtype=torch.int32)
    save_safetensors("batch", logits=logits, labels=labels)
    expected = F.cross_entropy(logits.double(), labels.long())
    assert_verified("cross_entropy", "batch:logits", "batch:labels", value=expected)


def test_a_safetensors_file_names_the_package_that_it_needs(monkeypatch):
    Path("file").write_bytes((2).to_bytes(8, "little") + b"{}")
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert_refused(vcollect("verify", "kl_div", "file", "q.pt"), "pip install safetensors")


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_other_dtypes(device, dtype):
    torch.save(P.to(dtype), "p.pt")
    torch.save(Q.to(dtype), "q.pt")
    checks = assert_verified("kl_div", "p.pt", "q.pt", "--device", device, value=kl(P.to(dtype), Q.to(dtype)))
    assert f"torch.{checks[0]['dtype']}" == str(dtype)
    torch.save(5 * P.log().to(dtype), "x.pt")
    assert_verified("logsumexp", "x.pt", "--dim", -1, "--device", device)


def test_log_probabilities():
    torch.save(P.log(), "log_p.pt")
    torch.save(Q.log(), "log_q.pt")
    assert_verified("kl_div", "log_p.pt", "q.pt", "--log-input", value=kl(P, Q))
    assert_verified("kl_div", "p.pt", "log_q.pt", "--log-target", value=kl(P, Q))
    assert_refused(vcollect("verify", "kl_div", "log_p.pt", "q.pt"), "log_p.pt", "at [0, 0]", "--log-input")
    assert_refused(vcollect("verify", "kl_div", "p.pt", "log_q.pt"), "log_q.pt", "--log-target")


@pytest.mark.parametrize(("p", "log_q", "value"), [(0, -1e9, 0), (0, -2000, math.inf), (1e-38, -110, 0)])
def test_a_log_target_that_is_masked_or_underflows(p, log_q, value):
    torch.save(torch.tensor([[p, 1.0]]), "p.pt")
    torch.save(torch.tensor([[log_q, 0.0]]), "log_q.pt")
    assert_verified("kl_div", "p.pt", "log_q.pt", "--log-target", value=value)


@pytest.mark.parametrize(
    ("p", "q", "value"),
    [
        (P[0], Q[0], kl(P[:1], Q[:1])),
        (P[None], Q[None], 5 * kl(P, Q)),
        (1e4 * P, 1e4 * Q, 1e4 * kl(P, Q)),
        (torch.tensor([[0.0, 1.0]]), torch.tensor([[0.5, 0.5]]), math.inf),
        (torch.tensor([[0.0, 0.5, 0.5]]), torch.tensor([[0.0, 0.0, 1.0]]), math.log(2)),
    ],
    ids=["one row", "three dimensions", "counts", "infinite", "zeros"],
)
def test_unusual_distributions(p, q, value):
    torch.save(p, "p.pt")
    torch.save(q, "q.pt")
    assert_verified("kl_div", "p.pt", "q.pt", value=value)


@pytest.mark.parametrize("dim", [0, 1, -1])
def test_logsumexp_over_any_dimension_of_masked_logits(dim):
    x = torch.stack([P, Q]).log()
    x[0] = torch.finfo(torch.float32).min
    torch.save(x, "x.pt")
    checks = assert_verified("logsumexp", "x.pt", "--dim", dim)
    assert [check["split"] for check in checks] == ["rows", "columns", "both"]


def test_logsumexp_of_a_vector():
    torch.save(torch.tensor([-math.inf, -math.inf, 0, 1]), "x.pt")
    assert_verified("logsumexp", "x.pt", "--dim", 0, value=math.log(1 + math.e))


def test_options_may_come_before_or_after_the_operation():
    report = vcollect("verify", "--ranks", 2, "--json", "kl_div", "p.pt", "q.pt", "--device", "cpu").json()
    assert (report["ranks"], report["device"]) == (2, "cpu")


def truncated(form, keep):
    def write(path):
        READABLE[form](path)
        path.write_bytes(path.read_bytes()[:keep])

    return write


def extended(form, more=None):
    """Saved twice to one file, or once with more bytes after it."""

    def write(path):
        READABLE[form](path)
        path.write_bytes(path.read_bytes() + (more or path.read_bytes()))

    return write


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("mark"),)


UNREADABLE = {
    "missing": (lambda path: None, "No such file"),
    "directory": (Path.mkdir, "Is a directory"),
    "empty": (Path.touch, "is empty"),
    "text": (lambda path: path.write_text("0.1,0.9\n"), "not a .pt, .safetensors, .npy or .npz file"),
    "cut pt": (truncated("pt", -100), "truncated"),
    "old pt": (lambda path: torch.save(P, path, _use_new_zipfile_serialization=False), "before 1.6"),
    "cut npy": (truncated("npy", -100), "truncated"),
    "cut npy header": (truncated("npy", 30), "truncated"),
    "cut npz": (truncated("npz", -100), "truncated"),
    "cut safetensors": (truncated("safetensors", -100), "truncated"),
    "npy twice": (extended("npy"), "more than one array"),
    "npy and more": (extended("npy", b"more"), "after the end of its array"),
    "pt twice": (extended("pt"), "more than one archive"),
    "npz twice": (extended("npz"), "more than one archive"),
    "safetensors twice": (extended("safetensors"), "damaged"),
    "code in an npz": (lambda path: save_npz(path, p=[LeavesAMark()]), "pickled objects"),
    "text in an npz": (lambda path: save_npz(path, p=["a"]), "str32 values"),
    "state dict": (lambda path: torch.save({"weight": P, "bias": Q}, path), "keys ['weight', 'bias']"),
    "list": (lambda path: torch.save([P, Q], path), "type list"),
    "module": (lambda path: torch.save(torch.nn.ReLU(), path), "pickled torch.nn.modules.activation.ReLU"),
    "array in a pt": (lambda path: torch.save(P.numpy(), path), "pickled numpy"),
    "plain pickle": (lambda path: path.write_bytes(pickle.dumps(P)), "plain pickle"),
    "code in a pt": (lambda path: torch.save(LeavesAMark(), path), "pickled"),
    "code in an npy": (lambda path: save_npy(np.array([LeavesAMark()]), path), "pickled objects"),
    "integer array": (lambda path: save_npy(np.ones((5, 37), np.int64), path), "int64"),
    "complex": (lambda path: torch.save(P.cfloat(), path), "complex64"),
    "meta": (lambda path: torch.save(P.to("meta"), path), "meta tensor"),
    "scalar": (lambda path: torch.save(P.sum(), path), "scalar"),
    "no elements": (lambda path: torch.save(P[:0], path), "no elements"),
    "NaN": (lambda path: torch.save(P.where(P[3, 4] != P, math.nan), path), "nan at [3, 4]"),
    "infinity": (lambda path: torch.save(P.where(P[3, 4] != P, math.inf), path), "inf at [3, 4]"),
    "other shape": (lambda path: torch.save(P.T, path), "is 37x5 and q.pt is 5x37"),
}


@pytest.mark.parametrize("form", UNREADABLE)
def test_a_bad_file_gets_one_line_that_names_the_cause(form, recwarn):
    write, cause = UNREADABLE[form]
    write(Path("bad.pt"))
    assert_refused(vcollect("verify", "kl_div", "bad.pt", "q.pt"), "bad.pt", cause)
    assert not Path("mark").exists()
    assert not recwarn


@pytest.mark.parametrize("dim", [2, -3])
def test_a_dimension_out_of_range_is_refused(dim):
    assert_refused(vcollect("verify", "logsumexp", "p.pt", "--dim", dim), f"--dim is {dim}", "-2 to 1")


@pytest.mark.parametrize(
    ("argv", "content", "cause"),
    [
        ("cross_entropy p.pt bad.pt", torch.full((5,), -100), "every label is -100"),
        ("token_stats p.pt bad.pt --ignore-index 0", torch.zeros(5, dtype=torch.int64), "every label is 0"),
        ("kl_div p.pt bad.pt", 0 * Q, "every probability of the target is 0"),
        ("kl_div p.pt bad.pt --log-target", Q - 1e9, "every probability of the target is 0"),
        ("logsumexp bad.pt --dim 1", P - math.inf, "no finite value"),
        ("logsumexp bad.pt --dim 1", P.index_fill(1, torch.tensor(3), math.inf), "no finite value"),
        ("jsd_with_logits p.pt bad.pt --temperature 1e-320", Q, "no finite value"),
    ],
)
def test_a_run_that_would_compare_nothing_does_not_pass(argv, content, cause):
    torch.save(content, "bad.pt")
    assert_refused(vcollect("verify", *argv.split()), "bad.pt", "nothing to compare", cause)
