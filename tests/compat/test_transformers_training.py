"""Patched models train as the stock ones do: under the Trainer, DDP, FSDP2 and `tp_plan`, and pretrained."""

import copy
import functools
import importlib
from pathlib import Path

import pytest
import torch
from libraries import require
from other_libraries import results_of

import vcollect as vc

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    """For each rank, the patched and the stock run of a scenario."""
    require("transformers", "accelerate")

    @functools.cache
    def on(ranks):
        return results_of("run_transformers.py", tmp_path_factory.mktemp("transformers"), ranks)

    return lambda scenario, ranks=2: [rank[scenario] for rank in on(ranks)]


def assert_same_training(patched, stock, tolerance=1e-4):
    assert set(patched["fused"]) == {True}
    assert set(stock["fused"]) == {False}
    torch.testing.assert_close(patched["losses"], stock["losses"], rtol=tolerance / 10, atol=0)
    importlib.import_module("tiny_models").assert_same_gradients(
        patched["updates"], stock["updates"], tolerance
    )


@pytest.mark.parametrize("ranks", [1, 2])
def test_ten_steps_of_the_trainer(results, ranks):
    for name in ("LlamaForCausalLM", "MixtralForCausalLM"):
        for patched, stock in results(f"trainer/{name}", ranks):
            assert len(patched["losses"]) == 10 + 1
            assert_same_training(patched, stock)


def test_fsdp2_wherever_the_output_layer_is(results):
    by_transformers = "LlamaForCausalLM", "Gemma2ForCausalLM"
    for where in (
        "in the root",
        "alone",
        "with the norm",
        "with the embedding",
        "only the head",
        *by_transformers,
    ):
        for runs in results(f"fsdp/{where}"):
            assert_same_training(*runs)
    for runs in results("fsdp/bf16"):
        assert_same_training(*runs, tolerance=4 * torch.finfo(torch.bfloat16).eps)


def test_under_tp_plan_the_layer_stays_split_and_no_logits_are_gathered(results):
    for name in ("LlamaForCausalLM", "Gemma2ForCausalLM", "PhiForCausalLM"):
        ranks = results(f"tp_plan/{name}")
        assert [patched["rows"] for patched, _ in ranks] == [34, 33]
        for patched, stock in ranks:
            assert_same_training(patched, stock)
            assert 67 in stock["widths"]
            assert patched["rows"] in patched["widths"]
            assert not patched["widths"] & {67, 68}


def test_a_pretrained_model_fine_tunes_alike(native_only):
    require("transformers")
    from transformers import AutoModelForCausalLM, AutoTokenizer

    name, text = "distilbert/distilgpt2", (Path(__file__).parents[2] / "examples/harbour.txt").read_text()
    tokens = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids[0]
    stock = AutoModelForCausalLM.from_pretrained(name).train()
    curves = []
    for model in (vc.compat.transformers.patch(copy.deepcopy(stock)), stock):
        optimizer, losses = torch.optim.AdamW(model.parameters(), 5e-5, fused=True), []
        torch.manual_seed(0)
        for batch in tokens[: 4 * 24].view(4, 1, 24).repeat(5, 1, 1):
            outputs = model(batch, labels=batch)
            assert (outputs.logits is None) == (model is not stock)
            outputs.loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(outputs.loss.detach())
        curves.append(torch.stack(losses))
    print("the losses:", *curves, "differ by at most", (curves[0] - curves[1]).abs().max(), sep="\n")
    assert len(curves[0]) == 20
    assert curves[0][-4:].mean() < curves[0][:4].mean() / 2
    torch.testing.assert_close(*curves, rtol=1e-3, atol=0)
