"""The manual's recipes inside the real Trainer and GKDTrainer, on two real ranks."""

import pytest
import torch
from harness import assert_value
from libraries import require
from other_libraries import results_of

import vcollect as vc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    require("transformers", "accelerate")
    return results_of("run_huggingface.py", tmp_path_factory.mktemp("huggingface"), 2)


@pytest.fixture
def trl(request):
    require("trl")
    return request.getfixturevalue("ranks")


def assert_same_training(actual, expected):
    """The loss of each step, the evaluation loss, and the final weights."""
    for name in ("losses", "weights"):
        assert_value(actual[name], expected[name].double())


def test_the_trainer_trains_as_it_does_with_its_own_loss(ranks):
    for runs in (rank["trainer"] for rank in ranks):
        assert_same_training(runs["recipe"], runs["stock"])
        assert_same_training(runs["recipe"], runs["float64"])
        assert_same_training(runs["recipe, unaveraged"], runs["stock, unaveraged"])
        # The ranks' numbers of tokens differ, or the setting would change nothing.
        assert not torch.allclose(runs["stock, unaveraged"]["weights"], runs["stock"]["weights"], atol=1e-3)

        # The recipe ran on every micro-batch and on the evaluation, and the model computed no loss.
        assert runs["the model's own losses"] == [None] * 5
        assert_same_training(runs["recipe, with the Trainer's smoothing"], runs["stock"])
        assert_same_training(runs["recipe, smoothed"], runs["stock, smoothed"])


def test_the_mistakes_that_the_manual_lists_scale_the_loss_and_the_gradient(ranks):
    runs = ranks[0]["trainer"]

    def first_step(name):
        return runs[name]["losses"][0], runs[name]["weights"] - runs["start"]

    for mistake, factor in (("sharding", 2), ("override", 1 / 2)):
        for wrong, right in zip(first_step(mistake), first_step("one step"), strict=True):
            assert_value(wrong, factor * right.double())
    # This mistake also weights the micro-batches equally, so its factor is not exact.
    for wrong, right in zip(first_step("no denominator"), first_step("one step"), strict=True):
        assert round((wrong.norm() / right.norm()).item()) == 4


def test_the_gkd_trainer_trains_as_it_does_with_its_own_loss(trl):
    for rank in trl:
        assert not torch.allclose(rank["gkd"]["stock"]["weights"], rank["trainer"]["start"], atol=1e-3)
        assert_same_training(rank["gkd"]["instance"], rank["gkd"]["stock"])
        assert_same_training(rank["gkd"]["class"], rank["gkd"]["stock"])


def test_the_jsd_is_trls_in_float64(trl):
    pairs = trl[0]["jsd"]["pairs"]
    assert len(pairs) == 36
    for ours, theirs in pairs:
        for actual, expected in zip(ours, theirs, strict=True):
            assert_value(actual, expected)


def test_trls_jsd_differs_as_the_manual_says(trl):
    results = trl[0]["jsd"]
    student, teacher = results["inputs"]
    assert_value(vc.jsd_with_logits(student, teacher, reduction="sum"), results["sum"])
    assert_value(vc.jsd_with_logits(student, teacher), results["mean"] * student.shape[-1])
    assert_value(vc.jsd_with_logits(student, teacher, reduction="none"), results["none"].sum(-1))
    assert [loss.dtype for loss in results["bf16"]] == [torch.float32, torch.bfloat16]
    ours, theirs = results["masked"]
    assert theirs.isnan()
    assert_value(ours, results["without the column"])
