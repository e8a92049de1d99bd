"""Every causal language model of transformers is fused with the stock result, or refused by `patch`."""

import copy
import importlib
import re

import pytest
import torch
from libraries import require
from manual import DOCS

import vcollect as vc

pytestmark = pytest.mark.slow

REFUSED = {
    "DoryForCausalLM": "not a plain torch.nn.Linear",
    "ErgoForCausalLM": "not a plain torch.nn.Linear",
    "Gemma4AssistantForCausalLM": "takes no labels",
    "Gemma4UnifiedAssistantForCausalLM": "takes no labels",
    "MusicgenForCausalLM": "not a plain torch.nn.Linear",
    "MusicgenMelodyForCausalLM": "not a plain torch.nn.Linear",
    "ProphetNetForCausalLM": "several streams",
    "XLMWithLMHeadModel": "within that layer",
}
NOT_BUILT = {"Gemma3nForConditionalGeneration"}  # its vision tower is timm's, and has no tiny size
PARTS = 4  # listing the models here would import transformers in every run of pytest


@pytest.fixture
def tiny():
    require("transformers")
    return importlib.import_module("tiny_models")


def check(tiny, name):
    stock = tiny.build(name)
    model = copy.deepcopy(stock)
    if name in REFUSED:
        before = dict(vars(model))
        with pytest.raises(NotImplementedError, match=f"{name}: .*{REFUSED[name]}"):
            vc.compat.transformers.patch(model)
        assert vars(model) == before
        return
    vc.compat.transformers.patch(model)
    images = {"pixel_values": torch.randn(2, 3, 8, 8)} if name == "GitForCausalLM" else {}
    # Some models shift the labels and some do not; some divide by the count and some ignore it.
    for count in ({}, {"num_items_in_batch": torch.tensor(50)}):
        tiny.assert_fused_like(model, stock, **tiny.batch(), **images, **count)


@pytest.mark.parametrize("part", range(PARTS))
def test_each_model_has_the_stock_loss_and_gradients_or_is_refused(tiny, native_only, part):
    failures = {}
    for name in sorted(tiny.MODELS - NOT_BUILT)[part::PARTS]:
        try:
            check(tiny, name)
        except (Exception, pytest.fail.Exception) as error:
            failures[name] = repr(error)[:300]
    assert not failures, "\n".join(f"{name}: {error}" for name, error in failures.items())


def test_the_manual_has_the_count_and_the_refusals(tiny):
    page, built = (DOCS / "transformers.md").read_text(), tiny.MODELS - NOT_BUILT
    assert REFUSED.keys() <= built
    assert len(REFUSED) <= len(built) / 10
    assert f"{len(built) - len(REFUSED)} of the {len(built)}" in page
    assert set(re.findall(r"`(\w+)`", page)) & tiny.MODELS == REFUSED.keys() | NOT_BUILT
