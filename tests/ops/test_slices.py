import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, exact, meshes, mine, on_ranks

import vcollect as vc


@on_ranks(1, 2, 3, 4, 8)
def test_shard_range_is_torchs_chunk(device):
    for size in range(20):
        chunks = [*torch.arange(size).chunk(dist.get_world_size()), *[torch.arange(0)] * 8]
        assert list(range(*vc.shard_range(size, dist.group.WORLD))) == chunks[dist.get_rank()].tolist()


@on_ranks(1, 2, 3, 4, 8)
def test_shard_gathers_the_whole_gradient(device):
    draw, world = Draw(0, device), dist.group.WORLD
    for dim in (0, 1, -1):
        whole, weights = draw.restride(draw.normal(5, 2, 9)).requires_grad_(), draw.normal(5, 2, 9)
        (vc.shard(whole, dim, world) * vc.shard(weights, dim, world)).sum().backward()
        assert torch.equal(whole.grad, weights)


@on_ranks(1, 2, 3, 4, 8)
def test_unshard_joins_slices_of_any_sizes(device):
    draw, world = Draw(0, device), dist.group.WORLD
    for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.bool):
        whole, weights = (draw.normal(3, 11, 2) * 9).to(dtype), draw.normal(3, 11, 2).to(dtype)
        columns = mine(draw.bounds(11, world.size()), world)
        x = whole[:, columns].requires_grad_(dtype.is_floating_point)
        joined = vc.unshard(x, -2, world)
        assert torch.equal(joined, whole)
        if dtype.is_floating_point:
            joined.backward(weights)
            assert torch.equal(x.grad, weights[:, columns])


@on_ranks(2)
def test_unshard_refuses_slices_that_do_not_fit(device):
    x = torch.ones(2, 3, dtype=torch.float16)
    for odd in (x[:, :2], x[0], x.bfloat16()):
        with pytest.raises(ValueError, match="but not on every rank"):
            vc.unshard((odd if dist.get_rank() else x).to(device), 0, dist.group.WORLD)


@on_ranks(2)
def test_autocast_leaves_slices_alone(device):
    x = torch.ones(3, dtype=torch.float16, device=device)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(vc.unshard(vc.shard(x, 0, dist.group.WORLD), 0, dist.group.WORLD), x)


@on_ranks(1, 2, 3, 4)
def test_replicate_completes_the_gradient_of_a_shared_value(device):
    draw, world = Draw(0, device), dist.group.WORLD
    whole, weights = draw.normal(4, 10), draw.normal(4, 10)
    x = vc.shard(whole, 1, world).requires_grad_()
    with vc.checked():
        normalised = x - vc.replicate(vc.logsumexp(x, 1, True, group=world), world)
        normalised.backward(vc.shard(weights, 1, world))
    leaf = exact(whole)
    leaf.log_softmax(1).backward(weights.double())
    torch.testing.assert_close(x.grad, vc.shard(leaf.grad, 1, world).float())


@on_ranks(1, 2, 3, 4, 8)
def test_the_logsumexp_layer_takes_shards_or_whole_tensors(device):
    world = dist.group.WORLD
    whole = Draw(0, device).normal(4, 10, 5)
    leaf = exact(whole)
    expected = leaf.logsumexp((0, 2), True)
    expected.sum().backward()
    for shard_inputs in (False, True):
        layer = copy.deepcopy(vc.nn.LogSumExp((2, 0), True, group=world, shard_inputs=shard_inputs))
        assert layer.group is world
        x = whole.clone().requires_grad_()
        value = layer(x if shard_inputs else vc.shard(x, 2, world))
        value.sum().backward()
        torch.testing.assert_close(value, expected.float())
        torch.testing.assert_close(x.grad, leaf.grad.float())


@on_ranks(1, 2, 3, 4)
def test_the_kl_layer_gives_the_whole_result_and_gradient_from_whole_tensors(device):
    draw = Draw(0, device)
    whole = draw.normal(2, 5, 12).sigmoid()
    for batch, vocab in meshes():
        for reduction, grad_sync in (("batchmean", "sum"), ("batchmean", "mean"), ("none", "sum")):
            sharding = vc.Sharding(vocab=vocab, batch=batch, grad_sync=grad_sync, vocab_size=10)
            layer = vc.nn.KLDivLoss(
                reduction=reduction, log_input=False, sharding=sharding, shard_inputs=True
            )
            ours, leaf = whole.clone().requires_grad_(), exact(whole)
            value = copy.deepcopy(layer)(*ours)
            expected = F.kl_div(leaf[0, :, :10].log(), leaf[1, :, :10], reduction=reduction)
            value.sum().backward(), expected.sum().backward()
            torch.testing.assert_close(
                value, (F.pad(expected, (0, 2)) if expected.ndim else expected).float()
            )
            torch.testing.assert_close(ours.grad, leaf.grad.float())


@on_ranks(3)
def test_the_kl_layer_takes_shards(device):
    world = dist.group.WORLD
    input, target = Draw(0, device).normal(2, 5, 11).log_softmax(-1)
    layer = vc.nn.KLDivLoss(log_target=True, sharding=vc.Sharding(vocab=world))
    expected = F.kl_div(input.double(), target.double(), reduction="batchmean", log_target=True)
    torch.testing.assert_close(layer(vc.shard(input, 1, world), vc.shard(target, 1, world)), expected.float())
