"""Plain ``torch.distributed`` programs for four ranks, which know nothing of vcollect.

As a script under torchrun, this runs them all and saves each rank's results in the given directory.
"""

import copy
import sys
import warnings
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed import pipelining
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

SIZE = 4


def mine(*shape):
    """Small integers that differ between ranks. Their sums are exact in any order."""
    generator = torch.Generator().manual_seed(dist.get_rank())
    return torch.randint(-9, 10, shape, generator=generator).float()


def neighbours():
    return (dist.get_rank() - 1) % SIZE, (dist.get_rank() + 1) % SIZE


# Communication, whose results are exact


def reduce_ops():
    results = {}
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR", "AVG"):
        x = mine(2, 3) if name == "AVG" else mine(2, 3).long()
        dist.all_reduce(x, getattr(dist.ReduceOp, name))
        results[name] = x
    for dtype in (torch.bfloat16, torch.float64, torch.complex64, torch.int8):
        results[str(dtype)] = mine(3).to(dtype)
        dist.all_reduce(results[str(dtype)])
    return results


def rooted_collectives():
    rank = dist.get_rank()
    told, summed, dealt, gathered = mine(3), mine(3), mine(3), torch.zeros(SIZE, 3)
    dist.broadcast(told, src=1)
    dist.reduce(summed, dst=2)
    dist.scatter(dealt, list(mine(SIZE, 3)) if rank == 3 else None, src=3)
    dist.gather(mine(3), list(gathered) if rank == 1 else None, dst=1)
    return told, summed if rank == 2 else None, dealt, gathered


def gathers_and_scatters():
    rank = dist.get_rank()
    listed, single, pairs = torch.empty(SIZE, 3), torch.empty(SIZE * 3), torch.empty(SIZE, 2, 3)
    dist.all_gather(list(listed), mine(3))
    dist.all_gather_into_tensor(single, mine(3))
    dist.all_gather_coalesced([list(pair) for pair in pairs], list(mine(2, 3)))
    piece, row = torch.empty(3), torch.empty(3)
    dist.reduce_scatter_tensor(piece, mine(SIZE * 3))
    dist.reduce_scatter(row, list(mine(SIZE, 3)), dist.ReduceOp.MAX)
    even, uneven = torch.empty(SIZE, 2), torch.empty(SIZE * rank)
    dist.all_to_all_single(even, mine(SIZE, 2))
    dist.all_to_all_single(uneven, mine(6), [rank] * SIZE, [0, 1, 2, 3])
    return listed, single, pairs, piece, row, even, uneven


def objects():
    rank = dist.get_rank()
    everyone, at_root, told, dealt, passed = [None] * SIZE, [None] * SIZE, [{"from": rank}], [None], [None]
    dist.all_gather_object(everyone, [rank] * rank)
    dist.gather_object(rank, at_root if rank == 1 else None, dst=1)
    dist.broadcast_object_list(told, src=2)
    dist.scatter_object_list(dealt, [0, (1,), [2], {"three": 3}] if rank == 0 else None, src=0)
    if rank % 2:
        dist.recv_object_list(passed, rank - 1)
    else:
        dist.send_object_list([{"from": rank}], rank + 1)
    return everyone, at_root, told, dealt, passed


def async_work_in_subgroups():
    parity = [dist.new_group(ranks) for ranks in ([0, 2], [1, 3])][dist.get_rank() % 2]
    x, y = mine(3), mine(4)
    works = [dist.all_reduce(x, group=parity, async_op=True), dist.broadcast(y, 3, async_op=True)]
    future = dist.all_reduce(mine(2), async_op=True).get_future()
    for work in reversed(works):
        work.wait()
    return x, y, future.wait()[0]


def messages():
    rank, (left, right) = dist.get_rank(), neighbours()
    ring, first, second, anyone = torch.empty(4, 3)
    batch = [dist.P2POp(dist.isend, mine(3), right), dist.P2POp(dist.irecv, ring, left)]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    sends = [dist.isend(mine(3) * tag, left, tag=tag) for tag in (1, 2)]
    dist.recv(second, right, tag=2)
    dist.recv(first, right, tag=1)
    for work in sends:
        work.wait()
    senders = {}
    if rank == 0:
        for _ in range(SIZE - 1):
            source = dist.recv(anyone, tag=3)
            senders[source] = anyone.clone()
    else:
        dist.send(mine(3), 0, tag=3)
    return ring, first, second, senders


def functional_collectives():
    x, group = mine(SIZE, 2), dist.group.WORLD
    lazy = (
        funcol.all_reduce(x, "max", group),
        funcol.all_gather_tensor(x, 1, group),
        funcol.reduce_scatter_tensor(x, "sum", 0, group),
        funcol.all_to_all_single(x, None, None, group),
        funcol.broadcast(x, 1, group),
        *funcol.all_gather_into_tensor_coalesced([x, x[0]], group),
    )
    return [result + 0 for result in lazy]


def dtensors():
    mesh = init_device_mesh("cpu", (2, 2))
    x = distribute_tensor(mine(5, 7), mesh, [Shard(0), Shard(1)])
    partial = DTensor.from_local(mine(5, 7), mesh, [Partial(), Partial()])
    moved = (x + partial).redistribute(mesh, [Shard(1), Replicate()])
    return x.to_local() + 0, moved.to_local() + 0, (x @ x.T).full_tensor() + 0


def compiled():
    def shifted_sum(x):
        return funcol.all_reduce(x * dist.get_rank(), "sum", dist.group.WORLD) + dist.get_rank()

    return torch.compile(shifted_sum, backend="eager")(mine(3)) + 0


COMMUNICATION = [
    reduce_ops,
    rooted_collectives,
    gathers_and_scatters,
    objects,
    async_work_in_subgroups,
    messages,
    functional_collectives,
    dtensors,
    compiled,
]


# Training. Each program returns the whole parameters that `single_device` arrives at.


def problem(device):
    torch.manual_seed(0)
    # Ten hidden units do not split evenly over four ranks.
    model = nn.Sequential(nn.Linear(6, 10), nn.Tanh(), nn.Linear(10, 8), nn.Tanh(), nn.Linear(8, 12))
    x, target = torch.randn(8, 6), torch.randint(12, (8,))
    return model.to(device, torch.float64), x.to(device, torch.float64), target.to(device)


def train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5, foreach=False)
    for _ in range(3):
        optimizer.zero_grad()
        backward()
        optimizer.step()
    return [(p.full_tensor() if isinstance(p, DTensor) else p).detach().clone() for p in model.parameters()]


def train_on_own_rows(model, x, target, part=None, parts=SIZE):
    x, target = (t.chunk(parts)[dist.get_rank() if part is None else part] for t in (x, target))
    return train(model, lambda: cross_entropy(model(x), target).backward())


def single_device(device):
    return train_on_own_rows(*problem(device), part=0, parts=1)


def ddp(device):
    model, x, target = problem(device)
    model[0].weight.data += dist.get_rank()  # DDP starts all ranks from the first one's parameters
    return train_on_own_rows(DistributedDataParallel(model, bucket_cap_mb=1e-4), x, target)


def ddp_with_a_hook_and_accumulation(device):
    model, x, target = problem(device)
    model = DistributedDataParallel(model, find_unused_parameters=True, gradient_as_bucket_view=True)
    model.register_comm_hook(None, allreduce_hook)
    rows = 2 * dist.get_rank(), 2 * dist.get_rank() + 1

    def backward():
        with model.no_sync():
            (cross_entropy(model(x[rows[0]]), target[rows[0]]) / 2).backward()
        (cross_entropy(model(x[rows[1]]), target[rows[1]]) / 2).backward()

    return train(model, backward)


def shard_layers(model, mesh):
    for module in (*model[::2], model):
        fully_shard(module, mesh=mesh)
    return model


def fsdp(device):
    model, x, target = problem(device)
    return train_on_own_rows(shard_layers(model, init_device_mesh(device, (SIZE,))), x, target)


def hybrid_fsdp(device):
    model, x, target = problem(device)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("replicate", "shard"))
    return train_on_own_rows(shard_layers(model, mesh), x, target)


def tensor_parallel_with_loss_parallel(device):
    model, x, target = problem(device)
    mesh = init_device_mesh(device, (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": ColwiseParallel(), "2": RowwiseParallel(), "4": ColwiseParallel(use_local_output=False)}
    parallelize_module(model, mesh["tensor"], plan)
    fully_shard(model, mesh=mesh["data"])
    with loss_parallel():
        return train_on_own_rows(model, x, target, part=mesh["data"].get_local_rank(), parts=2)


def pipeline(device):
    model, x, target = problem(device)
    rank = dist.get_rank()
    group = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][rank // 2]
    layers = copy.deepcopy(model[2:] if rank % 2 else model[:2])
    stage = pipelining.PipelineStage(layers, rank % 2, 2, torch.device(device), group=group)
    schedule = pipelining.Schedule1F1B(stage, n_microbatches=4, loss_fn=cross_entropy)
    own = train(layers, lambda: schedule.step(target=target) if rank % 2 else schedule.step(x))
    stages = [None, None]
    dist.all_gather_object(stages, own, group)
    return stages[0] + stages[1]


TRAINING = [
    ddp,
    ddp_with_a_hook_and_accumulation,
    fsdp,
    hybrid_fsdp,
    tensor_parallel_with_loss_parallel,
    pipeline,
]


def ddp_with_uneven_batches():
    model, x, target = problem("cpu")
    model = DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with warnings.catch_warnings(), model.join():  # join changes the warning filters
        for row in range(dist.get_rank() + 1):
            optimizer.zero_grad()
            cross_entropy(model(x[row]), target[row]).backward()
            optimizer.step()
    return [p.detach() for p in model.parameters()]


def checkpoint(directory):
    """Saves rows split over all ranks, and loads them as columns."""
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    dcp.save({"x": distribute_tensor(mine(5, 7), mesh, [Shard(0)])}, checkpoint_id=directory)
    state = {"x": distribute_tensor(torch.zeros(5, 7), mesh, [Shard(1)])}
    dcp.load(state, checkpoint_id=directory)
    return state["x"].to_local()


def everything(directory):
    """The results that are exact, and those that depend on the order of a sum."""
    exact = {program.__name__: program() for program in COMMUNICATION}
    exact["checkpoint"] = checkpoint(directory)
    rounded = {program.__name__: program("cpu") for program in TRAINING}
    rounded["ddp_with_uneven_batches"] = ddp_with_uneven_batches()
    return exact, rounded


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.save(everything(Path(sys.argv[1], "checkpoint")), Path(sys.argv[1], f"{dist.get_rank()}.pt"))
    dist.barrier()
    dist.destroy_process_group()
