"""The scripts in benchmarks/ run, at sizes that take no time. No test looks at a time."""

import importlib.util
import json
import runpy
import shutil
import sys

import pytest
import torch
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


def test_a_llama_is_planned_and_a_trace_is_drawn(monkeypatch, tmp_path):
    command = [sys.executable, BENCHMARKS / "fake_llama.py", "--sizes=2x1", "--tensor-parallel=1"]
    assert output_of(run_launcher(command, env=ON_THE_CPU)).splitlines()[-1].split()[:2] == ["2", "1"]
    with vc.virtual.trace() as record:
        vc.virtual.run(torch.distributed.barrier, 3)
    record.export_chrome_trace(tmp_path / "trace.json")
    run_script(monkeypatch, BENCHMARKS / "draw_trace.py", tmp_path / "trace.json", tmp_path / "trace.svg")
    assert (tmp_path / "trace.svg").read_text().count(">barrier<") == 3
