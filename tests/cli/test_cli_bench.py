import argparse
import dataclasses
import json
import math

import pytest
import torch
import torch.nn.functional as F
from cli_calls import assert_refused, vcollect

import vcollect as vc
from vcollect import _backend, _catalog
from vcollect._build import BuildError
from vcollect._cli import bench as command
from vcollect._cli.bench import measure, report, sweep, timing
from vcollect._cli.bench.rows import ROWS, USUAL_LOGITS, Mode, Row, usual_rows

ALL_ROWS = dict(ROWS)


def shrunk(row):
    largest = max(65, row.operation.least_classes)
    return dataclasses.replace(row, shape=tuple(min(size, largest) for size in row.shape))


@pytest.fixture(autouse=True)
def small_sizes(monkeypatch):
    """The same rows and code, at sizes that take no time."""
    for device, rows in ALL_ROWS.items():
        monkeypatch.setitem(ROWS, device, [shrunk(row) for row in rows])
        monkeypatch.setitem(USUAL_LOGITS, device, ((65, 65), USUAL_LOGITS[device][1]))
        monkeypatch.setitem(timing.CEILING_BYTES, device, 2**20)
    monkeypatch.setattr(timing, "PINNED_BYTES", 2**20)
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-4)


def bench(*argv, device="cpu"):
    return vcollect("bench", "--device", device, *argv)


def in_two_forms(ours, eager):
    """An operation of one tensor."""

    class Operation(_catalog.LogSumExp):
        def timed(self):
            return ours

        def eager(self):
            return eager

    return Operation()


def test_every_row_is_timed_beside_eager_and_its_ceiling(device):
    finished = bench("--no-compile", "--json", device=device)
    report = finished.json()
    assert finished.code == 0, report
    assert [row["name"] for row in report["rows"]] == [row.name for row in usual_rows(device)]
    for row, entry in zip(usual_rows(device), report["rows"], strict=True):
        ours, eager = entry["timings"]["vcollect"], entry["timings"]["eager"]
        assert row.name in finished.stderr
        assert (entry["status"], set(entry["timings"])) == ("ok", {"vcollect", "eager"})
        assert entry["backend"] == _backend.backend_name(torch.device(device), row.dtype)
        assert entry["speedup_over_eager"] == pytest.approx(eager["time_us"] / ours["time_us"])
        assert (ours["peak_extra_bytes"] is not None) == (device == "cuda")
        assert (entry["scratch_share_of_input"] is not None) == (device == "cuda")
        if row.ceiling:
            limit_us = row.bytes_moved / report["ceilings"][row.ceiling]["bytes_per_second"] * 1e6
            assert entry["share_of_limit"] == pytest.approx(limit_us / ours["time_us"], rel=1e-3)


@pytest.mark.parametrize(
    ("name", "passes"),
    [
        ("kl_div/probs", 2),
        ("logsumexp/dim0", 9 / 8),
        ("logsumexp/short-rows", 1),
        ("logsumexp/width-8", 9 / 8),
        ("cross_entropy/backward", 3),
        ("cross_entropy/width-8", 5),
        ("kl_div_with_logits/forward", 2),
        ("kl_div_with_logits/backward", 5),
        ("jsd_with_logits/backward", 7),
        ("logit_stats/backward", 3),
        ("token_loss/backward", 5),
        ("topk/256-sorted", 1),
        ("merge_states/forward", 9 / 8),
    ],
)
def test_a_limit_counts_the_passes_over_the_input(name, passes):
    (row,) = (row for row in (*ALL_ROWS["cuda"], *sweep.sweep_rows("cuda")) if row.name == name)
    assert row.bytes_moved == passes * math.prod(row.shape) * row.dtype.itemsize


@pytest.mark.parametrize("device_type", ROWS)
def test_every_operation_of_one_device_has_a_row(device_type):
    timed = {row.operation.name for row in usual_rows(device_type)}
    left_out = {"all_logsumexp", "all_merge_states", *["kl_div_from_host"] * (device_type == "cpu")}
    assert {operation.name for operation in _catalog.OPERATIONS} - timed == left_out


@pytest.mark.parametrize(
    ("name", "backward", "on_its_own_thread"),
    [
        ("small-forward", False, True),
        ("small-backward", True, True),
        ("small-calling-thread", True, False),
        ("micro-batch", True, True),
        ("backward", True, True),
    ],
)
def test_how_a_row_runs_backward(monkeypatch, device, name, backward, on_its_own_thread):
    forwards, backwards = set(), []

    def watched(label, loss):
        def call(logits, labels):
            value = loss(logits, labels)
            forwards.add((label, value.requires_grad, torch._C._is_multithreading_enabled()))
            value.register_hook(lambda _: backwards.append(label))
            return value

        return call

    monkeypatch.setitem(ROWS, device, ROWS["cuda"])
    monkeypatch.setattr(vc, "cross_entropy", watched("vcollect", vc.cross_entropy))
    monkeypatch.setattr(F, "cross_entropy", watched("eager", F.cross_entropy))
    (row,) = bench(f"cross_entropy/{name}", "--no-compile", "--json", device=device).json()["rows"]
    assert (row["status"], row["dtype"], row["speedup_over_eager"] > 0) == ("ok", "bfloat16", True)
    assert forwards == {("vcollect", True, on_its_own_thread), ("eager", True, on_its_own_thread)}
    assert set(backwards) == ({"vcollect", "eager"} if backward else set())
    assert torch._C._is_multithreading_enabled()


def test_the_contenders_of_a_small_row_take_turns(monkeypatch):
    order = []

    def batch_seconds(call, calls, device):
        order.append(call)
        return calls * call

    monkeypatch.setattr(timing, "_batches_and_calls", lambda call, device: (2, 5))
    monkeypatch.setattr(timing, "_batch_seconds", batch_seconds)
    # Each contender is a number here: the seconds that it takes.
    assert timing.wall_seconds_in_turns({"a": 1, "b": 2}, torch.device("cpu")) == {"a": 1, "b": 2}
    assert order == [1, 2] * 2 * timing.TURNS_PER_BATCH


def test_a_peer_that_fails_takes_no_turn(monkeypatch):
    monkeypatch.setitem(ROWS, "cpu", ROWS["cuda"])
    monkeypatch.setattr(measure, "_compile", lambda function: raiser(RuntimeError("no triton")))
    (row,) = bench("logsumexp/small", "--json").json()["rows"]
    timed = {name: entry["time_us"] is not None for name, entry in row["timings"].items()}
    assert (row["status"], timed) == ("ok", {"vcollect": True, "eager": True, "compile": False})


def test_the_table_has_a_full_line_per_row(device):
    finished = bench("--no-compile", device=device)
    lines = [line.split() for line in finished.stdout.splitlines() if "/" in line.partition(" ")[0]]
    assert [line[0] for line in lines] == [row.name for row in usual_rows(device)]
    assert {len(line) for line in lines} == {12 if device == "cuda" else 9}
    assert "read ceiling" in finished.stdout


def test_the_best_peer_is_the_faster_one(monkeypatch):
    times = iter([10.0, 80.0, 30.0])
    monkeypatch.setattr(measure, "_time", lambda *_: measure.Timing(next(times)))
    monkeypatch.setattr(measure, "_compile", lambda function: function)
    (row,) = bench("kl_div/probs", "--json").json()["rows"]
    assert (row["speedup_over_eager"], row["speedup_over_best_peer"]) == (8, 3)


@pytest.mark.parametrize("spoil", [lambda y: y * 1.001, lambda y: y * math.nan, lambda y: y[None]])
def test_a_wrong_result_posts_no_time(monkeypatch, spoil):
    monkeypatch.setattr(vc, "logsumexp", lambda x, dim: spoil(torch.logsumexp(x, dim)))
    finished = bench("logsumexp/rows", "--no-compile", "--json")
    (row,) = finished.json()["rows"]
    assert (finished.code, row["status"], row["timings"]) == (1, "wrong", {})


@pytest.mark.parametrize(
    ("ours", "status"), [(lambda x: x.square().sum(), "ok"), (lambda x: (x * x.detach()).sum(), "wrong")]
)
def test_a_row_with_backward_checks_the_gradient(monkeypatch, ours, status):
    operation = in_two_forms(ours, lambda x: (x * x).sum())
    monkeypatch.setitem(ROWS, "cpu", [Row("square", operation, (8, 8), mode=Mode.BACKWARD)])
    assert bench("square", "--no-compile", "--json").json()["rows"][0]["status"] == status


def test_every_result_of_an_operation_is_checked(monkeypatch):
    right = vc.merge_states
    monkeypatch.setattr(vc, "merge_states", lambda values, lse: right(values, lse + 0.01))
    assert bench("merge_states", "--no-compile", "--json").json()["rows"][0]["status"] == "wrong"


@pytest.mark.parametrize(("shift", "status"), [(0, "ok"), (1, "wrong")])
def test_ids_beside_a_loss_have_to_be_equal(monkeypatch, shift, status):
    ids = torch.tensor([10**6])
    operation = in_two_forms(lambda x: (x.sum(), ids + shift), lambda x: (x.sum(), ids))
    monkeypatch.setitem(ROWS, "cpu", [Row("ids", operation, (8, 8), mode=Mode.BACKWARD)])
    assert bench("ids", "--no-compile", "--json").json()["rows"][0]["status"] == status


@pytest.mark.parametrize(
    ("seconds", "plan"), [(1e-5, (9, 10)), (1e-4, (9, 1)), (1.5e-4, (6, 1)), (1, (3, 1))]
)
def test_a_slow_call_is_repeated_less(monkeypatch, seconds, plan):
    monkeypatch.setattr(timing, "_batch_seconds", lambda call, calls, device: calls * seconds)
    assert timing._batches_and_calls(None, torch.device("cpu")) == plan


@pytest.mark.gpu
@pytest.mark.parametrize("copies", [0, 1])
def test_scratch_counts_a_copy_in_forward_but_not_the_gradient(monkeypatch, copies):
    def ours(x):
        x.detach().repeat(copies, 1)
        return vc.logsumexp(x, (0, 1))

    operation = in_two_forms(ours, lambda x: x.logsumexp((0, 1)))
    monkeypatch.setitem(
        ROWS, "cuda", [Row("copies", operation, (1024, 4096), ceiling=None, mode=Mode.BACKWARD)]
    )
    (row,) = bench("copies", "--no-compile", "--json", device="cuda").json()["rows"]
    assert row["scratch_share_of_input"] == pytest.approx(copies, abs=0.1)


def raiser(error):
    def fail(*args, **kwargs):
        raise error

    return fail


@pytest.mark.parametrize(
    ("error", "shown", "code"),
    [(torch.OutOfMemoryError("no room"), "out of memory", 0), (RuntimeError("bad launch"), "failed", 1)],
)
def test_a_row_that_cannot_run_is_reported_and_the_rest_go_on(monkeypatch, error, shown, code):
    monkeypatch.setattr(vc, "kl_div", raiser(error))
    finished = bench("kl_div/probs", "logsumexp/rows", "--no-compile")
    lines = {line.partition(" ")[0]: line for line in finished.stdout.splitlines()}
    assert finished.code == code
    assert shown in lines["kl_div/probs"]
    assert str(error) in lines["kl_div/probs:"]
    assert lines["logsumexp/rows"].endswith("x")


def test_a_peer_or_ceiling_that_fails_is_reported(monkeypatch):
    monkeypatch.setattr(measure, "_compile", raiser(RuntimeError("no triton")))
    monkeypatch.setattr(_backend, "read_all", raiser(BuildError("no compiler")))
    finished = bench("logsumexp/rows")
    assert finished.code == 0
    assert "logsumexp/rows, compile: RuntimeError: no triton" in finished.stdout
    assert "read ceiling: BuildError: no compiler" in finished.stdout


@pytest.mark.parametrize(
    ("patterns", "names"),
    [
        (["kl_div/small"], ["kl_div/small"]),
        (["*/small", "kl_div/small"], ["kl_div/small", "logsumexp/small"]),
        (["kl_div"], ["kl_div/probs", "kl_div/log-probs", "kl_div/small", "kl_div/from-host"]),
    ],
)
def test_rows_are_chosen_by_name_and_listed_without_their_device(patterns, names):
    assert [
        row["name"] for row in bench(*patterns, "--list", "--json", device="cuda").json()["rows"]
    ] == names
    assert [
        line.split()[0] for line in bench(*patterns, "--list", device="cuda").stdout.splitlines()[1:]
    ] == names


def test_an_unknown_row_is_refused():
    assert_refused(bench("kl_div", "softmax"), "'softmax'", "kl_div/probs")


def test_the_sweep_runs_every_kind_of_shape(device, monkeypatch):
    monkeypatch.setitem(sweep.INPUTS, device, (2**14, sweep.INPUTS[device][1]))
    monkeypatch.setattr(sweep, "WIDTHS", (8, 65))
    monkeypatch.setattr(sweep, "LEADING_SIZES", (3,))
    monkeypatch.setattr(sweep, "VOCABULARIES", (257,))
    finished = bench("--sweep", "--no-compile", device=device)
    assert finished.code == 0, finished
    assert finished.stdout.count("of 9 rows measured") == 2
    for name in ("logsumexp/width-65", "logsumexp/leading-3-odd", "kl_div_with_logits/view-257"):
        assert name in finished.stdout


def test_the_sweep_holds_its_size_and_its_views_are_views():
    rows = sweep.sweep_rows("cuda")
    assert all(math.prod(row.shape) * row.dtype.itemsize == pytest.approx(2**30, rel=0.01) for row in rows)
    logits, labels = dataclasses.replace(rows[-2], shape=(2, 3, 5)).inputs(torch.device("cpu"))
    assert (logits.shape, logits.stride(), labels.shape) == ((2, 3, 5), (20, 5, 1), (2, 3))


def test_cliffs_are_named(capsys):
    figures = {"fine": (0.75, 1.0), "slow": (0.74, 2.0), "beaten": (0.9, 0.99), "unmeasured": (None, None)}
    report.print_cliffs(
        [
            measure.Result(name, (), "", "read", share_of_limit=share, speedup_over_best_peer=speedup)
            for name, (share, speedup) in figures.items()
        ]
    )
    assert capsys.readouterr().out.split("\n")[1:-1] == [
        "Under 75% of the limit: 1 of 3 rows measured",
        "  slow",
        "Behind a peer: 1 of 3 rows measured",
        "  beaten",
    ]


def test_another_library_is_timed_only_if_it_is_there_and_right(capsys):
    libraries = {
        "overwrites": lambda row: lambda x: x.exp_().sum(1).log(),
        "right": lambda row: row.operation.eager(),
        "wrong": lambda row: lambda x: x.amax(1),
        "absent": raiser(ImportError("no such module")),
        "unrelated": lambda row: None,
    }
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    args = parser.parse_args(["logsumexp/rows", "--device=cpu", "--no-compile", "--json"])
    assert command.run(args, libraries) == 0
    timings = json.loads(capsys.readouterr().out)["rows"][0]["timings"]
    assert {name: (entry["time_us"] is not None, entry["missing"]) for name, entry in timings.items()} == {
        **dict.fromkeys(["vcollect", "eager", "overwrites", "right"], (True, False)),
        "wrong": (False, False),
        "absent": (False, True),
    }


def test_the_first_call_builds_its_kernels_in_a_cache_of_its_own(native_only, monkeypatch, tmp_path):
    row, cpu = (
        Row("first", _catalog.KLDiv(), (3, 5), ceiling=None, mode=Mode.FIRST_CALL),
        torch.device("cpu"),
    )
    result = measure.measure_row(row, cpu, None, with_compile=True, libraries={})
    assert (result.status, set(result.timings)) == ("ok", {"vcollect", "eager"})
    assert result.speedup_over_eager == result.timings["eager"].time_us / result.timings["vcollect"].time_us

    # This process has its kernels by now. The new one finds none, and so misses the compiler.
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    assert "CXX=" in measure.measure_row(row, cpu, None, with_compile=False, libraries={}).error
