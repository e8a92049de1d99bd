import json
import math

import pytest
import torch
import torch.distributed as dist
from cli_calls import assert_refused, vcollect

import vcollect as vc
from vcollect import _backend, _catalog
from vcollect._cli.output import print_json
from vcollect._cli.verify.checks import compare

INF, NAN = math.inf, math.nan
OPERATIONS = {
    *("kl_div", "logsumexp", "all_logsumexp", "log_softmax", "merge_states", "all_merge_states"),
    *("kl_div_with_logits", "jsd_with_logits", "cross_entropy", "token_stats"),
    *("weighted_cross_entropy", "logit_stats", "token_loss", "topk", "topk_kl_div"),
    *("linear_cross_entropy", "linear_kl_div", "linear_token_loss"),
}


def test_every_operation_matches_on_every_split(device):
    ranks = 6  # a grid of 2 by 3, and more ranks than some inputs have rows or columns
    finished = vcollect("verify", "--ranks", ranks, "--device", device, "--json")
    report = finished.json()
    assert [check for check in report["checks"] if not check["ok"]] == []
    assert (finished.code, report["ok"], report["ranks"], report["transport"]) == (0, True, ranks, "virtual")
    on_a_gpu = {"kl_div_from_host"} if device == "cuda" else set()
    assert {check["operation"] for check in report["checks"]} >= OPERATIONS | on_a_gpu
    for operation, shape in [("kl_div", [128, 4096]), ("logsumexp", [4, 10, 32])]:
        checks = [
            check for check in report["checks"] if (check["operation"], check["shape"]) == (operation, shape)
        ]
        assert {check["split"] for check in checks} == {"rows", "columns", "both"}
        assert {check["backend"] for check in checks} == {_backend.backend_name(torch.device(device))}


@pytest.mark.parametrize(("error", "code"), [(0, 0), (1e-3, 1)])
def test_an_operation_with_no_gradient_is_checked_by_its_value(monkeypatch, error, code):
    monkeypatch.setattr(_catalog.KLDivFromHost, "from_host", False)
    monkeypatch.setattr(_catalog, "OPERATIONS", [_catalog.KLDivFromHost])
    monkeypatch.setattr(vc, "kl_div_from_host", lambda *args, **kwargs: vc.kl_div(*args, **kwargs) + error)
    finished = vcollect("verify", "--ranks", 2, "--json")
    assert (finished.code, {check["gradient_error"] for check in finished.json()["checks"]}) == (code, {0})


def test_an_id_that_is_off_by_one_does_not_match(monkeypatch):
    def wrong(*args, **kwargs):
        values, ids = right(*args, **kwargs)
        return values, ids + 1

    right = vc.topk
    monkeypatch.setattr(_catalog, "OPERATIONS", [_catalog.TopK])
    monkeypatch.setattr(vc, "topk", wrong)
    finished = vcollect("verify", "--ranks", 1, "--json")
    assert (finished.code, {check["ok"] for check in finished.json()["checks"]}) == (1, {False})


def test_the_table_has_a_line_for_each_input(monkeypatch):
    monkeypatch.setattr(_catalog, "OPERATIONS", [_catalog.LogSumExp])
    finished = vcollect("verify", "--ranks", 1)
    _setting, _, header, *lines, _, summary = finished.stdout.splitlines()
    assert finished.code == 0
    assert all(column in header for column in ["backend", "value error", "gradient error"])
    assert [line.endswith(" ok") for line in lines] == [True for _ in _catalog.LogSumExp.examples(1)]
    checks = sum(finished.stdout.count(split) for split in (" rows,", "columns"))
    assert summary.startswith(f"{checks} of {checks} checks match")


@pytest.mark.parametrize(
    ("options", "ranks", "has_a_grid"),
    [([], 4, True), (["--ranks=3"], 3, False), (["--ranks=5"], 5, False), (["--ranks=9"], 9, True)],
)
def test_the_defaults_and_the_ranks_that_form_a_grid(tmp_path, options, ranks, has_a_grid):
    torch.save(torch.ones(4, 6), tmp_path / "x.pt")
    report = vcollect("verify", "logsumexp", tmp_path / "x.pt", "--dim=1", "--json", *options).json()
    assert (report["ranks"], report["device"].startswith("cuda")) == (ranks, torch.cuda.is_available())
    assert [check["split"] for check in report["checks"]] == ["rows", "columns"] + ["both"] * has_a_grid


def test_the_built_in_inputs_hold_the_hard_cases():
    inputs = [x for each in _catalog.OPERATIONS for case in each.examples(2) for x in case.inputs]
    floats = [x for x in inputs if x.is_floating_point() and x.numel()]
    for holds in [
        lambda x: x.dtype == torch.bfloat16,
        lambda x: x.shape[-1] % 2 == 1,
        lambda x: 900 < x.min() <= x.max() < 1100,
        *(lambda x, value=value: (x == value).any() for value in (0, INF, -INF)),
        lambda x: x.isnan().any(),
    ]:
        assert any(map(holds, floats))


def test_an_error_is_relative_only_where_the_reference_exceeds_1():
    for expected, error in [(0.5, 0.25), (4.0, 0.0625)]:
        reference = torch.tensor([expected], dtype=torch.float64)
        assert compare(reference + 0.25, reference, torch.tensor(0.125)).tolist() == [error, 2]


def test_json_spells_out_numbers_that_are_not_finite(capsys):
    print_json({"values": [NAN, INF, -INF, 1.5]})
    assert json.loads(capsys.readouterr().out) == {"values": ["NaN", "Infinity", "-Infinity", 1.5]}


FAULTS = {
    "value": lambda y: y + 1e-4,
    "NaN value": lambda y: y + NAN,
    "gradient": lambda y: y.detach() + 1.0001 * (y - y.detach()),
    "NaN gradient": lambda y: y + (y - y.detach()).abs().sqrt(),
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("operation", ["kl_div", "logsumexp"])
def test_a_fault_on_one_rank_gives_exit_1(monkeypatch, tmp_path, operation, fault):
    right = getattr(vc, operation)

    def wrong(*args, **kwargs):
        result = right(*args, **kwargs)
        return FAULTS[fault](result) if dist.get_rank() == 2 else result

    monkeypatch.setattr(vc, operation, wrong)
    p, q = tmp_path / "p.pt", tmp_path / "q.pt"
    for path, logits in zip(
        [p, q], torch.randn(2, 8, 12, generator=torch.Generator().manual_seed(0)), strict=True
    ):
        torch.save(logits.softmax(-1), path)
    argv = ["verify", operation, *([p, q] if operation == "kl_div" else [p, "--dim", 1])]

    finished = vcollect(*argv, "--json")
    assert (finished.code, finished.json()["ok"]) == (1, False)
    assert [check["failed_ranks"] for check in finished.json()["checks"]] == [[2]] * 3
    assert vcollect(*argv).stdout.count("MISMATCH on rank 2") == 3


@pytest.mark.parametrize(
    ("plausible", "caught_by"),
    [
        (lambda x, dim: x.exp().sum(dim).log(), "peaked"),
        (lambda x, dim: x.logsumexp(dim), "close to 1e8"),
        (lambda x, dim: x.double().logsumexp(dim).float(), "inf and NaN"),
    ],
)
def test_the_built_in_inputs_catch_what_random_input_hides(monkeypatch, plausible, caught_by):
    monkeypatch.setattr(_catalog, "OPERATIONS", [_catalog.LogSumExp])
    monkeypatch.setattr(vc, "logsumexp", lambda x, dim, **_: plausible(x, dim))
    checks = vcollect("verify", "--ranks", 1, "--json").json()["checks"]
    passed = {check["input"]: check["ok"] for check in checks if check["operation"] == "logsumexp"}
    assert (passed["random"], passed[caught_by]) == (True, False)


@pytest.mark.parametrize("actual", [1.0, INF, -INF, NAN])
@pytest.mark.parametrize("expected", [1.0, INF, -INF, NAN])
def test_a_special_value_matches_only_itself(actual, expected):
    reference = torch.tensor([2.0, expected], dtype=torch.float64)
    errors = compare(torch.tensor([2.0, actual]), reference, 1e-5 * reference.abs())
    assert errors.tolist() == ([0, 0] if str(actual) == str(expected) else [INF, INF])


@pytest.mark.parametrize("shape", [(0,), (1,), (1, 2)])
def test_a_result_of_another_shape_does_not_match(shape):
    expected = torch.ones(2, dtype=torch.float64)
    assert compare(torch.ones(shape), expected, expected).tolist() == [INF, INF]


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        ([], "COMMAND"),
        (["verify", "--ranks", "0"], "--ranks"),
        (["verify", "--ranks", "two"], "--ranks"),
        (["verify", "--device", "gpu"], "expected cpu, cuda"),
        (["verify", "--device", "cuda:99"], "GPU"),
        (["verify", "softmax"], "kl_div"),
        (["verify", "kl_div", "p.pt"], "Q"),
        (["verify", "logsumexp", "x.pt"], "--dim"),
        (["bench", "--device", "cuda:99"], "GPU"),
    ],
)
def test_bad_usage_gets_one_line(argv, cause):
    assert_refused(vcollect(*argv), cause)


@pytest.mark.parametrize(
    ("command", "mentions"),
    [
        *[
            ("", "verify"),
            ("verify", "torchrun"),
            ("verify kl_div", "--log-input"),
            ("bench", "--no-compile"),
        ],
        *[
            ("run", "--nproc_per_node"),
            ("doctor", "usage: vcollect doctor"),
            ("build", "usage: vcollect build"),
        ],
    ],
)
def test_help(command, mentions):
    finished = vcollect(*command.split(), "--help")
    assert finished.code == 0
    assert mentions in finished.stdout
