"""Sharded programs for the kit's tests: building blocks, and correct programs with their references."""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, Draw

import vcollect as vc
from vcollect.testing import assert_matches_single_device

X = Draw(0).normal(5, 12)


def world():
    return dist.group.WORLD


def total(x):
    """A correct, differentiable sum over the ranks."""
    return vc.unshard(x[None], 0, world()).sum(0)


def logsumexp(x):
    return vc.logsumexp(x, 1, group=world())


def by_columns(columns):
    return vc.Sharding(vocab=world(), vocab_start=int(columns[0]) if len(columns) else 0)


def failure(sharded_fn, reference_fn, *inputs, dims=(1,), **options):
    with pytest.raises(AssertionError) as caught:
        assert_matches_single_device(sharded_fn, reference_fn, inputs or [X], dims=dims, **options)
    return str(caught.value)


def upcast(x):
    return x if x.dtype == torch.float64 else x.float()


def largest(x):
    """Each row's maximum over all ranks, with no gradient."""
    top = x.detach().amax(1, True) if x.shape[1] else x.new_full((len(x), 1), -INF)
    dist.all_reduce(top, dist.ReduceOp.MAX)
    return top


def logsumexp_by_hand(x):
    top = largest(x)
    return total((x - top).exp().sum(1)).log() + top[:, 0]


def log_softmax_by_hand(x):
    return x - vc.replicate(logsumexp_by_hand(x), world())[:, None]


def cross_entropy_by_hand(x, labels, columns, smoothing):
    x = upcast(x)
    picked = total(x.where(columns == labels[:, None], 0).sum(1))
    if smoothing:
        picked = (1 - smoothing) * picked + smoothing * total(x.sum(1)) / total(torch.tensor(x.shape[1]))
    return (logsumexp_by_hand(x) - picked).mean()


def kl_by_hand(student, teacher, log_softmax):
    """Columns that the teacher masks count as 0, in the gradient too."""
    masked = teacher.isinf()
    log_q, log_p = (log_softmax(upcast(x)).masked_fill(masked, 0) for x in (student, teacher))
    return (log_p.exp() * (log_p - log_q)).sum(1)


def entropy(x):
    log_p = x.log_softmax(1).masked_fill(x.isinf(), 0)
    return -(log_p.exp() * log_p).sum(1)


def variance_by_hand(x):
    """From the mean square, which in fp32 loses three digits to an offset of 100."""
    x, count = upcast(x), total(torch.tensor(x.shape[1]))
    return total(x.square().sum(1)) / count - (total(x.sum(1)) / count).square()


class Program(NamedTuple):
    """Both functions take a student's logits, a teacher's, labels, and the columns' numbers."""

    sharded: Callable
    reference: Callable
    out_dim: int | None = None
    takes_masks: bool = True

    def check(self, inputs, kit=assert_matches_single_device, **options):
        kit(self.sharded, self.reference, inputs, dims=[1, 1, None, 0], out_dim=self.out_dim, **options)


def logits(seed, classes, dtype, device="cpu", *, offset=0, spread=1, masked=False):
    """The inputs of a `Program`."""
    draw = Draw(seed, device)
    student, teacher = (draw.normal(2, 4, classes) * spread + offset).to(dtype)
    if masked:
        student[:, 3] = teacher[:, 3] = -INF
    labels = torch.tensor([draw.randrange(4, classes) for _ in range(4)], device=device)
    return [student, teacher, labels, torch.arange(classes, device=device)]


def _kl(student, teacher):
    return kl_by_hand(student, teacher, lambda x: x.log_softmax(1))


CORRECT = {
    "logsumexp": Program(lambda x, *_: logsumexp(x), lambda x, *_: x.logsumexp(1)),
    "log_softmax": Program(
        lambda x, *_: vc.log_softmax(x, 1, group=world()), lambda x, *_: x.log_softmax(1), out_dim=1
    ),
    "cross_entropy": Program(
        lambda x, _, y, columns: vc.cross_entropy(x, y, sharding=by_columns(columns)),
        lambda x, _, y, columns: F.cross_entropy(x, y),
    ),
    "smoothed": Program(
        lambda x, _, y, columns: vc.cross_entropy(x, y, label_smoothing=0.1, sharding=by_columns(columns)),
        lambda x, _, y, columns: F.cross_entropy(x, y, label_smoothing=0.1),
        takes_masks=False,
    ),
    "entropy": Program(
        lambda x, _, y, columns: vc.token_stats(x, y, sharding=by_columns(columns)).entropy,
        lambda x, *_: entropy(x),
    ),
    "kl": Program(
        lambda s, t, _, columns: vc.kl_div_with_logits(s, t, reduction="none", sharding=by_columns(columns)),
        lambda s, t, *_: _kl(s, t),
    ),
    "logsumexp_by_hand": Program(lambda x, *_: logsumexp_by_hand(x), lambda x, *_: x.logsumexp(1)),
    "cross_entropy_by_hand": Program(
        lambda x, _, y, columns: cross_entropy_by_hand(x, y, columns, 0),
        lambda x, _, y, columns: F.cross_entropy(x, y),
    ),
    "smoothed_by_hand": Program(
        lambda x, _, y, columns: cross_entropy_by_hand(x, y, columns, 0.1),
        lambda x, _, y, columns: F.cross_entropy(x, y, label_smoothing=0.1),
        takes_masks=False,
    ),
    "mean_by_hand": Program(
        lambda x, *_: total(upcast(x).sum()) / total(torch.tensor(x.numel())),
        lambda x, *_: x.mean(),
        takes_masks=False,
    ),
}
