"""Where the label has nearly all the mass, the loss and the gradient keep their relative accuracy."""

import pytest
import torch
import torch.nn.functional as F
from harness import Draw, exact, on_ranks
from shards import gradient, shards

import vcollect as vc

LOSSES = {
    "cross_entropy": lambda x, y, **options: vc.cross_entropy(x, y, reduction="none", **options),
    "token_stats": lambda x, y, **options: -vc.token_stats(x, y, **options).logprob,
    "logit_stats": lambda x, y, **options: -vc.logit_stats(x, y, **options).logprob,
    "token_loss": lambda x, y, **options: vc.token_loss(
        lambda stats: -stats.logprob, x, y, reduction="none", **options
    ),
}


def assert_digits(actual, expected):
    torch.testing.assert_close(actual.double(), expected.to(actual.device).double(), rtol=1e-5, atol=0)


@pytest.mark.parametrize("loss", [vc.cross_entropy, *LOSSES.values()], ids=["mean", *LOSSES])
def test_a_label_25_above_the_rest(device, backend, loss):
    x = torch.tensor([[25.0, 0, 0, 0]], device=device, requires_grad=True)
    value = loss(x, torch.tensor([0], device=device)).sum()
    assert_digits(value, torch.tensor(4.16638e-11))
    assert_digits(gradient(value, x), torch.tensor([[-4.16638e-11, *[1.38879e-11] * 3]]))


@on_ranks(1, 3)
def test_any_margin_width_and_split(device):
    draw, margins = Draw(0, device), torch.tensor([-20, 0, 8, 12, 17, 25, 40], device=device)
    for classes in (2, 37, 5003):
        labels = torch.linspace(0, classes - 1, len(margins), device=device).long()
        is_label = labels[:, None] == torch.arange(classes, device=device)
        x = draw.normal(len(margins), classes) + is_label * margins[:, None]
        # Even float64 torch loses these digits, so the reference leaves the label out of the sum too.
        others = (x.double() - x.double()[is_label][:, None]).exp() * ~is_label
        total = others.sum(-1, keepdim=True)
        expected_gradient = torch.where(is_label, -total, others) / (1 + total)
        for shard in shards(draw, len(margins), classes):
            mine = shard.leaf(x)
            for loss in LOSSES.values():
                value = loss(mine, labels[shard.rows], sharding=shard.sharding)
                assert_digits(value, total.log1p()[shard.rows, 0])
                assert_digits(gradient(value, mine), shard.of(expected_gradient))


@pytest.mark.parametrize("options", [{"label_smoothing": 1.0}, {"z_loss": 0.1}], ids=["smoothing", "z_loss"])
def test_an_unlikely_label_keeps_the_digits_of_its_gradient(device, backend, options):
    """The form that suits a confident row, a multiple of p - 1, would cancel here."""
    x = torch.full((1, 4099), 1000.0, device=device)
    x[0, 0] -= 1
    label, wide = torch.tensor([0], device=device), exact(x)
    expected = F.cross_entropy(wide, label, label_smoothing=options.get("label_smoothing", 0.0))
    expected = expected + options.get("z_loss", 0) * wide.logsumexp(-1).square()
    value = vc.cross_entropy(x.requires_grad_(), label, **options)
    assert_digits(gradient(value, x)[0, 0], gradient(expected, wide)[0, 0])
