"""Subgroups, device meshes, and the parts of torch that are built on them."""

import io
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import loss_parallel
from torch.testing import assert_close

import vcollect
from vcollect.virtual import CollectiveMismatch, run

pytestmark = pytest.mark.filterwarnings("ignore:.*NCCL support is not compiled")


def sum_of_ranks(group, device="cpu"):
    x = torch.tensor(dist.get_rank(), device=device)
    dist.all_reduce(x, group=group)
    return x.item()


def test_the_default_group_is_initialised():
    results = run(lambda: (dist.get_rank(), dist.get_world_size(), dist.group.WORLD.rank()), 3)
    assert results == [(0, 3, 0), (1, 3, 1), (2, 3, 2)]


@pytest.mark.parametrize("options", [{}, {"backend": "nccl"}, {"use_local_synchronization": True}])
def test_subgroups_keep_their_collectives_apart(options, device):
    def fn():
        groups = [dist.new_group(ranks, **options) for ranks in ([0, 2], [1, 3])]
        mine = groups[dist.get_rank() % 2]
        return dist.get_rank(mine), dist.get_process_group_ranks(mine), sum_of_ranks(mine, device)

    assert run(fn, 4) == [(0, [0, 2], 2), (0, [1, 3], 4), (1, [0, 2], 2), (1, [1, 3], 4)]


def test_the_root_of_a_subgroup_is_a_global_rank_and_outsiders_are_not_members():
    def fn():
        group, x = dist.new_group([1, 2]), torch.tensor(dist.get_rank())
        if dist.get_rank() > 0:
            dist.broadcast(x, src=2, group=group)
        return dist.get_rank(group), x.item()

    assert run(fn, 3) == [(-1, 0), (0, 2), (1, 2)]


def test_a_rank_may_destroy_its_groups_and_start_again():
    def fn():
        dist.destroy_process_group(dist.new_group([0, 1]))
        dist.barrier()
        dist.destroy_process_group()
        assert not dist.is_initialized()
        dist.init_process_group("nccl")
        return dist.get_backend(), sum_of_ranks(None)

    assert run(fn, 3) == [("nccl", 3)] * 3


def test_meshes_of_one_and_two_dimensions(device):
    def fn():
        line = init_device_mesh(device, (6,))
        grid = init_device_mesh(device, (2, 3), mesh_dim_names=("batch", "vocab"))
        sums = [sum_of_ranks(mesh.get_group(), device) for mesh in (line, grid["batch"], grid["vocab"])]
        return list(grid.get_coordinate()), sums

    assert run(fn, 6) == [([r // 3, r % 3], [15, 3 + 2 * (r % 3), 3 + 9 * (r // 3)]) for r in range(6)]


@pytest.mark.parametrize("world_size", [2, 3, 4])
def test_dtensor_values_and_gradients_on_uneven_shards(world_size, device):
    def fn(whole):
        mesh = init_device_mesh(device, (world_size,))
        x = distribute_tensor(whole, mesh, [Shard(0)]).requires_grad_()
        y = (x.square() + x.new_ones(x.shape)).redistribute(mesh, [Shard(1)])
        y.sum().redistribute(mesh, [Replicate()]).backward()
        return y.full_tensor(), x.grad.full_tensor()

    whole = torch.arange(35.0, device=device).view(5, 7)
    assert_close(run(fn, world_size, (whole,)), [(whole.square() + 1, 2 * whole)] * world_size)


def test_the_all_to_all_that_dtensor_uses_on_a_gpu(device):
    def fn(whole):
        rows = whole.chunk(2)[dist.get_rank()]
        return torch.ops._dtensor.shard_dim_alltoall(rows, 0, 1, dist.group.WORLD.group_name)

    whole = torch.arange(24.0, device=device).view(4, 6)
    assert_close(run(fn, 2, (whole,)), list(whole.chunk(2, 1)))


def test_a_collective_refuses_a_dtensor():
    with pytest.raises(TypeError, match="got a DTensor"):
        run(lambda: dist.all_reduce(DTensor.from_local(torch.ones(1), init_device_mesh("cpu", (2,)))), 2)


def test_no_two_ranks_or_runs_have_equal_meshes():
    meshes = [mesh for _ in range(2) for mesh in run(init_device_mesh, 2, ("cpu", (2,)))]
    assert len(set(meshes)) == 4
    assert run(lambda: init_device_mesh("cpu", (2,)) == init_device_mesh("cpu", (2,)), 2) == [True, True]


def test_ranks_enter_and_leave_loss_parallel_independently(device):
    def fn(logits, target):
        mesh = init_device_mesh(device, (2,))
        split = DTensor.from_local(logits.chunk(2, 1)[dist.get_rank()], mesh, [Shard(1)])
        with loss_parallel():
            return torch.nn.functional.cross_entropy(split, target).full_tensor()

    logits, target = torch.randn(3, 8, device=device), torch.tensor([0, 7, 4], device=device)
    assert_close(run(fn, 2, (logits, target)), [torch.nn.functional.cross_entropy(logits, target)] * 2)


COMPILED_PROGRAM = """
import sys, torch, torch.distributed as dist
def hooks():
    return list(dist.Backend.backend_list), list(sys.meta_path), dist.distributed_c10d.rendezvous
before = hooks()
from vcollect.virtual import run
assert hooks() == before

graphs = []
def backend(graph, inputs):
    graphs.append(graph)
    return graph
def add_rank(x):
    return x + dist.get_rank()
def fn():
    return torch.compile(add_rank, backend=backend, fullgraph=True)(torch.zeros(())).item()

assert "torch._dynamo" not in sys.modules
assert run(fn, 2) == [0, 1]  # imports dynamo
assert run(fn, 2) == [0, 1]  # finds it imported
def with_a_stance():
    with torch.compiler.set_stance("default"):
        return fn()
assert run(with_a_stance, 2) == [0, 1]
assert not graphs
torch.compile(lambda x: x + 1, backend=backend)(torch.zeros(()))
assert graphs
"""


def test_compile_runs_eagerly_inside_a_run_only_whenever_dynamo_is_imported():
    environment = os.environ | {"PYTHONPATH": str(Path(vcollect.__file__).parents[1])}
    command = [sys.executable, "-c", COMPILED_PROGRAM]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300, check=False)
    assert done.returncode == 0, done.stderr


@pytest.mark.parametrize(
    "options",
    [
        lambda rank: {"rank": 1 - rank},
        lambda rank: {"rank": rank, "world_size": 3},
        lambda rank: {"store": dist.HashStore(), "rank": 0, "world_size": 1},
        lambda rank: {"init_method": "env://?rank=0&world_size=2"},
    ],
)
def test_a_rank_cannot_initialise_as_another(options):
    def fn(options):
        rank = dist.get_rank()
        dist.destroy_process_group()
        dist.init_process_group("gloo", **options(rank))

    run(fn, 2, (lambda rank: {"rank": rank, "world_size": 2},))
    with pytest.raises(ValueError, match=r"init_process_group got (rank|world_size)=\d on virtual rank"):
        run(fn, 2, (options,))


def test_ranks_that_each_create_only_their_own_group_mismatch():
    def fn(**options):
        return sum_of_ranks(dist.new_group([0, 1] if dist.get_rank() < 2 else [2, 3], **options))

    with pytest.raises(CollectiveMismatch, match=r"rank 2: new_group\(ranks 2, 3\) at .*test_virtual_groups"):
        run(fn, 4)
    assert run(fn, 4, kwargs={"use_local_synchronization": True}) == [1, 1, 5, 5]


def test_the_name_of_a_group_is_free_again_after_the_default_group_is_destroyed():
    def fn():
        dist.new_group([0, 1])
        dist.destroy_process_group()
        dist.init_process_group("gloo")
        dist.new_group([1, 2])

    run(fn, 3)


def test_a_saved_dtensor_combines_with_those_of_another_run():
    def make():
        return distribute_tensor(torch.arange(3.0), init_device_mesh("cpu", (2,)), [Shard(0)])

    def save():
        torch.save(make() + 1, file := io.BytesIO())
        return file.getvalue()

    def load(saved):
        return (make() + torch.load(io.BytesIO(saved[dist.get_rank()]), weights_only=False)).full_tensor()

    saved = run(save, 2)
    assert_close(run(load, 2, (saved,)), [torch.tensor([1.0, 3, 5])] * 2)
    # What a mesh of a real process has.
    assert torch.load(io.BytesIO(saved[0]), weights_only=False).device_mesh._thread_id is None


def test_a_group_that_the_caller_has_registered_by_hand_outlives_those_of_the_ranks():
    native, group = torch._C._distributed_c10d, dist.ProcessGroup(0, 1)

    def fn():
        name = dist.group.WORLD.group_name
        dist.barrier()
        assert native._resolve_process_group(name) is dist.group.WORLD
        if dist.get_rank() == 0:
            dist.destroy_process_group()
            with pytest.raises(RuntimeError, match="Could not resolve"):
                native._resolve_process_group(name)
        return name

    native._register_process_group("by hand", group)
    try:
        name = run(fn, 3)[0]
        assert native._resolve_process_group("by hand") is group
    finally:
        native._unregister_process_group("by hand")
    with pytest.raises(RuntimeError, match="Could not resolve"):
        native._resolve_process_group(name)
