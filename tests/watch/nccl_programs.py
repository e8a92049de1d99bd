"""Programs for four NCCL ranks whose default device is the GPU."""

import faulty_programs as faulty
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

BLOCKING_FAULTS = [
    faulty.different_collective,
    faulty.different_shape,
    faulty.different_dtype,
    faulty.different_op,
    faulty.different_root,
    faulty.different_order,
    faulty.cycle_of_groups,
    faulty.rank_leaves,
]
# In these NCCL has been given a call that never ends, so it has to be aborted.
ASYNC_FAULTS = [faulty.async_shape, faulty.ddp_rank_skips_backward, faulty.ddp_rank_runs_out_of_data]


def training_and_messages():
    rank, size = dist.get_rank(), dist.get_world_size()
    ddp = DistributedDataParallel(nn.Linear(4, 4))
    fsdp = fully_shard(nn.Linear(4, 4), mesh=init_device_mesh("cuda", (size,)))
    for model in (ddp, fsdp, ddp, fsdp):
        model(torch.full((4,), float(rank))).sum().backward()
    assert (ddp.module.weight.grad == size - 1).all()
    assert (fsdp.weight.grad.full_tensor() == size - 1).all()
    assert funcol.all_reduce(torch.ones(1), "sum", dist.group.WORLD).item() == size
    left, right, received = (rank - 1) % size, (rank + 1) % size, torch.empty(1)
    ring = [
        dist.P2POp(dist.isend, torch.tensor([float(rank)]), right),
        dist.P2POp(dist.irecv, received, left),
    ]
    for work in dist.batch_isend_irecv(ring):
        work.wait()
    assert received.item() == left


def the_host_runs_ahead_of_nccl():
    """It works only because rank 0's first call does not block its host."""
    gloo, on_gpu, on_cpu = dist.new_group(backend="gloo"), torch.zeros(1), torch.ones(1, device="cpu")
    dist.all_reduce(on_gpu)  # a first call does block, while NCCL connects the ranks
    on_gpu += 1
    calls = [(on_gpu, None), (on_cpu, gloo)]
    for tensor, group in calls if dist.get_rank() == 0 else calls[::-1]:
        dist.all_reduce(tensor, group=group)
    assert on_gpu.item() == on_cpu.item() == dist.get_world_size()


SOUND = [training_and_messages, the_host_runs_ahead_of_nccl]
