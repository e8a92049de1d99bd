"""TRL's real trainers with and without the patch: on one process, and on two real and two virtual ranks."""

import functools
import re
import sys
from pathlib import Path

import pytest
import torch
from libraries import require
from real_ranks import forked_torchrun, run_launcher

pytestmark = pytest.mark.slow

PROGRAM = Path(__file__).with_name("run_trl.py")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TQDM_DISABLE": "1",
}
# With the metrics of each that come from the patched functions.
TRAINERS = {
    "SFT": {"entropy", "mean_token_accuracy"},
    "DPO": {"entropy", "mean_token_accuracy", "logits/chosen", "logps/rejected", "rewards/margins"},
    "KTO": {"entropy", "kl"},
    "GRPO": {"entropy", "kl"},
    "RLOO": {"entropy", "kl"},
    "distillation": {"entropy"},
}
VARIANTS = [
    "SFT with LoRA and checkpointing",
    "DPO with WPO and a softcap",
    "GRPO with an entropy bonus",
    "distillation with forward KL",
    "distillation with JSD and a softcap",
]
UNDER_FSDP = ["SFT under FSDP", "distillation under FSDP"]
ON_VIRTUAL_RANKS = ["SFT", "distillation"]


def results_of(launch, runs, ranks, folder):
    require("trl", "transformers", "accelerate", "datasets", "peft")
    finished = launch(PROGRAM, folder, *runs, timeout=600, env=ENVIRONMENT)
    assert finished.returncode == 0, finished.stdout[-3000:] + finished.stderr
    return [torch.load(folder / f"{rank}.pt") for rank in range(ranks)]


def python(*arguments, **options):
    return run_launcher([sys.executable, *arguments], **options)


def is_timing(name):
    return name.endswith(("_time", "runtime", "_per_second"))


def assert_same_training(results, run):
    patched, stock = results[run]["patched"], results[run]["stock"]
    steps = [entry for entry in stock["logs"] if "loss" in entry]
    assert len(steps) == 10
    assert all(TRAINERS[run.split()[0]] <= entry.keys() for entry in steps), run
    assert "eval_loss" in stock["logs"][-1]
    # The steps have unequal numbers of tokens.
    totals = torch.tensor([entry["num_tokens"] for entry in steps if "num_tokens" in entry])
    assert len(totals.diff().unique()) > 1, run
    for actual, expected in zip(patched["logs"], stock["logs"], strict=True):
        assert actual.keys() == expected.keys()
        expected = {name: value for name, value in expected.items() if not is_timing(name)}
        assert {name: actual[name] for name in expected} == pytest.approx(expected, rel=2e-5, abs=2e-5), run
    # The change shows a gradient of the wrong scale, which the weights themselves could hide.
    largest = stock["change"].abs().max().item()
    assert largest > 0.01, run
    torch.testing.assert_close(
        patched["change"], stock["change"], rtol=0, atol=1e-4 * largest, msg=lambda text: f"{run}: {text}"
    )


def assert_patching_is_safe(found):
    for claim in (
        "unpatching the stock library does nothing",
        "both are replaced",
        "twice is once",
        "one unpatch restores both",
    ):
        assert found[claim], claim
    place = r"cannot patch trl 1\.20\.\d+: trl.trainer.distillation_trainer._chunked_divergence_loss"
    for cause, pattern in {
        "release": r"cannot patch trl 1\.21\.0",
        "missing": f"{place} does not exist",
        "signature": rf"{place} takes \(tensors, .*expected \(student_hidden_states, ",
        "defaults": rf"{place} takes \(.*temperature=2.0\); expected \(.*temperature=1.0\)",
        "wrapped": f"{place} has been replaced by __main__",
    }.items():
        message, has_changed_nothing = found[cause]
        assert re.search(pattern, message), cause
        assert has_changed_nothing, cause


# Importing takes most of the time, so each test does many runs in one program.
def test_on_one_process(tmp_path):
    (results,) = results_of(python, [*TRAINERS, *VARIANTS, "patching"], 1, tmp_path)
    for run in (*TRAINERS, *VARIANTS):
        assert_same_training(results, run)
    assert_patching_is_safe(results["patching"])


def test_on_two_real_ranks(tmp_path):
    modules = ["trl.trainer.distillation_trainer", "transformers.models.llama.modeling_llama"]
    launch = functools.partial(forked_torchrun, 2, preload=modules, strict=False)
    for results in results_of(launch, [*TRAINERS, *UNDER_FSDP], 2, tmp_path):
        for run in (*TRAINERS, *UNDER_FSDP):
            assert_same_training(results, run)


def test_on_two_virtual_ranks_which_each_have_their_own_trl(tmp_path):
    launch = functools.partial(python, "-m", "vcollect", "run", "-n", "2")
    for results in results_of(launch, ON_VIRTUAL_RANKS, 2, tmp_path):
        for run in ON_VIRTUAL_RANKS:
            assert_same_training(results, run)
