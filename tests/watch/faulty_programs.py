"""Plain ``torch.distributed`` programs for four ranks, each with one planted fault."""

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

SIZE = 4


def on(rank, odd, usual):
    return odd if dist.get_rank() == rank else usual


def untouched_by(collective, x):
    """Make the call, and fail in another way if any data has reached this rank's tensor."""
    x.fill_(dist.get_rank())
    try:
        collective(x)
    finally:
        assert (x == dist.get_rank()).all(), "data has moved"


def different_collective():
    untouched_by(on(3, lambda x: dist.barrier(), dist.all_reduce), torch.empty(2, 3))


def different_shape():
    dist.barrier()
    untouched_by(dist.all_reduce, torch.empty(on(1, (3, 2), (2, 3))))


def different_dtype():
    untouched_by(dist.all_reduce, torch.empty(4, dtype=on(0, torch.int32, torch.float32)))


def different_op():
    untouched_by(lambda x: dist.all_reduce(x, on(2, dist.ReduceOp.MAX, dist.ReduceOp.SUM)), torch.empty(4))


def different_root():
    untouched_by(lambda x: dist.broadcast(x, on(3, 1, 0)), torch.empty(4))


def different_order():
    collectives = [dist.all_reduce, lambda x: dist.broadcast(x, 0)]
    for collective in on(1, collectives[::-1], collectives):
        untouched_by(collective, torch.empty(4))


def async_shape():
    work = dist.all_reduce(torch.ones(on(2, 5, 4)), async_op=True)
    work.wait()


def all_to_all_sizes():
    dist.all_to_all_single(torch.empty(4), torch.ones(on(2, 5, 4)), [1] * 4, [1, on(2, 2, 1), 1, 1])


def message_size():
    if dist.get_rank() == 0:
        dist.send(torch.ones(3), 1)
    if dist.get_rank() == 1:
        untouched_by(dist.recv, torch.empty(4))
    dist.barrier()


def functional_op():
    funcol.all_reduce(torch.ones(4), on(1, "max", "sum"), dist.group.WORLD).sum()


def shape_in_a_compiled_graph():
    graph = torch.fx.Graph()
    graph.call_function(dist.all_reduce, (graph.placeholder("x"),))
    graph.output(None)
    torch.fx.GraphModule(nn.Module(), graph)(torch.ones(on(1, 5, 4)))


def ddp_rank_skips_backward():
    model = DistributedDataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(2)).sum()
    if dist.get_rank() != 2:
        loss.backward()
    dist.barrier()


def fsdp_rank_evaluates_alone():
    model = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cpu", (SIZE,)))
    if dist.get_rank() == 0:
        model(torch.ones(4))
    dist.barrier()


def cycle_of_groups():
    groups = [dist.new_group(), dist.new_group()]
    for group in on(0, groups[::-1], groups):
        dist.all_reduce(torch.ones(1), group=group)


def cycle_of_messages():
    dist.send(torch.ones(1), (dist.get_rank() + 1) % SIZE)
    dist.recv(torch.ones(1), (dist.get_rank() - 1) % SIZE)


def cycle_of_async_waits():
    group = dist.new_group()
    if dist.get_rank() < 2:
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
    funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).sum()


def rank_leaves():
    if dist.get_rank() != 1:
        dist.all_reduce(torch.ones(1))


def nobody_sends():
    if dist.get_rank() == 2:
        dist.recv(torch.ones(1))


def ddp_rank_runs_out_of_data():
    model = DistributedDataParallel(nn.Linear(2, 2))
    for _ in range(on(3, 2, 3)):
        model(torch.ones(2)).sum().backward()


# Each program, and words that its report has to hold.
MISMATCHES = {
    different_collective: "the ranks call different collectives",
    different_shape: "in collective 2 of group 0 (ranks 0-3), the ranks disagree on shape",
    different_dtype: "the ranks disagree on dtype",
    different_op: "the ranks disagree on op",
    different_root: "the ranks disagree on root",
    different_order: "rank 1: broadcast(",
    async_shape: "rank 2: all_reduce(shape=[5]",
    all_to_all_sizes: "rank 2 sends 2 elements to rank 1, which expects 1",
    message_size: "in a message on group 0 (ranks 0-3), the ranks disagree on numel",
    functional_op: "the ranks disagree on op",
    shape_in_a_compiled_graph: "rank 1: all_reduce(shape=[5]",
    ddp_rank_skips_backward: "ranks 0, 1, 3: all_reduce(shape=[6]",
    fsdp_rank_evaluates_alone: "rank 0: all_gather_single(",
}
DEADLOCKS = {
    cycle_of_groups: "rank 0: waits in all_reduce(shape=[1], dtype=float32, device=cpu, op=SUM) on group 2",
    cycle_of_messages: "rank 3: waits in send(",
    cycle_of_async_waits: "ranks 2, 3: waits in all_reduce(",
    rank_leaves: "rank 1: returned",
    nobody_sends: "src=any",
    ddp_rank_runs_out_of_data: "ranks 0-2: waits in all_reduce(shape=[6]",
}
# The ranks that are gone before there is a fault. All others have to raise it.
RETURNING_RANKS = {rank_leaves: {1}, nobody_sends: {0, 1, 3}, ddp_rank_runs_out_of_data: {3}}
PROGRAMS = [*MISMATCHES, *DEADLOCKS]
