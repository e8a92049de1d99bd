"""The manual's recipes for sequence and context parallelism, against one device in float64."""

import copy
import functools
import re
import types

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, assert_value
from manual import DOCS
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
from vcollect._ops.dtensors import whole

CLASSES, HIDDEN, LENGTH = 11, 6, 8


@functools.cache
def page():
    """Only that section, since the rest of the page starts ranks of its own."""
    section = (DOCS / "sharding.md").read_text().split("### Split sequences")[1].split("\n## ")[0]
    names = {"__name__": __name__}
    exec("\n".join(re.findall(r"```python\n(.*?)```", section, re.DOTALL)), names)
    return types.SimpleNamespace(**names)


def drawn(model):
    draw = Draw(0)
    for weight in model.parameters():
        weight.data = draw.normal(*weight.shape) / 2
    return model


def sequences(count, length=LENGTH):
    """Tokens and labels. The prompts differ in length, and the first leaves one label, in the middle."""
    tokens = torch.randint(CLASSES, (count, length), generator=Draw(1).generator)
    labels = tokens.masked_fill(torch.arange(length) < torch.arange(count)[:, None] % 4, -100)
    labels[0] = labels[0].where(torch.arange(length) == length // 2, -100)
    return tokens, labels


def on_one_device(model, labels, *inputs):
    model = copy.deepcopy(model).double()
    loss = F.cross_entropy(model(*inputs)[:, :-1].mT, labels[:, 1:])
    loss.backward()
    return loss, [weight.grad for weight in model.parameters()]


def assert_same(loss, gradients, expected):
    assert_value(whole(loss), expected[0])
    for gradient, wanted in zip(gradients, expected[1], strict=True):
        assert_value(whole(gradient), wanted)


def token_model():
    return drawn(
        nn.Sequential(nn.Embedding(CLASSES, HIDDEN), nn.LayerNorm(HIDDEN), nn.Linear(HIDDEN, CLASSES, False))
    )


@pytest.mark.ranks(2, 4)
def test_sequence_parallelism_with_dtensors():
    model, (tokens, labels) = token_model(), sequences(3)
    expected = on_one_device(model, labels, tokens)
    plan = {
        "0": RowwiseParallel(input_layouts=Replicate(), output_layouts=Shard(1)),
        "1": SequenceParallel(),
        "2": ColwiseParallel(),
    }
    parallelize_module(model, init_device_mesh("cpu", (dist.get_world_size(),)), plan)
    hidden = model[:2](tokens)
    assert hidden.placements == (Shard(1),)
    loss = page().sequence_parallel_loss(hidden, model[2].weight, labels)
    loss.backward()
    assert_same(loss, [weight.grad for weight in model.parameters()], expected)


@pytest.mark.ranks(2, 3)
def test_sequence_parallelism_by_hand_with_uneven_parts():
    model, (tokens, labels), world = token_model(), sequences(3, length=7), dist.group.WORLD
    expected = on_one_device(model, labels, tokens)
    trunk, my_weight = model[:2], nn.Parameter(vc.shard(model[2].weight.detach(), 0, world))
    my_hidden = trunk(vc.shard(tokens, 1, world))
    loss = page().sequence_parallel_loss_by_hand(my_hidden, my_weight, labels, world, CLASSES)
    loss.backward()
    gradients = [weight.grad for weight in trunk.parameters()]
    for gradient in gradients:
        dist.all_reduce(gradient)
    assert_same(loss, [*gradients, vc.unshard(my_weight.grad, 0, world)], expected)


class AttentionModel(nn.Module):
    """One layer of causal attention, which gathers its keys from the ranks of `group`."""

    def __init__(self):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(CLASSES, HIDDEN), nn.Embedding(LENGTH, HIDDEN)
        self.head = nn.Linear(HIDDEN, CLASSES, False)
        self.group, self.fused, self.seen = None, False, None

    def forward(self, tokens, positions):
        queries = keys = self.tokens(tokens) + self.positions(positions)
        key_positions, self.seen = positions, positions[0].tolist()
        if self.group is not None:
            keys = vc.replicate(vc.unshard(queries, 1, self.group), self.group)
            key_positions = vc.unshard(positions, 1, self.group)
        scores = (queries @ keys.mT).masked_fill(key_positions[:, None] > positions[..., None], -torch.inf)
        hidden = scores.softmax(-1) @ keys
        return vc.LinearLogits(hidden, self.head.weight) if self.fused else self.head(hidden)


@pytest.mark.ranks(4)
@pytest.mark.parametrize("fused", [False, True], ids=["dense", "linear"])
@pytest.mark.parametrize(("wrapper", "dp", "cp"), [("ddp", 2, 2), ("fsdp", 2, 2), ("ddp", 1, 4)])
def test_context_parallelism_with_torchs_balanced_split(wrapper, dp, cp, fused):
    model, (tokens, labels) = drawn(AttentionModel()), sequences(6)
    expected = on_one_device(model, labels, tokens, torch.arange(LENGTH).expand_as(tokens))
    mesh = init_device_mesh("cpu", (dp, cp), mesh_dim_names=("dp", "cp"))
    model.group, model.fused = mesh["cp"], fused
    if wrapper == "ddp":
        wrapped = nn.parallel.DistributedDataParallel(model)
    else:
        wrapped = fully_shard(model, mesh=init_device_mesh("cpu", (4,)))

    # The first micro-batch is the sequence with one label, so some ranks have no token that counts.
    mine = [vc.shard(x, 0, mesh["dp"]) for x in (tokens, labels)]
    loss = page().context_parallel_step(wrapped, [[x[:1] for x in mine], [x[1:] for x in mine]], mesh)
    parts, rank = torch.arange(LENGTH).view(2 * cp, -1).tolist(), mesh["cp"].get_local_rank()
    assert model.seen == parts[rank] + parts[-1 - rank]
    assert_same(loss, [weight.grad for weight in model.parameters()], expected)


@pytest.mark.ranks(3)
def test_one_micro_batch_of_context_parallelism_needs_no_count():
    model, (tokens, labels), world = drawn(AttentionModel()), sequences(3), dist.group.WORLD
    positions = torch.arange(LENGTH).expand_as(tokens)
    expected = on_one_device(model, labels, tokens, positions)
    model.group, wrapped = world, nn.parallel.DistributedDataParallel(model)
    *inputs, my_labels = (vc.shard(x, 1, world) for x in (tokens, positions, page().next_tokens(labels)))
    loss = vc.cross_entropy(wrapped(*inputs), my_labels, sharding=vc.Sharding(batch=world, grad_sync="mean"))
    loss.backward()
    assert_same(loss, [weight.grad for weight in model.parameters()], expected)
