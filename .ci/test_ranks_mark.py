"""A user's test with the `ranks` mark. .ci/run tries it on an installed vcollect, outside the checkout."""

import os

import pytest
import torch
import torch.distributed as dist

import vcollect as vc


@pytest.mark.ranks(2, 3)
def test_a_split_vocabulary_gives_torchs_loss_and_gradient():
    group = dist.group.WORLD
    whole = torch.randn(5, 12, generator=torch.Generator().manual_seed(0), requires_grad=True)
    labels = torch.tensor([0, 3, 6, 9, 11])
    expected = torch.nn.functional.cross_entropy(whole, labels)
    expected.backward()

    mine = vc.shard(whole.detach(), 1, group).requires_grad_()
    loss = vc.cross_entropy(mine, labels, sharding=vc.Sharding(vocab=group))
    loss.backward()
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(mine.grad, vc.shard(whole.grad, 1, group))


@pytest.mark.ranks(2)
def test_the_ranks_are_of_the_kind_asked_for(pytestconfig):
    processes = [None, None]
    dist.all_gather_object(processes, os.getpid())
    assert len(set(processes)) == (2 if pytestconfig.getoption("real_ranks") else 1)
