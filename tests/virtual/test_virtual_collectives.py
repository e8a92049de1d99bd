"""Each collective gives what its definition says, under every spelling that torch has for it."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.testing import assert_close

from vcollect.virtual import run

# Newer torch deprecates names that older torch needs, and both have to work.
pytestmark = pytest.mark.filterwarnings("ignore:.*deprecated")

FOLDS = {
    "SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


def spellings(*names):
    return [name for name in names if hasattr(dist, name)]


def rows(world_size, *shape, device="cpu"):
    """One different tensor per rank, stacked."""
    generator = torch.Generator().manual_seed(world_size)
    return torch.randint(-9, 10, (world_size, *shape), generator=generator).float().to(device)


def all_reduced(whole, op=dist.ReduceOp.SUM):
    x = whole[dist.get_rank()]
    dist.all_reduce(x, op)
    return x


@pytest.mark.parametrize("world_size", [1, 3])
@pytest.mark.parametrize("op", FOLDS)
def test_all_reduce_applies_its_op(op, world_size, device):
    whole = rows(world_size, 2, 3, device=device).long()
    results = run(all_reduced, world_size, (whole, getattr(dist.ReduceOp, op)))
    assert_close(results, [functools.reduce(FOLDS[op], whole)] * world_size)


def test_all_reduce_averages(device):
    whole = rows(3, 5, device=device)
    assert_close(run(all_reduced, 3, (whole, dist.ReduceOp.AVG)), [whole.mean(0)] * 3)


def test_premul_sum_uses_the_factor_of_each_rank(device):
    whole = rows(3, 5, device=device)
    results = run(lambda w: all_reduced(w, dist._make_nccl_premul_sum(dist.get_rank() + 0.5)), 3, (whole,))
    assert_close(results, [0.5 * whole[0] + 1.5 * whole[1] + 2.5 * whole[2]] * 3)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64, torch.complex64, torch.bool])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_all_reduce_takes_any_dtype_and_shape(dtype, shape, device):
    whole = rows(2, *shape, device=device).to(dtype)
    assert_close(run(all_reduced, 2, (whole,)), [whole[0] + whole[1]] * 2)


def test_sums_follow_rank_order_not_arrival_order():
    def fn():
        # Rank 0 arrives last: waiting on a group of its own gives the others their turn first.
        alone = dist.new_group([0])
        if dist.get_rank() == 0:
            dist.barrier(alone)
        return all_reduced(torch.tensor([1e8, -1e8, 1.0])).item()

    assert run(fn, 3) == [1.0] * 3


def test_broadcast_and_reduce_honour_the_root(device):
    def fn(whole):
        copied, summed = whole[dist.get_rank()].clone(), whole[dist.get_rank()].clone()
        dist.broadcast(copied, src=1)
        dist.reduce(summed, dst=2)
        return copied, summed

    whole = rows(3, 4, device=device)
    assert_close(run(fn, 3, (whole,)), [(whole[1], whole[0]), (whole[1], whole[1]), (whole[1], whole.sum(0))])


def test_all_gather_fills_a_list(device):
    def fn(whole):
        outputs = list(torch.empty_like(whole))
        dist.all_gather(outputs, whole[dist.get_rank()])
        return torch.stack(outputs)

    whole = rows(3, 2, 2, device=device)
    assert_close(run(fn, 3, (whole,)), [whole] * 3)


@pytest.mark.parametrize("name", spellings("all_gather_single", "all_gather_into_tensor", "_all_gather_base"))
@pytest.mark.parametrize("width", [0, 2])
def test_all_gather_fills_one_tensor(name, width, device):
    def fn(whole):
        output = whole.new_empty(6, width)
        getattr(dist, name)(output, whole[dist.get_rank()])
        return output

    whole = rows(3, 2, width, device=device)
    assert_close(run(fn, 3, (whole,)), [whole.flatten(0, 1)] * 3)


def test_all_gather_may_read_from_its_own_output(device):
    def fn(whole):
        output = torch.zeros_like(whole)
        output[dist.get_rank()] = whole[dist.get_rank()]
        dist.all_gather_into_tensor(output.view(-1), output[dist.get_rank()])
        return output

    whole = rows(3, 4, device=device)
    assert_close(run(fn, 3, (whole,)), [whole] * 3)


def test_scatter_and_gather_honour_the_root(device):
    def fn(whole):
        rank = dist.get_rank()
        piece, gathered = torch.empty_like(whole[0]), torch.zeros_like(whole)
        dist.scatter(piece, list(whole) if rank == 1 else None, src=1)
        dist.gather(piece * 2, list(gathered) if rank == 2 else None, dst=2)
        return piece, gathered

    whole = rows(3, 4, device=device)
    assert_close(run(fn, 3, (whole,)), [(whole[0], whole * 0), (whole[1], whole * 0), (whole[2], whole * 2)])


@pytest.mark.skipif(not hasattr(dist, "gather_single"), reason="this torch has no gather_single")
def test_gather_fills_one_tensor(device):
    def fn(whole):
        output = torch.zeros_like(whole) if dist.get_rank() == 1 else None
        dist.gather_single(whole[dist.get_rank()], output, dst=1)
        return output

    whole = rows(2, 4, device=device)
    assert_close(run(fn, 2, (whole,)), [None, whole])


@pytest.mark.parametrize(
    "name", spellings("reduce_scatter", "reduce_scatter_single", "reduce_scatter_tensor")
)
@pytest.mark.parametrize("width", [0, 2])
def test_reduce_scatter_gives_each_rank_its_slice(name, width, device):
    def fn(whole):
        mine, output = whole[dist.get_rank()], whole.new_empty(width)
        getattr(dist, name)(
            output, list(mine) if name == "reduce_scatter" else mine.flatten(), dist.ReduceOp.MAX
        )
        return output

    whole = rows(3, 3, width, device=device)
    assert_close(run(fn, 3, (whole,)), list(whole.amax(0)))


def test_lists_may_hold_pieces_of_different_sizes(device):
    def fn(whole):
        rank, gathered = dist.get_rank(), torch.empty_like(whole[0])
        pieces = whole[rank].split([1, 0, 3])
        own = torch.empty_like(pieces[rank])
        dist.reduce_scatter(own, list(pieces))
        dist.all_gather(list(gathered.split([1, 0, 3])), own)
        return gathered

    whole = rows(3, 4, device=device)
    assert_close(run(fn, 3, (whole,)), [whole.sum(0)] * 3)


def test_coalesced_calls_share_one_handle(device):
    def fn(whole):
        mine = whole[dist.get_rank()]
        with dist._coalescing_manager(device=torch.device(device), async_ops=True) as batch:
            dist.all_reduce(mine[0])
            dist.all_reduce(mine[1])
            dist.broadcast(mine[2], 1, async_op=True)
        batch.wait()
        return mine

    whole = rows(2, 3, 2, device=device)
    assert_close(run(fn, 2, (whole,)), [torch.cat([whole.sum(0)[:2], whole[1, 2:]])] * 2)


def test_all_to_all_transposes(device):
    def fn(whole):
        listed, single = torch.empty_like(whole[0]), torch.empty_like(whole[0])
        dist.all_to_all(list(listed), list(whole[dist.get_rank()]))
        dist.all_to_all_single(single, whole[dist.get_rank()])
        return listed, single

    whole = rows(3, 3, 2, device=device)
    assert_close(run(fn, 3, (whole,)), [(whole[:, rank],) * 2 for rank in range(3)])


def test_all_to_all_single_takes_uneven_and_empty_splits(device):
    def fn():
        rank = dist.get_rank()
        output = torch.empty(3 * rank, dtype=torch.long, device=device)
        dist.all_to_all_single(output, torch.arange(3, device=device) + 10 * rank, [rank] * 3, [0, 1, 2])
        return output.tolist()

    assert run(fn, 3) == [[], [0, 10, 20], [1, 2, 11, 12, 21, 22]]


def test_object_collectives():
    def fn():
        rank = dist.get_rank()
        everyone, at_root, told, dealt = [None] * 2, [None] * 2, [{"from": rank}], [None]
        dist.all_gather_object(everyone, "x" * (rank + 1))
        dist.gather_object(rank, at_root if rank == 1 else None, dst=1)
        dist.broadcast_object_list(told, src=1)
        dist.scatter_object_list(dealt, ["a", ("b", 2)] if rank == 0 else None, src=0)
        return everyone, at_root, told, dealt

    assert run(fn, 2) == [
        (["x", "xx"], [None, None], [{"from": 1}], ["a"]),
        (["x", "xx"], [0, 1], [{"from": 1}], [("b", 2)]),
    ]


@pytest.mark.parametrize("barrier", [dist.barrier, dist.monitored_barrier])
def test_a_barrier_holds_every_rank_and_they_go_on_in_order(barrier):
    events = []

    def fn():
        for step in range(3):
            events.append((step, dist.get_rank()))
            barrier()

    run(fn, 3)
    assert events == [(step, rank) for step in range(3) for rank in range(3)]


def test_async_work_reads_at_the_call_and_writes_at_the_wait(device):
    def fn():
        first, second = torch.ones(1, device=device), torch.full((1,), 5.0, device=device)
        works = [dist.all_reduce(x, async_op=True) for x in (first, second)]
        dist.barrier()
        before = first.item()
        for work in reversed(works):
            work.wait()
        second += 1
        works[1].wait()
        return before, first.item(), second.item()

    assert run(fn, 2) == [(1.0, 2.0, 11.0)] * 2


def test_async_work_can_be_polled_or_turned_into_a_future():
    def fn():
        polled = torch.ones(1)
        work = dist.all_reduce(polled, async_op=True)
        while not work.is_completed():
            pass
        future = dist.all_reduce(torch.ones(1), async_op=True).get_future()
        return polled.item(), future.wait()[0].item()

    assert run(fn, 3, timeout=30) == [(3.0, 3.0)] * 3


def test_functional_collectives_and_their_lazy_results(device):
    def fn(whole):
        mine, group = whole[dist.get_rank()], dist.group.WORLD
        return (
            funcol.all_reduce(mine, "sum", group),
            funcol.all_gather_tensor(mine, 0, group),
            funcol.reduce_scatter_tensor(mine, "sum", 0, group),
            funcol.all_to_all_single(mine, None, None, group),
            funcol.broadcast(mine, 1, group),
            *funcol.all_reduce_coalesced([mine, mine[:1]], "max", group),
        )

    whole = rows(2, 2, 3, device=device)
    total, largest = whole.sum(0), whole.amax(0)
    for rank, lazy in enumerate(run(fn, 2, (whole,))):
        expected = total, whole.flatten(0, 1), total[[rank]], whole[:, rank], whole[1], largest, largest[:1]
        assert_close([result + 0 for result in lazy], expected)


class SumGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, grad):
        grad = grad.clone()
        dist.all_reduce(grad)
        return grad


def test_a_collective_inside_backward(device):
    def fn(x):
        # inference_mode(False) sends CUDA backward to torch's own thread unless that is prevented.
        with torch.inference_mode(False):
            (SumGradient.apply(x) * (dist.get_rank() + 1)).sum().backward()
        (grad,) = torch.autograd.grad(SumGradient.apply(x).sum(), x)
        return x.grad.tolist(), grad.tolist()

    x = torch.ones(2, device=device, requires_grad=True)
    assert run(fn, 3, (x,), timeout=60) == [([6.0, 6.0], [3.0, 3.0])] * 3


def test_collectives_are_invisible_to_autograd_autocast_and_inference_mode(device):
    def fn():
        leaf = torch.ones(2, device=device, requires_grad=True)
        dist.all_reduce(leaf)
        with torch.autocast(device, dtype=torch.bfloat16), torch.inference_mode(dist.get_rank() == 0):
            half = torch.empty(2, dtype=torch.float16, device=device)
            dist.all_gather_into_tensor(half, half.new_ones(1))
        return leaf.tolist(), leaf._version, leaf.grad_fn, half.tolist()

    assert run(fn, 2) == [([2.0, 2.0], 0, None, [1.0, 1.0])] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("slow_rank", [0, 1, 2])
def test_ranks_on_side_streams_see_each_others_finished_inputs(slow_rank):
    def fn():
        with torch.cuda.stream(torch.cuda.Stream()):
            x = torch.zeros(1 << 16, device="cuda")
            if dist.get_rank() == slow_rank:
                torch.cuda._sleep(200_000_000)
            x += dist.get_rank() + 1
            dist.all_reduce(x)
            return x.cpu()

    # The first run loads the kernels, which synchronises the device and would hide a race.
    for _ in range(2):
        assert_close(run(fn, 3), [torch.full((1 << 16,), 6.0)] * 3)
