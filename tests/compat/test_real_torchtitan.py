"""The manual's recipes beside the real torchtitan, on two real ranks."""

import pytest
import torch
from forked_libraries import results_of
from harness import assert_gradient, assert_value
from libraries import require

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    require("torchtitan", "spmd_types")
    folder = tmp_path_factory.mktemp("torchtitan")
    return results_of("run_torchtitan.py", folder, "torchtitan.components.loss")


def pairs(ranks, name):
    """Ours and torchtitan's, on each rank, with the vocabulary whole and split."""
    return [rank[layout][name] for rank in ranks for layout in ("whole", "split")]


@pytest.mark.parametrize("name", ["sum", "none", "logprobs", "entropy", "plain", "chunked", "fused"])
def test_the_value_and_the_gradient_are_torchtitans(ranks, name):
    for ours, theirs in pairs(ranks, name):
        assert_value(ours["value"], theirs["value"].double())
        assert_value(ours["gradient"], theirs["gradient"].double())


def test_bf16_logits_give_torchtitans_loss_in_fp32(ranks):
    for ours, theirs in pairs(ranks, "bf16"):
        assert ours["value"].dtype == theirs["value"].dtype == torch.float32
        assert_value(ours["value"], theirs["value"].double())
        assert_gradient(ours["gradient"], theirs["gradient"].double(), theirs["gradient"].double())


def test_a_switched_loss_runs_vcollect_for_each_chunk(ranks):
    for name, calls in (("plain", 1), ("chunked", 3)):
        for ours, theirs in pairs(ranks, name):
            assert (ours["vcollect's calls"], theirs["vcollect's calls"]) == (calls, 0)


def test_the_entropy_is_a_metric_and_differs_only_in_ignored_rows(ranks):
    for ours, theirs in pairs(ranks, "entropy"):
        (our_entropy,), (their_entropy,), counts = ours["entropy"], theirs["entropy"], theirs["value"] != 0
        assert counts.tolist() == [True, False, True, True, True, False]
        assert not our_entropy.requires_grad
        assert (their_entropy > 0).all()
        assert_value(our_entropy, their_entropy.double() * counts)


def test_scaling_the_chunked_loss_scales_only_vcollects_gradients(ranks):
    for (ours, theirs), (_, once) in zip(pairs(ranks, "doubled"), pairs(ranks, "fused"), strict=True):
        assert_value(ours["gradient"], 2 * once["gradient"].double())
        assert torch.equal(theirs["gradient"], once["gradient"])


def test_only_torchtitan_refuses_a_rank_with_no_classes(ranks):
    ours, error = ranks[1]["empty"]
    assert ours == 0
    assert "empty vocab shards" in error
