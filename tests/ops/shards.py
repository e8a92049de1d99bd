"""Uneven, empty and padded shards of whole logits, for tests that compare with one device."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from harness import NAN, meshes, mine

import vcollect as vc

PADDING = 3


class Shard(NamedTuple):
    sharding: vc.Sharding
    rows: slice
    columns: slice

    def leaf(self, whole):
        """This rank's logits, with NaN in the padded columns."""
        return self.of(whole.detach(), NAN).clone().requires_grad_()

    def of(self, whole, padding=0):
        return F.pad(whole, (0, PADDING), value=padding)[self.rows][..., self.columns]


def shards(draw, rows, classes):
    """This rank's part of [rows, ..., classes], twice for each way to arrange the world as batch x vocab."""
    for batch, vocab in meshes() * 2:
        my_rows = mine(draw.bounds(rows, batch.size()), batch)
        columns = mine(draw.bounds(classes + PADDING, vocab.size()), vocab)
        sharding = vc.Sharding(
            vocab=vocab, batch=batch, vocab_start=columns.start, vocab_size=classes, grad_sync="sum"
        )
        yield Shard(sharding, my_rows, columns)


def gradient(value, x):
    return torch.autograd.grad(value.sum(), x, retain_graph=True)[0]


def assert_close(actual, expected):
    """For results of about unit size, against a float64 tensor or against numbers given to six decimals."""
    expected = torch.as_tensor(expected, dtype=torch.float64, device=actual.device)
    torch.testing.assert_close(actual.double(), expected, rtol=1e-5, atol=3e-6)
