"""A small language model for the kit's tests, and ways to parallelize it, by torch and by hand."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

import vcollect as vc
from vcollect.testing import assert_model_matches_single_device

VOCAB, WIDTH = 12, 8
TOKENS, LABELS = torch.randint(VOCAB, (2, 4, 8), generator=torch.Generator().manual_seed(0))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 16), nn.Linear(16, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(self.norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.blocks = nn.Sequential(Block(), Block())
        self.head = nn.Linear(WIDTH, VOCAB, bias=False)
        if tied:
            self.head.weight = self.embed.weight

    def forward(self, tokens):
        return self.head(self.blocks(self.embed(tokens)))


def cross_entropy(model, tokens, labels, **options):
    return F.cross_entropy(model(tokens).float().flatten(0, 1), labels.flatten(), **options)


def check(parallelize, model=None, loss_fn=cross_entropy, inputs=(TOKENS, LABELS), *, dim, **options):
    """On two ranks, unless the options say otherwise. `dim` is that of all inputs."""
    model, options = LanguageModel() if model is None else model, {"world_sizes": [2], **options}
    assert_model_matches_single_device(
        model, parallelize, loss_fn, inputs, dims=[dim] * len(inputs), **options
    )


def failure(*args, **options):
    with pytest.raises(AssertionError) as caught:
        check(*args, **options)
    return str(caught.value)


def world():
    return dist.group.WORLD


def mesh_for(model):
    return init_device_mesh(next(model.parameters()).device.type, (dist.get_world_size(),))


def fsdp(model, mesh=None, **options):
    mesh = mesh_for(model) if mesh is None else mesh
    for block in model.blocks:
        fully_shard(block, mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def tensor_parallel(model, mesh=None):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, mesh_for(model) if mesh is None else mesh, plan)


def sequence_parallel(model, mesh=None, norms=True):
    """Without `norms`, those keep their ordinary weights, whose gradients nothing sums."""
    plan = {
        "embed": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "blocks.*.up": ColwiseParallel(input_layouts=Shard(1)),
        "blocks.*.down": RowwiseParallel(output_layouts=Shard(1)),
        "head": ColwiseParallel(input_layouts=Shard(1), output_layouts=Replicate()),
        **({"blocks.*.norm": SequenceParallel()} if norms else {}),
    }
    return parallelize_module(model, mesh_for(model) if mesh is None else mesh, plan)


def on_2d_mesh(inner, **options):
    """FSDP2 around `inner`, which gets pairs of neighbouring ranks."""

    def parallelize(model):
        mesh = init_device_mesh("cpu", (dist.get_world_size() // 2, 2), mesh_dim_names=("dp", "tp"))
        return fsdp(inner(model, mesh["tp"], **options), mesh["dp"])

    return parallelize


def on_my_rows(model, tokens, labels):
    """The loss on a 2-D mesh. The plain model's one rank takes all rows."""
    replicas, replica = max(dist.get_world_size() // 2, 1), dist.get_rank() // 2
    return cross_entropy(model, tokens.chunk(replicas)[replica], labels.chunk(replicas)[replica])


class AllReduce(torch.autograd.Function):
    """Sums in forward. The sum's gradient is the same on all ranks, so summing that too is a bug."""

    @staticmethod
    def forward(ctx, x, group, sum_gradient):
        ctx.group, ctx.sum_gradient = group, sum_gradient
        x = x.clone()
        dist.all_reduce(x, group=group)
        return x

    @staticmethod
    def backward(ctx, gradient):
        return AllReduce.apply(gradient, ctx.group, False) if ctx.sum_gradient else gradient, None, None


def my_shard(x, dim, group):
    return nn.Parameter(x.detach().chunk(group.size(), dim)[group.rank()].clone())


class ColumnParallel(nn.Module):
    def __init__(self, linear, group, bug):
        super().__init__()
        self.group, self.bug = group, bug
        self.weight, self.bias = my_shard(linear.weight, 0, group), my_shard(linear.bias, 0, group)

    def forward(self, x):
        shared = x if self.bug == "input gradient not summed" else vc.replicate(x, self.group)
        return F.linear(shared, self.weight, self.bias)


class RowParallel(nn.Module):
    def __init__(self, linear, group, bug):
        super().__init__()
        self.group, self.bug = group, bug
        self.weight, self.bias = my_shard(linear.weight, 1, group), linear.bias

    def forward(self, x):
        if self.bug == "bias on every rank":
            return AllReduce.apply(F.linear(x, self.weight, self.bias), self.group, False)
        if self.bug == "no all-reduce":
            return F.linear(x, self.weight, self.bias / self.group.size())
        return (
            AllReduce.apply(F.linear(x, self.weight), self.group, self.bug == "gradient summed") + self.bias
        )


def by_hand(model, mesh=None, bug=None):
    """Megatron's layers. The bug is in the last block only."""
    group = world() if mesh is None else mesh.get_group()
    for block, own_bug in zip(model.blocks, (None, bug), strict=True):
        block.up, block.down = (
            ColumnParallel(block.up, group, own_bug),
            RowParallel(block.down, group, own_bug),
        )
    return model
