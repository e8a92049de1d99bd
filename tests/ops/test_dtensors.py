import itertools
import math

import pytest
import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, counting_collectives, exact, on_ranks
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.debug import CommDebugMode

import vcollect as vc

_meshes = {}


def world_mesh(device):
    """2 x 2 on four ranks, and otherwise 1-D."""
    world = dist.group.WORLD
    if world not in _meshes:
        shape = (2, 2) if world.size() == 4 else (world.size(),)
        _meshes[world] = init_device_mesh(device, shape, mesh_dim_names=("outer", "inner")[: len(shape)])
    return _meshes[world]


def layouts(mesh, dims):
    """Placements that split each of `dims` at most once."""
    choices = [Replicate(), *map(Shard, dims)]
    return [(Replicate(),) * mesh.ndim, *itertools.permutations(choices, mesh.ndim)]


def spread(x, mesh, placements):
    return distribute_tensor(x, mesh, placements, src_data_rank=None)


def check(ours, theirs, wholes, mesh, placements):
    inputs, leaves = (
        [spread(x, mesh, placements).requires_grad_() for x in wholes],
        [exact(x) for x in wholes],
    )
    results, expected = ours(*inputs), theirs(*leaves)
    if isinstance(results, torch.Tensor):
        results, expected = [results], [expected]
    for result, wanted in zip(results, expected, strict=True):
        assert isinstance(result, DTensor)
        assert result.shape == wanted.shape
        torch.testing.assert_close(result.full_tensor(), wanted.float())
    gradients = torch.autograd.grad(sum(result.full_tensor().sin().sum() for result in results), inputs)
    sum(wanted.sin().sum() for wanted in expected).backward()
    for gradient, leaf in zip(gradients, leaves, strict=True):
        assert gradient.placements == placements
        torch.testing.assert_close(gradient.full_tensor(), leaf.grad.float())


@on_ranks(3, 4)
def test_losses_take_their_layout_from_the_dtensors(device):
    draw, mesh = Draw(0, device), world_mesh(device)
    s, t = draw.normal(2, 5, 2, 7)
    y = torch.tensor([[0, 6], [3, -100], [1, 2], [4, 5], [-100, 6]], device=device)
    mask, labels = y > 0, spread(y, mesh, [Shard(0)] + [Replicate()] * (mesh.ndim - 1))
    for placements in layouts(mesh, (0, 1, 2)):
        for per_row, (ours, theirs, wholes) in zip(
            (0, 1, 0, 1),
            [
                (
                    lambda s, t: vc.kl_div_with_logits(s, t, mask=mask),
                    lambda s, t: references.kl(s, t)[mask].mean(),
                    (s, t),
                ),
                (lambda s, t: vc.jsd_with_logits(s, t, reduction="none"), references.jsd, (s, t)),
                (
                    lambda s: vc.cross_entropy(s, labels, denominator=(labels >= 0).sum()),
                    lambda s: references.cross_entropy(s, y).sum() / 8,
                    (s,),
                ),
                (lambda s: vc.token_stats(s, y), lambda s: references.token_stats(s, y), (s,)),
            ],
            strict=True,
        ):
            if per_row or set(placements) != {Shard(0), Shard(1)}:
                check(ours, theirs, wholes, mesh, placements)
    for placements, reduction in itertools.product(layouts(mesh, (0, 2)), ("batchmean", "none")):
        options = {"reduction": reduction, "log_target": True}
        check(
            lambda *x: vc.kl_div(*x, **options),
            lambda *x: F.kl_div(*x, **options),
            (s / 4, t / 4),
            mesh,
            placements,
        )


@on_ranks(3, 4)
def test_reductions_keep_the_other_splits(device):
    draw, mesh = Draw(0, device), world_mesh(device)
    x, values = draw.normal(5, 2, 7), draw.normal(5, 2, 7, 3)
    for placements in layouts(mesh, (0, 1, 2)):
        check(lambda x: vc.logsumexp(x, 1), lambda x: x.logsumexp(1), (x,), mesh, placements)
        check(lambda x: vc.logsumexp(x, 0, True), lambda x: x.logsumexp(0, True), (x,), mesh, placements)
        check(lambda x: vc.log_softmax(x, -1), lambda x: x.log_softmax(-1), (x,), mesh, placements)
        check(vc.merge_states, references.merge_states, (values, x), mesh, placements)


@on_ranks(4)
def test_the_logits_are_never_gathered(device):
    mesh = world_mesh(device)
    x = spread(torch.zeros(4, 1000, device=device), mesh, [Shard(0), Shard(1)]).requires_grad_()
    labels = torch.zeros(4, dtype=torch.int64, device=device)
    with counting_collectives() as calls, CommDebugMode() as everything:
        vc.cross_entropy(x, labels).backward()
    assert len(calls) == 2
    assert not [name for name in map(str, everything.get_comm_counts()) if "functional" in name]
    assert sum(received for _, received in calls) < 200


@on_ranks(4)
def test_a_sharding_may_add_padding_and_averaging(device):
    mesh = world_mesh(device)
    x = spread(torch.zeros(4, 8, device=device), mesh, [Shard(0), Shard(1)]).requires_grad_()
    loss = vc.cross_entropy(
        x,
        torch.zeros(4, dtype=torch.int64, device=device),
        sharding=vc.Sharding(vocab_size=5, grad_sync="mean"),
    )
    loss.backward()
    assert loss.to_local().item() == pytest.approx(math.log(5))
    assert x.grad.full_tensor()[0].tolist() == pytest.approx([-0.4, 0.1, 0.1, 0.1, 0.1, 0, 0, 0])


@on_ranks(4)
def test_a_batch_may_be_split_outside_the_mesh(device):
    """As under FSDP around tensor parallelism, where the logits know only the inner mesh."""
    batch, inner = world_mesh(device)["outer"], world_mesh(device)["inner"]
    s, t = Draw(0, device).normal(2, 5, 7)
    y = torch.tensor([3, -100, 6, 0, -100], device=device)
    rows = slice(0, 2) if batch.get_local_rank() == 0 else slice(2, 5)
    sharding = vc.Sharding(batch=batch, grad_sync="mean")
    teacher = spread(t[rows], inner, [Shard(1)])
    for ours, theirs in [
        (lambda x: vc.cross_entropy(x, y[rows], sharding=sharding), lambda x: F.cross_entropy(x, y)),
        (
            lambda x: vc.jsd_with_logits(x, teacher, sharding=sharding),
            lambda x: references.jsd(x, t.double()).mean(),
        ),
        (
            lambda x: vc.kl_div(x, teacher, log_target=True, sharding=sharding),
            lambda x: F.kl_div(x, t.double(), log_target=True, reduction="batchmean"),
        ),
    ]:
        x, leaf = spread(s[rows], inner, [Shard(1)]).requires_grad_(), exact(s)
        with vc.checked():
            (loss := ours(x)).backward()
        (expected := theirs(leaf)).backward()
        torch.testing.assert_close(loss.to_local(), expected.float())
        torch.testing.assert_close(x.grad.full_tensor(), 2 * leaf.grad[rows].float())

    with pytest.raises(ValueError, match="both batch and the mesh of logits split the rows"):
        vc.cross_entropy(spread(s, inner, [Shard(0)]), y, sharding=sharding)
    with pytest.raises(ValueError, match="batch and the mesh of logits share the ranks"):
        vc.cross_entropy(spread(s, world_mesh(device), [Replicate(), Shard(1)]), y, sharding=sharding)
    with vc.checked(), pytest.raises(ValueError, match="rank 3: target has shape"):
        vc.cross_entropy(teacher, y if dist.get_rank() == 3 else y[rows], sharding=sharding)


@on_ranks(4)
def test_an_unsupported_layout_is_named(device):
    mesh, whole = world_mesh(device), torch.zeros(4, 4, 8, device=device)
    x, twice = (
        spread(whole, mesh, placements) for placements in ([Shard(1), Shard(2)], [Shard(2), Shard(2)])
    )
    partial = DTensor.from_local(whole, mesh, [Partial(), Replicate()])
    for call, message in [
        (lambda: vc.logsumexp(partial, 0), "placement Partial"),
        (lambda: vc.log_softmax(twice, 2), "at most one dimension of the mesh"),
        (lambda: vc.kl_div_with_logits(x, twice), "expected the same"),
        (lambda: vc.kl_div_with_logits(whole, x), "expected two DTensors"),
        (lambda: vc.kl_div(x, x), "only its first and last dimensions"),
        (lambda: vc.cross_entropy(x, whole[:, :2, 0].long()), "that of all the DTensor's rows"),
        (lambda: vc.logsumexp(x, 0, group=dist.group.WORLD), "expected group=None"),
        (lambda: vc.jsd_with_logits(x, x, sharding=vc.Sharding(vocab=dist.group.WORLD)), "only vocab_size"),
        (lambda: vc.all_logsumexp(x, dist.group.WORLD), "x is a DTensor"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


@on_ranks(4)
def test_checked_raises_one_ranks_mistake_on_the_whole_mesh(device):
    whole, odd = torch.zeros(4, 8, device=device), dist.get_rank() == 3
    x = spread(whole, world_mesh(device), [Shard(0), Shard(1)])
    for call in (
        lambda: vc.kl_div_with_logits(x, x, mask=whole[odd + 0 :, 0]),
        lambda: vc.kl_div_with_logits(x, whole if odd else x),
        lambda: vc.log_softmax(x, 5 if odd else 1),
    ):
        with vc.checked(), pytest.raises((TypeError, ValueError, IndexError), match="rank 3: "):
            call()
