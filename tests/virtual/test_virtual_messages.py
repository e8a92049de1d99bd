"""Sends and receives find each other by group, peer and tag, in order."""

import pytest
import torch
import torch.distributed as dist
from torch.testing import assert_close

from vcollect.virtual import run


@pytest.mark.parametrize("sender", [0, 1])
def test_messages_arrive_in_order_whoever_calls_first(sender, device):
    def fn():
        x = torch.arange(6.0, device=device).view(3, 2) * (dist.get_rank() == sender)
        call = dist.isend if dist.get_rank() == sender else dist.irecv
        for work in reversed([call(row, 1 - dist.get_rank()) for row in x]):
            work.wait()
        return x.tolist()

    assert run(fn, 2) == [[[0, 1], [2, 3], [4, 5]]] * 2


@pytest.mark.parametrize("world_size", [1, 2, 5])
def test_a_batch_passes_a_tensor_round_a_ring(world_size, device):
    def fn():
        rank, got = dist.get_rank(), torch.empty((), dtype=torch.long, device=device)
        send = dist.P2POp(dist.isend, torch.tensor(rank, device=device), (rank + 1) % world_size)
        for work in dist.batch_isend_irecv([send, dist.P2POp(dist.irecv, got, (rank - 1) % world_size)]):
            work.wait()
        return got.item()

    assert run(fn, world_size) == [(rank - 1) % world_size for rank in range(world_size)]


@pytest.mark.parametrize("receiver", [1, 3])
def test_a_receive_from_any_source_returns_the_global_rank_of_the_sender(receiver):
    def fn():
        group, x = dist.new_group([1, 2, 3]), torch.tensor(10 * dist.get_rank())
        if dist.get_rank() == receiver:
            return [(dist.recv(x, group=group), x.item()) for _ in range(2)]
        return dist.send(x, receiver, group) if dist.get_rank() else None

    assert run(fn, 4)[receiver] == [(rank, 10 * rank) for rank in (1, 2, 3) if rank != receiver]


def test_tags_groups_and_sources_keep_messages_apart():
    def fn():
        rank, x = dist.get_rank(), torch.tensor(0)
        routes = [(None, 0), (None, 7), (dist.new_group([0, 1, 2]), 0)]
        if rank < 2:
            for work in [dist.isend(x + 10 * rank + n, 2, *route) for n, route in enumerate(routes)]:
                work.wait()
            return None
        return [(dist.recv(x, source, *route), x.item())[1] for source in (1, 0) for route in routes[::-1]]

    assert run(fn, 3)[2] == [12, 11, 10, 2, 1, 0]


def test_shapes_may_differ_if_the_sizes_agree():
    def fn():
        x = torch.zeros(2, 2) if dist.get_rank() else torch.arange(4.0)
        dist.recv(x, 0) if dist.get_rank() else dist.send(x, 1)
        return x

    assert_close(run(fn, 2)[1], torch.arange(4.0).view(2, 2))


def test_a_receive_can_be_polled():
    def fn():
        x = torch.tensor(dist.get_rank())
        if dist.get_rank() == 1:
            return dist.barrier() or dist.send(x, 0)
        work = dist.irecv(x)
        early = [work.is_completed() for _ in range(100)]
        with pytest.raises(RuntimeError, match="only a completed receive"):
            work.source_rank()
        dist.barrier()
        while not work.is_completed():
            pass
        return any(early), work.source_rank(), x.item()

    assert run(fn, 2)[0] == (False, 1, 1)
