"""The manual's recipes beside the real megatron-core and verl, on two real ranks."""

import importlib.metadata

import pytest
import torch
from harness import assert_value
from libraries import require
from other_libraries import results_of

from vcollect._ops.linear.function import _PerRowOutputs
from vcollect._ops.losses.function import LossFunction

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    require("megatron")
    return results_of("run_megatron.py", tmp_path_factory.mktemp("megatron"), 2)


def whose_loss(step):
    owners = {
        "_VocabParallelCrossEntropyBackward": "megatron",
        f"{LossFunction.__name__}Backward": "vcollect",
        f"{_PerRowOutputs.__name__}Backward": "vcollect, fused",
    }
    return [owner for function, owner in owners.items() if function in step["functions"]]


def assert_same(actual, expected, names=("value", "gradient")):
    for name in names:
        assert_value(actual[name], expected[name].double())


def test_a_patched_model_runs_only_vcollects_loss_and_gets_the_same_results(ranks):
    for steps in (rank["models"] for rank in ranks):
        assert whose_loss(steps["stock"]) == ["megatron"]
        for patched in (steps["plain"], steps["wrapped"], steps["fused"]):
            assert whose_loss(patched) == ["vcollect, fused"]
            assert patched["loss"].is_contiguous()  # Megatron's training scripts take a flat view of it
            for reference in (steps["stock"], steps["float64"]):
                assert_same(patched, reference, ("loss", "gradients"))


def test_assigning_to_megatrons_function_switches_only_older_versions(ranks):
    version = tuple(int(part) for part in importlib.metadata.version("megatron-core").split(".")[:2])
    assert whose_loss(ranks[0]["models"]["assigned"]) == ["vcollect" if version < (0, 20) else "megatron"]


def test_the_loss_is_megatrons_but_leaves_the_logits_alone(ranks):
    for ours, theirs in (rank["losses"]["plain"] for rank in ranks):
        assert_same(ours, theirs)
        assert (ours["overwritten"], theirs["overwritten"]) == (False, True)
        assert theirs["all_reduces"] == 3


def test_smoothing_is_megatrons_on_one_rank(ranks):
    ours, theirs = zip(*(rank["losses"]["smoothed"] for rank in ranks), strict=True)
    assert not torch.allclose(theirs[0]["value"], theirs[1]["value"], atol=1e-2)
    whole = ranks[0]["smoothed on one rank"]
    for mine, gradient in zip(ours, whole["gradient"].chunk(2, -1), strict=True):
        assert_same(mine, {"value": whole["value"], "gradient": gradient})


def test_megatron_gives_a_loss_for_any_label_out_of_range(ranks):
    for losses in (rank["losses"] for rank in ranks):
        (ours, theirs), logits = losses["ignored"], losses["logits"].double()
        assert_value(theirs["value"], logits.logsumexp(-1) - logits.amax(-1))
        assert_same(losses["out of range"], theirs)
        assert not ours["value"].any()
        assert not ours["gradient"].any()


def test_the_entropy_is_verls_and_differs_as_the_manual_says(request):
    require("verl")
    for results in (rank["verl"] for rank in request.getfixturevalue("ranks")):
        assert_same(*results["plain"])
        assert [run["value"].dtype for run in results["bf16"]] == [torch.float32, torch.bfloat16]
        ours, theirs = results["masked"]
        assert ours["value"].isfinite().all()
        assert theirs["value"].isnan().all()
