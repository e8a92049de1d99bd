"""A transform of the logits as they are loaded, under each loss, against float64."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, NAN, Draw, assert_gradient, assert_value, exact, on_ranks

import vcollect as vc
from vcollect._ops import losses
from vcollect._ops.cross_entropy import cross_entropy_loss
from vcollect._ops.divergences import kl_loss

# Tiles, rows at every alignment, and rows in several splits.
SHAPES = [(40, 24), (9, 1001), (2, 70002)]


def capped(dtype, describe, softcap, scale, *options):
    loss = describe(dtype, *options)
    params = {**loss.params, "softcap": softcap, "scale_over_softcap": scale / softcap}
    return loss._replace(transform="softcap", params=params)


def softcap_of(x, softcap, scale):
    return torch.where(x == -INF, -INF, softcap * torch.tanh(scale * x.clamp(min=-1e30) / softcap))


def my_columns(x):
    return vc.shard(x, 1, dist.group.WORLD).detach().requires_grad_(x.requires_grad)


@on_ranks(1, 2)
@pytest.mark.parametrize(("softcap", "scale"), [(5.0, 1.0), (3000.0, 0.5)])
def test_cross_entropy_of_capped_logits(device, softcap, scale):
    draw = Draw(0, device)
    for rows, width in SHAPES:
        whole, labels = draw.normal(rows, width) * 6, torch.arange(rows, device=device) % (width - 3) + 3
        whole[:, :3], labels[-1] = -INF, -100
        logits = my_columns(whole.index_fill(0, labels.new_tensor([rows - 1]), NAN).requires_grad_())
        options = cross_entropy_loss, softcap, scale, -100, 0.0
        sharding = vc.Sharding(vocab=dist.group.WORLD, vocab_size=width)
        value = losses.compute(
            "capped", capped, options, (logits,), ("logits",), labels=labels, sharding=sharding
        )
        value.sum().backward()

        leaf = exact(whole)
        expected = F.cross_entropy(softcap_of(leaf, softcap, scale), labels, reduction="none")
        expected.sum().backward()
        assert_value(value, expected)
        terms = softcap_of(leaf, softcap, scale).softmax(1) + F.one_hot(labels.clamp(min=0), width)
        assert_gradient(logits.grad, my_columns(leaf.grad), my_columns(terms))


def test_kl_of_capped_logits(device, backend):
    draw = Draw(1, device)
    for shape in SHAPES:
        logits = tuple((draw.normal(*shape) * 4).requires_grad_() for _ in range(2))
        options = kl_loss, 5.0, 1.0, 1.0, False
        value = losses.compute("capped", capped, options, logits, ("teacher", "student"), reduction="sum")
        value.backward()

        leaves = [exact(x) for x in logits]
        log_p, log_q = (softcap_of(x, 5.0, 1.0).log_softmax(1) for x in leaves)
        expected = (log_p.exp() * (log_p - log_q)).sum()
        expected.backward()
        assert_value(value, expected, shape[0])
        terms = (log_p.exp() + log_q.exp()) * (1 + (log_p - log_q).abs() + expected / shape[0])
        for x, leaf in zip(logits, leaves, strict=True):
            assert_gradient(x.grad, leaf.grad, terms)
