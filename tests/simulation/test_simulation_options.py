"""The options of `vcollect run` that simulate a job."""

import json

import pytest
from cli_calls import assert_refused, vcollect
from real_ranks import ROOT

JOB = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
x = torch.ones(1000)
try:
    dist.all_reduce(x)
except RuntimeError:
    x += 10
print(dist.get_rank(), x[0].item())
"""


@pytest.fixture
def job(tmp_path):
    (tmp_path / "job.py").write_text(JOB)
    return lambda *options: vcollect("run", "-n", 3, *options, tmp_path / "job.py")


def test_kill(job):
    assert job("--kill", "1:1")[:2] == (0, "0 11.0\n2 11.0\n")


def test_a_schedule_changes_the_order_and_a_failure_names_it(job, tmp_path):
    outputs = {job("--schedule", seed).stdout for seed in range(4)}
    assert len(outputs) > 1
    assert {"".join(sorted(output.splitlines())) for output in outputs} == {"0 3.01 3.02 3.0"}
    (tmp_path / "job.py").write_text("raise SystemExit(3)")
    assert "--schedule 7 repeats this order" in job("--schedule=7").stderr


def test_the_trace_has_traffic_and_memory_and_can_be_saved(job, tmp_path):
    _, traffic, memory = job("--trace", "--chrome-trace", tmp_path / "trace.json").stderr.split("\n\n")
    assert traffic.splitlines()[1].split()[:4] == ["all_reduce", "0-2", "3", "5,333"]
    assert memory.splitlines()[1].split() == ["0-2", "4,000", f"{tmp_path / 'job.py'}:4"]
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert [event["name"] for event in events if event["ph"] == "X"] == ["all_reduce"] * 3
    assert "peak" not in job("--trace", "--no-memory").stderr


@pytest.mark.filterwarnings("ignore:.*gives NaN", "ignore:FSDP2-wrapped")
def test_the_llama_example_is_planned_without_a_gpu():
    sizes = ["--layers=1", "--tensor-parallel=2"]
    finished = vcollect("run", "--fake", "--trace", "-n", 4, ROOT / "examples" / "plan_llama.py", *sizes)
    assert finished[:2] == (0, "step 0: loss nan\n"), finished.stderr
    ranks, peak, _ = finished.stderr.splitlines()[-1].split()
    # A rank has a quarter of the weights, their gradients and AdamW's two moments, all in float32.
    weights = 2 * 128256 * 4096 + 13 * 4096**2
    assert ranks == "0-3"
    assert 4 * weights < int(peak.replace(",", "")) < 8 * weights


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--schedule=-1"], "--schedule is -1"),
        (["--kill=3:1"], "--kill names rank 3"),
        (["--kill=1:0"], "counted from 1"),
        (["--kill=1:1", "--kill=1:2"], "names a rank twice"),
        (["--kill=1"], "expected RANK:N"),
        (["--chrome-trace=no/such/folder/trace.json"], "a folder that exists"),
        (["--real", "--fake"], "--fake is for virtual ranks"),
        (["--real", "--schedule=0"], "--schedule is for virtual ranks"),
        (["--real", "--kill=0:1"], "--kill is for virtual ranks"),
    ],
)
def test_bad_usage(job, options, cause):
    assert_refused(job(*options), cause)
