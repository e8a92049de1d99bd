"""`vcollect verify` for the operations on logits and the attention merge."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from cli_calls import assert_refused, assert_verified, vcollect

import vcollect as vc
from vcollect import _catalog

STUDENT, TEACHER = 2 * torch.randn(2, 2, 3, 37, generator=torch.Generator().manual_seed(0))
LABELS = torch.tensor([[0, 36, 5], [20, 5, 11]])


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(STUDENT, TEACHER, LABELS)


def save(*tensors):
    for name, tensor in zip(["s.pt", "t.pt", "y.pt"], tensors, strict=True):
        torch.save(tensor, name)


def kl(p, q):
    return F.kl_div(q.log(), p, reduction="none").sum(-1).mean()


def test_divergences_take_their_options():
    s, t = (STUDENT.double() / 2).softmax(-1), (TEACHER.double() / 2).softmax(-1)
    files, mixture = ["s.pt", "t.pt", "--temperature", 2], 0.25 * t + 0.75 * s
    assert_verified("kl_div_with_logits", *files, value=kl(t, s))
    assert_verified("kl_div_with_logits", *files, "--reverse", value=kl(s, t))
    assert_verified("jsd_with_logits", *files, "--beta", 1, value=kl(s, t))
    assert_verified(
        "jsd_with_logits", *files, "--beta", 0.25, value=kl(t, mixture) / 4 + 0.75 * kl(s, mixture)
    )


@pytest.mark.parametrize("dtype", [">i8", "uint16"])
def test_labels_take_their_options(dtype):
    np.save("y.npy", LABELS.numpy().astype(dtype))
    files = ["s.pt", "y.npy", "--ignore-index", 5]
    loss = F.cross_entropy(STUDENT.flatten(0, 1), LABELS.flatten(), ignore_index=5, label_smoothing=0.2)
    assert_verified("cross_entropy", *files, "--label-smoothing", 0.2, value=loss)
    assert_verified("token_stats", *files, "--temperature", 0.5)


@pytest.mark.parametrize(
    "argv",
    [
        "log_softmax s.pt",
        "kl_div_with_logits s.pt t.pt",
        "jsd_with_logits s.pt t.pt",
        "cross_entropy s.pt y.pt",
        "token_stats s.pt y.pt",
    ],
)
def test_a_vector_is_one_row(argv):
    save(STUDENT[0, 1].double(), TEACHER[0, 1].double(), LABELS[0, 1])
    assert {tuple(check["shape"]) for check in assert_verified(*argv.split())} == {(1, 37)}


def test_minus_infinity_is_refused_only_where_the_divergence_is_infinite():
    torch.save(TEACHER.index_fill(-1, torch.tensor([4]), -math.inf), "t.pt")
    assert_verified("kl_div_with_logits", "s.pt", "t.pt")
    assert_verified("jsd_with_logits", "t.pt", "s.pt")
    for argv in (["t.pt", "s.pt"], ["s.pt", "t.pt", "--reverse"]):
        assert_refused(vcollect("verify", "kl_div_with_logits", *argv), "t.pt holds -inf at [0, 0, 4]")


def test_a_mask_of_the_lowest_float_overflows_where_the_loss_gives_it_weight():
    torch.save(STUDENT.index_fill(-1, torch.arange(1, 5), torch.finfo(torch.float32).min), "s.pt")
    assert_verified("cross_entropy", "s.pt", "y.pt")
    for argv in ("cross_entropy s.pt y.pt --label-smoothing 0.1", "kl_div_with_logits s.pt t.pt"):
        finished = vcollect("verify", *argv.split())
        assert (finished.code, "MISMATCH" in finished.stdout) == (1, True)


@pytest.mark.parametrize(
    ("argv", "content", "cause"),
    [
        ("cross_entropy s.pt bad.pt", LABELS.float(), "float32 values, expected one of int64"),
        ("cross_entropy s.pt bad.pt", LABELS.T, "is 3x2, expected 2x3"),
        ("cross_entropy s.pt bad.pt", LABELS + 1, "37 at [0, 1], expected 0 to 36"),
        ("token_stats s.pt bad.pt", LABELS - 1, "-1 at [0, 0], expected 0 to 36, or -100 (--ignore-index)"),
        ("log_softmax bad.pt", torch.tensor([0, math.inf]), "inf at [1]"),
        ("log_softmax bad.pt", torch.tensor([[0.0], [-math.inf]]), "-inf at [1, 0], and in all of that row"),
        ("jsd_with_logits s.pt bad.pt", TEACHER[0], "s.pt is 2x3x37 and bad.pt is 3x37"),
        ("jsd_with_logits s.pt t.pt --beta 1.5", None, "--beta: expected a number from 0 to 1"),
        ("token_stats s.pt y.pt --temperature 0", None, "--temperature: expected a positive number"),
        (
            "token_stats s.pt y.pt --temperature hot",
            None,
            "--temperature: expected a positive number, got 'hot'",
        ),
        (f"token_stats s.pt y.pt --ignore-index {2**63}", None, "expected a 64-bit integer"),
    ],
)
def test_bad_input_gets_one_line_that_names_the_cause(argv, content, cause):
    torch.save(content, "bad.pt")
    assert_refused(vcollect("verify", *argv.split()), cause)


def steeper(y):
    """The same value, with a gradient that is 0.1% too large."""
    return y.detach() + 1.001 * (y - y.detach())


@pytest.mark.parametrize("spoil", [lambda y: y + 1e-3 * y.detach(), steeper], ids=["value", "gradient"])
@pytest.mark.parametrize(
    ("operation", "result"),
    [
        ("log_softmax", None),
        ("kl_div_with_logits", None),
        ("jsd_with_logits", None),
        ("cross_entropy", None),
        *(("token_stats", result) for result in range(3)),
        *(("merge_states", result) for result in range(2)),
        ("all_merge_states", 0),
    ],
)
def test_a_small_fault_in_any_result_is_a_mismatch(monkeypatch, operation, result, spoil):
    right = getattr(vc, operation)

    def wrong(*args, **kwargs):
        y = right(*args, **kwargs)
        return spoil(y) if result is None else [spoil(x) if i == result else x for i, x in enumerate(y)]

    (listed,) = (each for each in _catalog.OPERATIONS if each.name == operation)
    case = next(case for case in listed.examples(2) if "+1000" in case.name)
    monkeypatch.setattr(listed, "examples", lambda ranks: [case])
    monkeypatch.setattr(_catalog, "OPERATIONS", [listed])
    monkeypatch.setattr(vc, operation, wrong)
    finished = vcollect("verify", "--ranks", 2, "--json")
    assert (finished.code, {check["ok"] for check in finished.json()["checks"]}) == (1, {False})
