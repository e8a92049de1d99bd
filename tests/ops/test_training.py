"""Whole models get the parameter gradients of one device."""

import copy

import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, meshes, mine, on_ranks
from torch.nn.parallel import DistributedDataParallel

import vcollect as vc


class Model(torch.nn.Module):
    def __init__(self, draw):
        super().__init__()
        self.trunk = torch.nn.Parameter(draw.normal(6, 4))
        self.head = torch.nn.Parameter(draw.normal(11, 6))

    def forward(self, x, vocab=None):
        hidden = F.linear(x, self.trunk).tanh()
        return F.linear(hidden if vocab is None else vc.replicate(hidden, vocab), self.head)


def problem(device):
    """A model, its data, and its float64 gradients on one device."""
    draw = Draw(0, device)
    model, x, teacher = Model(draw), draw.normal(9, 4), draw.normal(9, 11)
    labels = torch.tensor([3, -100, 10, 0, -100, -100, 7, 1, 5], device=device)
    whole = copy.deepcopy(model).double()
    logits = whole(x.double())
    (F.cross_entropy(logits, labels) + references.kl(logits, teacher.double())[labels >= 0].mean()).backward()
    return model, x, teacher, labels, whole


def loss(logits, teacher, labels, sharding):
    return vc.cross_entropy(logits, labels, sharding=sharding) + vc.kl_div_with_logits(
        logits, teacher, mask=labels >= 0, sharding=sharding
    )


@on_ranks(2, 3)
def test_ddp_with_uneven_batches(device):
    model, x, teacher, labels, whole = problem(device)
    rows = mine([(0, 7), (7, 9), (9, 9)], dist.group.WORLD)
    wrapped = DistributedDataParallel(model)
    loss(
        wrapped(x[rows]), teacher[rows], labels[rows], vc.Sharding(batch=dist.group.WORLD, grad_sync="mean")
    ).backward()
    for ours, theirs in zip(model.parameters(), whole.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad.float())


@on_ranks(4)
def test_a_2_by_2_mesh(device):
    model, x, teacher, labels, whole = problem(device)
    batch, vocab = meshes()[1]
    rows, columns = mine([(0, 2), (2, 9)], batch), slice(*vc.shard_range(11, vocab))
    model.head = torch.nn.Parameter(model.head[columns].detach().clone())
    wrapped = DistributedDataParallel(model, process_group=batch)
    sharding = vc.Sharding(vocab=vocab, batch=batch, vocab_size=11, grad_sync="mean")
    loss(wrapped(x[rows], vocab), teacher[rows, columns], labels[rows], sharding).backward()
    torch.testing.assert_close(model.trunk.grad, whole.trunk.grad.float())
    torch.testing.assert_close(model.head.grad, whole.head.grad[columns].float())
