"""``kill`` ends a rank in a collective, and those that wait for it get an error."""

import threading

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.nn.parallel import DistributedDataParallel

import vcollect as vc
from vcollect.virtual import Deadlock, run, trace


def sums_until_a_loss():
    sums = []
    try:
        for _ in range(4):
            x = torch.ones(())
            dist.all_reduce(x)
            sums.append(x.item())
    except RuntimeError as error:
        return sums, str(error)
    return sums, None


@pytest.mark.parametrize("schedule", [None, 0, 1])
@pytest.mark.parametrize("victim", range(3))
def test_the_others_get_an_error_in_the_call_that_the_rank_never_made(victim, schedule):
    threads = threading.active_count()
    with trace() as record:
        results = run(sums_until_a_loss, 3, kill={victim: 3}, schedule=schedule)
    assert results.pop(victim) is None
    for sums, error in results:
        assert sums == [3, 3]
        assert f"rank {victim} was killed at {__file__}:" in error
    assert sum(entry.rank == victim for entry in record) == 2
    assert threading.active_count() == threads


def test_an_error_that_no_rank_catches_ends_the_run():
    with pytest.raises(RuntimeError, match="rank 1 was killed"):
        run(dist.barrier, 2, kill={1: 1})


def test_survivors_go_on_in_a_group_without_the_rank_which_cleans_up_only_after_them():
    events = []

    def fn():
        survivors, x = dist.new_group([0, 2]), torch.ones(())
        try:
            dist.barrier()
        except RuntimeError:
            dist.all_reduce(x, group=survivors)
        finally:
            events.append(dist.get_rank())
        return x.item()

    assert run(fn, 3, kill={1: 1}) == [2, None, 2]
    assert events == [0, 2, 1]


def test_what_the_rank_had_started_completes():
    def fn():
        x = torch.ones(())
        work = dist.all_reduce(x, async_op=True)
        if dist.get_rank() == 0:
            dist.barrier()
        work.wait()
        return x.item()

    assert run(fn, 2, kill={0: 2}) == [None, 2]


def step_of_ddp(x):
    DistributedDataParallel(torch.nn.Linear(1, 1))(x).backward()


def polled(x):
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    work.wait()


@pytest.mark.parametrize("victim", [0, 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: dist.recv(x, 1 - dist.get_rank()),
        lambda x: dist.send(x, 1 - dist.get_rank()),
        dist.recv,
        polled,
        lambda x: funcol.all_reduce(x, "sum", dist.group.WORLD) + 1,
        lambda x: dist.all_gather_object([None] * 2, 1),
        step_of_ddp,
    ],
)
def test_every_kind_of_wait_for_the_rank_fails(call, victim):
    def fn():
        if dist.get_rank() == victim:
            dist.barrier()
        with pytest.raises(RuntimeError, match=f"rank {victim} was killed"):
            call(torch.ones(1))
        return True

    assert run(fn, 2, kill={victim: 1}) == [True if rank != victim else None for rank in range(2)]


def test_a_rank_cannot_catch_its_own_end():
    def fn():
        try:
            dist.barrier()
        except BaseException:
            return "caught"

    assert run(fn, 2, kill={0: 1}) == [None, "caught"]


def test_a_wait_on_a_store_for_the_rank_is_a_deadlock_that_names_it():
    store = dist.HashStore()
    with pytest.raises(Deadlock, match="rank 1: was killed at"):
        run(lambda: dist.barrier() if dist.get_rank() else store.get("key"), 2, kill={1: 1})


def test_a_count_that_is_never_reached_is_reported():
    with pytest.warns(vc.VirtualRankWarning, match="rank 1 was not killed: it made 4 collectives, not 5"):
        assert run(sums_until_a_loss, 2, kill={1: 5}) == [([2] * 4, None)] * 2


def test_the_error_spreads_as_survivors_give_up():
    def fn():
        rank = dist.get_rank()
        try:
            dist.recv(torch.ones(1), rank + 1) if rank < 2 else dist.barrier()
        except RuntimeError as error:
            return str(error)

    first, second, _ = run(fn, 3, kill={2: 1})
    assert ("rank 1 returned" in first, "rank 2 was killed" in second) == (True, True)


@pytest.mark.parametrize("schedule", range(6))
def test_a_rank_that_returned_before_the_loss_counts_as_lost_too(schedule):
    def fn():
        if dist.get_rank() == 2:
            dist.barrier()
        if dist.get_rank() == 0:
            with pytest.raises(RuntimeError, match="rank 1 returned"):
                dist.recv(torch.ones(1), 1)

    run(fn, 3, kill={2: 1}, schedule=schedule)
