"""The scripts in benchmarks/ run, at sizes that take no time. No test looks at a time."""

import importlib
import importlib.util
import itertools
import json
import runpy
import shutil
import sys

import pytest
import torch
from libraries import require
from real_ranks import ROOT, TESTS, forked_torchrun, run_launcher

import vcollect as vc
from vcollect._cli.bench import sweep, timing

BENCHMARKS = ROOT / "benchmarks"
ON_THE_CPU = {"CUDA_VISIBLE_DEVICES": ""}
HAS_MEGATRON = importlib.util.find_spec("megatron") is not None


def output_of(finished):
    assert finished.returncode == 0, finished.stdout + finished.stderr
    return finished.stdout


def test_a_peer_is_timed_or_reported_as_missing():
    strictly = [sys.executable, TESTS / "strict_exit.py"]
    command = [*strictly, BENCHMARKS / "peers.py", "cross_entropy", "--no-compile", "--json"]
    (row,) = json.loads(output_of(run_launcher(command, env=ON_THE_CPU)))["rows"]
    megatron = row["timings"]["megatron"]
    assert (megatron["time_us"] is not None, megatron["missing"]) == (HAS_MEGATRON, not HAS_MEGATRON)


def test_the_loss_on_real_ranks():
    sizes = ["--tokens", 1, 5, "--classes=10", "--rounds=1"]
    lines = output_of(
        forked_torchrun(2, BENCHMARKS / "split_vocabulary.py", *sizes, env=ON_THE_CPU)
    ).splitlines()
    assert [line.split()[0] for line in lines[-2:]] == ["1", "5"]
    assert ("missing" in lines[-1]) != HAS_MEGATRON


def test_the_cost_of_watching():
    finished = forked_torchrun(2, BENCHMARKS / "watching.py", "--rounds=1", "--calls=2", env=ON_THE_CPU)
    *_, barrier, verdict = finished.stdout.splitlines()
    assert barrier.startswith("barrier"), finished.stderr
    assert verdict.startswith("MISSED" if finished.returncode else "ok")


def run_script(monkeypatch, path, *arguments):
    monkeypatch.syspath_prepend(BENCHMARKS)
    monkeypatch.setattr(sys, "argv", [str(word) for word in (path, *arguments)])
    runpy.run_path(str(path), run_name="__main__")


def test_the_merge_of_up_to_1024_states(device, native_only, monkeypatch, capsys):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-4)
    run_script(monkeypatch, BENCHMARKS / "merge.py", "--tokens=3", "--classes=2000", "--device", device)
    lines = capsys.readouterr().out.splitlines()[2:]
    assert [int(line.split()[0]) for line in lines] == [2**power for power in range(1, 11)]


def test_the_slow_shapes(native_only, monkeypatch, capsys):
    monkeypatch.setattr(timing, "BATCH_SECONDS", 1e-4)
    monkeypatch.setitem(timing.CEILING_BYTES, "cpu", 2**14)
    monkeypatch.setitem(sweep.INPUTS, "cpu", (2**14, torch.float32))
    run_script(monkeypatch, BENCHMARKS / "slow_shapes.py", "--device=cpu")
    assert capsys.readouterr().out.count("% of the limit") == 17


@pytest.fixture
def chart(tmp_path, monkeypatch):
    """Runs chart.py in a copy of the checkout, and returns the page and the picture."""
    pytest.importorskip("matplotlib", reason="needs the dev extra")
    for folder in ("benchmarks", "docs"):
        shutil.copytree(ROOT / folder, tmp_path / folder)

    def run(*results):
        (file := tmp_path / "results.json").write_text(json.dumps(results[0] if results else None))
        run_script(monkeypatch, tmp_path / "benchmarks" / "chart.py", *[file][: len(results)])
        return [(tmp_path / "docs" / name).read_text() for name in ("benchmarks.md", "speed.svg")]

    return run


def results(**changes):
    times = {"vcollect": 100, "eager": 1250, "liger": 200, "megatron": None}
    row = {"name": "loss/large", "shape": [4, 8], "dtype": "bfloat16", "backend": "cuda", "status": "ok"}
    row |= {"share_of_limit": 0.83, "timings": {name: {"time_us": time} for name, time in times.items()}}
    small = row | {"name": "loss/small", "share_of_limit": None, "timings": {"vcollect": {"time_us": 7}}}
    setting = {"device": "cuda", "device_name": "A card", "torch": "2.11"}
    return {**setting, "ceilings": {"read": {"bytes_per_second": 3e12}}, "rows": [row | changes, small]}


def labels(picture):
    return [line.split(">")[1] for line in picture.splitlines() if "</text>" in line]


def test_the_readmes_chart_is_that_of_the_table(chart):
    page, picture = chart()
    assert page == (ROOT / "docs" / "benchmarks.md").read_text()
    assert labels(picture) == labels((ROOT / "docs" / "speed.svg").read_text()) != []


def test_new_results_replace_the_table_and_the_chart(chart):
    page, picture = chart(results())
    assert "A card, torch 2.11: 3000 GB/s to read." in page
    assert "| Over eager | Over liger |\n" in page
    assert "| `loss/large` | bf16 4×8 | 100 | 83% | 12.5× | 2× |\n" in page
    assert "## Virtual ranks" in page
    assert "83%" in picture
    assert "loss/small" not in picture
    assert chart() == [page, picture]


@pytest.mark.parametrize("bad", [results(status="wrong"), results(backend="torch"), {"rows": 3}, []])
def test_bad_results_change_nothing(chart, tmp_path, bad):
    with pytest.raises(SystemExit, match="2"):
        chart(bad)
    for name in ("benchmarks.md", "speed.svg"):
        assert (tmp_path / "docs" / name).read_bytes() == (ROOT / "docs" / name).read_bytes()


@pytest.fixture
def layer_bench(monkeypatch):
    """Imports a module of the output layer's benchmark."""
    monkeypatch.syspath_prepend(BENCHMARKS)
    return lambda name: importlib.import_module(f"layer_bench.{name}")


@pytest.fixture
def output_layer(monkeypatch, tmp_path):
    """Runs output_layer.py on the CPU, and returns its JSON."""

    def run(*arguments, status=0):
        file = tmp_path / "layer.json"
        options = ["--device=cpu", "--rounds=1", "--json", file]
        with pytest.raises(SystemExit, match=f"^{status}$"):
            run_script(monkeypatch, BENCHMARKS / "output_layer.py", *arguments, *options)
        return json.loads(file.read_text()) if file.exists() else None

    return run


def test_every_row_of_the_output_layer_agrees_with_float64(output_layer, layer_bench, monkeypatch):
    monkeypatch.setattr(layer_bench("work"), "CHUNK", 16)  # uneven chunks, the first of them all ignored
    results = output_layer("*", "--sweep", "--growth", "--peers=none")
    assert [len(results[part]) for part in ("rows", "sweep", "growth")] == [16, 1, 4]
    for row in results["rows"]:
        gradients = {"no-grad": 0, "frozen": 1}.get(row["name"].partition("/")[0], 2)
        assert row["contenders"].pop("products")["ratio"] == 1
        for result in row["contenders"].values():
            assert len(result["errors"]) == gradients
            assert all(1e-4 < error < 2e-2 for error in result["errors"]), row


def test_a_peer_that_is_missing_or_wrong_or_raises_is_reported(
    output_layer, layer_bench, monkeypatch, capsys
):
    peers, plain = layer_bench("peers"), layer_bench("contenders").Torch()

    def cross_entropy(self, *arguments):
        if self.settings:
            raise RuntimeError("too large")
        return 1.5 * plain.cross_entropy(*arguments)

    monkeypatch.setattr(peers.Verl, "load", lambda: peers.import_alone("absent_package.kernels"))
    monkeypatch.setattr(peers.Unsloth, "load", lambda: None)
    monkeypatch.setattr(peers.Unsloth, "version", lambda: "1")
    monkeypatch.setattr(peers.Unsloth, "cross_entropy", cross_entropy)
    (row,) = output_layer("mean/large", "--chunk-size=7", "--peers", "verl", "unsloth")["rows"]
    assert list(row["contenders"]) == ["products", "vcollect 7", "torch", "Unsloth", "Unsloth 4096"]
    assert row["contenders"]["Unsloth"]["errors"] == pytest.approx([0.5, 0.5], abs=0.01)
    printed = capsys.readouterr().out
    assert "verl is missing: ModuleNotFoundError: No module named 'absent_package'" in printed
    assert "failed: RuntimeError: too large" in printed


def test_a_failure_of_vcollect_or_an_unknown_row_fails_the_run(output_layer, monkeypatch):
    assert output_layer("no-such-row", status=2) is None
    monkeypatch.setattr(vc, "kl_div_with_logits", None)
    kl, jsd = output_layer("kl", "jsd", "--peers=none", "--no-errors", status=1)["rows"]
    assert "failure" in kl["contenders"]["vcollect"]
    assert "ms" in jsd["contenders"]["vcollect"]


def test_contenders_take_turns_and_each_follows_every_other(layer_bench):
    order = []
    steps = {name: lambda name=name: order.append(name) for name in "abc"}
    layer_bench("measure").take_turns(steps, torch.device("cpu"), rounds=8)
    assert [sorted(order[start : start + 3]) for start in range(0, len(order), 3)] == [list("abc")] * 8
    assert set(itertools.pairwise(order)) >= set(itertools.permutations("abc", 2))


def layer_results(liger_ms=90, liger_mib=1000, **changes):
    def result(library, ms, peak_mib, **settings):
        figures = {"ms": ms, "ratio": ms / 50, "peak_mib": peak_mib, "errors": [0.002, 0.003]}
        return {"library": library, "settings": settings, **figures}

    contenders = {
        "products": result("products", 50, 5000),
        "vcollect": result("vcollect", 60, 2000),
        "Liger 8": result("Liger", liger_ms, liger_mib, chunk_mem_const="8"),
        "verl": {"library": "verl", "settings": {}, "failure": "AssertionError"},
    }
    row = {"name": "mean/large", "size": [2, 3, 4], "products": 3, "contenders": contenders}
    setting = {
        "device": "cuda",
        "device_name": "A card",
        "torch": "2.11",
        "peers": {"Liger": {"version": "1"}},
    }
    return {**setting, "rows": [row], "sweep": [], "growth": []} | changes


@pytest.fixture
def layer_chart(tmp_path, monkeypatch):
    """Runs `chart.py --output-layer` beside a page of two markers, and returns the page and the picture."""
    pytest.importorskip("matplotlib", reason="needs the dev extra")
    for folder in ("benchmarks", "docs"):
        (tmp_path / folder).mkdir()
    script = shutil.copy(BENCHMARKS / "chart.py", tmp_path / "benchmarks")
    markers = "<!-- chart.py: output layer start -->\n<!-- chart.py: output layer end -->\n"
    (tmp_path / "docs" / "benchmarks.md").write_text(f"Before\n{markers}After\n")

    def run(*runs):
        files = [tmp_path / f"{number}.json" for number in range(len(runs))]
        for file, results in zip(files, runs, strict=True):
            file.write_text(json.dumps(results))
        run_script(monkeypatch, script, "--output-layer", *files)
        return [(tmp_path / "docs" / name).read_text() for name in ("benchmarks.md", "output-layer.svg")]

    return run


def test_the_page_says_where_a_peer_wins(layer_chart):
    page, picture = layer_chart(layer_results())
    assert "| `mean/large` | 2×3×4 | 3 in 50.0 ms | 1.20×, 2000 MiB, 2.0/3.0‰ |" in page
    assert "**Smaller:** Liger `chunk_mem_const=8`: 1.80×, 1000 MiB" in page
    assert "**Faster" not in page
    assert "- verl failed in `mean/large`: `AssertionError`" in page
    assert ">Liger<" in picture
    page, _ = layer_chart(layer_results(), layer_results(liger_ms=55, liger_mib=3000))
    assert (page.count("**Faster"), page.count("**Smaller")) == (1, 0)
    assert page.startswith("Before\n")
    assert page.endswith("After\n")


@pytest.mark.parametrize("bad", [{"device": "cpu"}, {"device_name": "Another card"}, {"rows": 3}])
def test_bad_results_of_the_output_layer_change_nothing(layer_chart, tmp_path, bad):
    with pytest.raises(SystemExit, match="2"):
        layer_chart(layer_results(), layer_results(**bad))
    assert [file.read_text().count("\n") for file in (tmp_path / "docs").iterdir()] == [4]


def test_a_llama_is_planned_and_a_trace_is_drawn(monkeypatch, tmp_path):
    command = [sys.executable, BENCHMARKS / "fake_llama.py", "--sizes=2x1", "--tensor-parallel=1"]
    assert output_of(run_launcher(command, env=ON_THE_CPU)).splitlines()[-1].split()[:2] == ["2", "1"]
    with vc.virtual.trace() as record:
        vc.virtual.run(torch.distributed.barrier, 3)
    record.export_chrome_trace(tmp_path / "trace.json")
    run_script(monkeypatch, BENCHMARKS / "draw_trace.py", tmp_path / "trace.json", tmp_path / "trace.svg")
    assert (tmp_path / "trace.svg").read_text().count(">barrier<") == 3


@pytest.mark.slow
def test_the_training_step_has_the_stock_loss(monkeypatch, capsys):
    require("transformers")
    run_script(monkeypatch, BENCHMARKS / "training_step.py", "--device=cpu", "--no-liger", "--rounds=1")
    rows = [line.split() for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [
        [share, name] for share in ("0%", "60%") for name in ("stock", "vcollect", "vcollect")
    ]
    assert [float(row[-1]) for row in rows[1:3]] == pytest.approx([float(rows[0][-1])] * 2, abs=1e-3)
