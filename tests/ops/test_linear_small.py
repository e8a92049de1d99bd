"""On a GPU, a small cross-entropy of `LinearLogits` is not fused. Here a CPU takes that way too."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from harness import NAN, Draw, assert_value, exact
from logit_functions import draw_layer, tensors_of
from test_linear_logits import cast, trained

import vcollect as vc
from vcollect._ops.linear import small


@pytest.fixture(autouse=True)
def unfused(monkeypatch):
    monkeypatch.setitem(small._MOST_LOGITS, "cpu", 1 << 27)
    monkeypatch.setattr(small, "logits_of", spy := mock.Mock(wraps=small.logits_of))
    return spy


def case(device, **options):
    layer = draw_layer(Draw(0, device), (3, 5), 72, **options)
    labels = torch.arange(15, device=device).view(3, 5) * 5
    return layer, labels


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "label_smoothing": 0.1}, {"ignore_index": 5}])
@pytest.mark.parametrize("needs", [(1, 1), (1, 0), (0, 1)])
def test_the_loss_and_gradients_are_torchs_and_ignored_rows_may_hold_nan(device, unfused, options, needs):
    layer, labels = case(device)
    labels[0, 1] = options.get("ignore_index", -100)
    wide = [exact(x) for x in tensors_of(layer)]
    wanted = F.cross_entropy(F.linear(*wide).flatten(0, 1), labels.flatten(), **options)
    (wanted * 3).backward()

    layer = trained(layer, *needs)
    layer.hidden.detach()[0, 1] = NAN
    loss = vc.cross_entropy(layer, labels, **options)
    labels.zero_()
    (loss * 3).backward()
    assert unfused.call_count == needs[1]  # logits are kept only beside a trained weight
    assert_value(loss, wanted)
    for x, reference in zip(tensors_of(layer), wide, strict=True):
        if x.requires_grad:
            assert_value(x.grad, reference.grad)


def test_in_bf16_it_has_the_bits_of_not_fusing(device, unfused):
    layer, labels = case(device, bias=False)
    layer, count = cast(layer, torch.bfloat16), torch.tensor(40, device=device)
    fused, plain = (
        vc.cross_entropy(x, labels, denominator=count) for x in (layer, F.linear(*tensors_of(layer)))
    )
    assert unfused.call_count == 1
    assert torch.equal(fused, plain)
    torch.testing.assert_close(*[torch.autograd.grad(x, tensors_of(layer)) for x in (fused, plain)])


def test_a_second_derivative_raises(device):
    layer, labels = case(device)
    (grad,) = torch.autograd.grad(vc.cross_entropy(layer, labels), layer.hidden, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        grad.square().sum().backward()


@pytest.mark.parametrize(
    "options", [{"chunk_size": 15}, {"softcap": 3.0}, {"skip_ignored": True}, {"round_logits": False}]
)
def test_any_option_of_the_layer_keeps_it_fused(device, unfused, options):
    layer, labels = case(device)
    vc.cross_entropy(dataclasses.replace(cast(layer, torch.bfloat16), **options), labels)
    unfused.assert_not_called()


def test_autocast_and_no_gradient_keep_it_fused(device, unfused):
    layer, labels = case(device)
    with torch.autocast(layer.device.type, torch.bfloat16):
        vc.cross_entropy(layer, labels)
    with torch.no_grad():
        vc.cross_entropy(layer, labels)
    unfused.assert_not_called()
