"""A call that is probably wrong gets a warning or a named fault, and following its advice is right."""

import re
import sys

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from every_operation import assert_close
from harness import INF, NAN, Draw, exact, on_ranks
from real_ranks import torchrun, without_torchrun
from torch import nn
from torch.distributed import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Partial
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import vcollect as vc
from vcollect._ranks import collectives

HIDDEN = torch.tensor([[1, 2], [-1, 0.5]])
WEIGHT = torch.tensor([[2.0, 1], [0, -1], [1, 3], [-2, 0]])
LABELS = torch.tensor([0, 3])

# Each takes [2, classes] as this rank's shard.
LOSSES = {
    "kl_div": lambda x, **options: vc.kl_div(x, x.exp(), **options),
    "kl_div terms": lambda x, **options: vc.kl_div(x, x.exp(), reduction="none", **options),
    "kl_div_with_logits": lambda x, **options: vc.kl_div_with_logits(x, -x, **options),
    "jsd_with_logits": lambda x, **options: vc.jsd_with_logits(x, -x, **options),
    "cross_entropy": lambda x, **options: vc.cross_entropy(x, LABELS, **options),
    "token_stats": lambda x, **options: vc.token_stats(x, LABELS, **options),
    "linear_cross_entropy": lambda x, **options: vc.linear_cross_entropy(HIDDEN, x.T, LABELS, **options),
    "linear_kl_div": lambda x, **options: vc.linear_kl_div(HIDDEN, x.T, HIDDEN, -x.T, **options),
}
for_every_loss = pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)


def world():
    return dist.group.WORLD


def run_warning(program, category, match):
    """Filters are the process's, so the ranks run inside one block that expects the warning."""
    with pytest.warns(category, match=match):
        return vc.virtual.run(program, 2)


@for_every_loss
def test_a_shard_as_wide_as_the_vocabulary_warns(loss):
    run_warning(
        lambda: loss(WEIGHT.T, sharding=vc.Sharding(vocab=world(), vocab_size=4)),
        vc.ShardingWarning,
        "as wide as the whole vocab_size.*vcollect.shard.*vocab_start",
    )


@pytest.mark.ranks(2)
@for_every_loss
def test_a_rank_may_hold_only_padding_if_it_says_so(loss):
    sharding = vc.Sharding(vocab=world(), vocab_size=4, vocab_start=4 * dist.get_rank())
    result, expected = loss(WEIGHT.T, sharding=sharding), loss(WEIGHT.T)
    if dist.get_rank() == 0:
        torch.testing.assert_close(result, expected)


@pytest.mark.parametrize(
    "call",
    [
        *[lambda x, loss=loss: loss(x, sharding=vc.Sharding(vocab=world())) for loss in LOSSES.values()],
        lambda x: vc.logsumexp(x, 1, group=world()),
        lambda x: vc.log_softmax(x, 0, group=world()),
    ],
    ids=[*LOSSES, "logsumexp", "log_softmax"],
)
def test_identical_shards_warn_under_checks(call):
    def program(x):
        with vc.checked():
            call(x)

    run_warning(lambda: program(WEIGHT.T), vc.ShardingWarning, "identical on all the ranks.*vcollect.shard")
    vc.virtual.run(lambda: program(WEIGHT.T + dist.get_rank()), 2)
    vc.virtual.run(lambda: program(torch.zeros(2, 4)), 2)  # as from an output layer that starts at zero


def test_whole_logits_on_every_rank_warn_and_the_remedy_is_right():
    x, label = torch.tensor([[1.0, 2, 0, -1]]), torch.tensor([3])

    def program(mine):
        with vc.checked():
            return vc.cross_entropy(mine, label, sharding=vc.Sharding(vocab=world())).item()

    assert run_warning(lambda: program(x), vc.ShardingWarning, "logits is identical") == pytest.approx(
        [4.133337] * 2
    )
    assert vc.virtual.run(lambda: program(vc.shard(x, 1, world())), 2) == pytest.approx([3.440190] * 2)


@on_ranks(2, 3)
def test_checks_name_a_whole_tensor_that_differs_between_ranks(device):
    same = Draw(0, device).normal(4, 6)
    same[0, 0] = -1e9  # a mask must not hide the rest
    differs = same.clone()
    differs[2, 3] += 0.01 * (dist.get_rank() == 1)
    sharding = vc.Sharding(vocab=world())
    for call in (
        lambda x: vc.shard(x, 1, world()),
        lambda x: vc.shard((x * 1000).long().clamp(min=-9999), 0, world()),
        lambda x: vc.replicate(x, world()),
        vc.nn.LogSumExp(1, group=world(), shard_inputs=True),
        lambda x: vc.nn.KLDivLoss(sharding=sharding, shard_inputs=True)(x, same.exp()),
        lambda x: vc.nn.KLDivLoss(sharding=sharding, shard_inputs=True)(same, x.exp()),
    ):
        with vc.checked():
            call(same)
            with pytest.raises(ValueError, match=r"(?s)has to be whole on every rank.*rank 1"):
                call(differs)


def with_last(value):
    return torch.tensor([1.0, value])


@pytest.mark.ranks(2)
@pytest.mark.parametrize(
    "pair",
    [
        (torch.tensor([0, 3, 3, 0]), torch.tensor([3, 0, 0, 3])),
        (torch.tensor([True, False, False, True]), torch.tensor([False, True, True, False])),
        (Draw(0).normal(2, 1009), Draw(0).normal(2, 1009).flip(0)),
        (with_last(-INF), with_last(-3)),
        (with_last(-INF), with_last(INF)),
        (with_last(NAN), with_last(0)),
        (with_last(65536), with_last(65539)),
        (torch.tensor([1j]), torch.tensor([1j]).conj()),
        (torch.zeros(300_000), torch.zeros(300_000).index_fill(0, torch.tensor(299_999), 1)),
    ],
)
def test_checks_tell_similar_tensors_apart(device, pair):
    with vc.checked():
        vc.shard(pair[1].to(device), 0, world())
        with pytest.raises(ValueError, match="has to be whole on every rank"):
            vc.shard(pair[dist.get_rank()].to(device), 0, world())


@pytest.mark.ranks(2)
def test_shards_that_differ_only_outside_the_sample_do_not_warn():
    x = Draw(0).normal(3, 4000)
    x[0, 1] += dist.get_rank()
    with vc.checked():
        assert vc.logsumexp(x, 1, group=world()).isfinite().all()


@pytest.mark.ranks(2)
def test_a_warning_that_is_an_error_on_one_rank_reaches_all_under_checks():
    x = WEIGHT.T[:, : 4 - 4 * dist.get_rank()]
    with vc.checked(), pytest.raises(vc.ShardingWarning, match="rank 0: this rank's shard is as wide"):
        vc.cross_entropy(x, LABELS, sharding=vc.Sharding(vocab=world(), vocab_size=4))


@for_every_loss
def test_grad_sync_mean_with_no_batch_warns(loss):
    def program(**options):
        loss(vc.shard(WEIGHT.T, 1, world()), sharding=vc.Sharding(vocab=world(), grad_sync="mean", **options))

    run_warning(program, vc.ShardingWarning, 'grad_sync="mean" is ignored.*contrastive')
    # A program for any mesh may have a batch of one rank.
    vc.virtual.run(lambda: program(batch=dist.new_subgroups(1)[0]), 2)


@pytest.mark.parametrize("across_ranks", [False, True])
def test_merging_states_whose_lse_has_no_gradient_warns(across_ranks):
    values, lse = Draw(0).normal(2, 3, 4).requires_grad_(), Draw(1).normal(2, 3)

    def program(lse):
        if across_ranks:
            return vc.all_merge_states(values[dist.get_rank()], lse[dist.get_rank()], world())
        return vc.merge_states(values, lse)

    run_warning(lambda: program(lse), vc.GradientWarning, "values needs a gradient and lse does not")
    vc.virtual.run(lambda: program(lse.detach().requires_grad_()), 2)
    vc.virtual.run(torch.no_grad()(lambda: program(lse)), 2)


def output_layer(device):
    layer = nn.Linear(2, 4, bias=False, device=device)
    layer.weight.data.copy_(WEIGHT)
    return layer


def advice_for(weight, pattern):
    """The code that the error for a DTensor suggests."""
    with pytest.raises(TypeError, match="weight is a DTensor") as error:
        vc.linear_cross_entropy(HIDDEN.to(weight.device), weight, LABELS.to(weight.device))
    return re.search(pattern, str(error.value)).groups()


def assert_as_on_one_device(loss, weight):
    whole = exact(WEIGHT)
    F.cross_entropy(HIDDEN.double() @ whole.T, LABELS).backward()
    loss.backward()
    gradient = weight.grad.full_tensor().cpu()
    assert loss.item() == pytest.approx(1.669031)
    assert gradient[0].tolist() == pytest.approx([-0.487599, -0.946932], abs=1e-6)
    assert_close([gradient], [whole.grad])


@pytest.mark.ranks(2)
@pytest.mark.parametrize("mesh_shape", [(2,), (1, 2), (2, 1)], ids=str)
def test_the_advice_for_an_fsdp2_weight_is_right(mesh_shape):
    mesh = init_device_mesh("cpu", mesh_shape, mesh_dim_names=("replicate", "shard")[-len(mesh_shape) :])
    weight = fully_shard(output_layer("cpu"), mesh=mesh).weight
    advice = advice_for(weight, r"or pass (.*), with (Sharding\(batch.*?\))\.")
    names = {"weight": weight, "Partial": Partial, "Sharding": vc.Sharding, "group": world()}
    whole, sharding = (eval(code, names) for code in advice)
    hidden, labels = (vc.shard(x, 0, world()) for x in (HIDDEN, LABELS))
    assert_as_on_one_device(vc.linear_cross_entropy(hidden, whole, labels, sharding=sharding), weight)


@pytest.mark.ranks(2)
def test_a_fused_loss_inside_the_forward_of_an_fsdp2_module_is_right():
    class Head(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(WEIGHT.clone())

        def forward(self, hidden, labels):
            sharding = vc.Sharding(batch=world(), grad_sync="mean")
            return vc.linear_cross_entropy(hidden, self.weight, labels, sharding=sharding)

    head = fully_shard(Head(), mesh=init_device_mesh("cpu", (2,)))
    weight = head.weight
    assert_as_on_one_device(head(*[vc.shard(x, 0, world()) for x in (HIDDEN, LABELS)]), weight)


@pytest.mark.ranks(2)
def test_a_weight_that_fsdp2_leaves_whole_after_forward_is_passed_as_it_is():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(WEIGHT.clone())

        def forward(self, hidden):
            return hidden * 1

    model = fully_shard(Model(), mesh=init_device_mesh("cpu", (2,)))
    hidden, labels = (vc.shard(x, 0, world()) for x in (HIDDEN, LABELS))
    sharded, hidden = model.weight, model(hidden.clone().requires_grad_())
    sharding = vc.Sharding(batch=world(), grad_sync="mean")
    assert_as_on_one_device(vc.linear_cross_entropy(hidden, model.weight, labels, sharding=sharding), sharded)


@pytest.mark.ranks(2, 3)
def test_the_advice_for_a_tensor_parallel_weight_is_right():
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    weight = parallelize_module(output_layer("cpu"), mesh, ColwiseParallel()).weight
    advice = advice_for(weight, r"parallelism, pass (.*), with (Sharding.*)$")
    local, sharding = (eval(code, {"weight": weight, "Sharding": vc.Sharding}) for code in advice)
    assert_as_on_one_device(vc.linear_cross_entropy(HIDDEN, local, LABELS, sharding=sharding), weight)


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "linear_cross_entropy"])
def test_a_label_beyond_a_shard_names_the_classes_and_the_split(backend, name):
    with pytest.raises(ValueError, match=r"target is 3 in row \[1\].*the 2 classes.*Sharding\(vocab=group\)"):
        LOSSES[name](WEIGHT.T[:, :2])


@pytest.mark.ranks(2)
def test_a_label_beyond_all_shards_names_the_classes_of_all():
    with pytest.raises(ValueError, match=r"one of the 2 classes, or the ignore_index -100$"):
        vc.cross_entropy(vc.shard(HIDDEN, 1, world()), LABELS, sharding=vc.Sharding(vocab=world()))


@on_ranks(2)
@pytest.mark.parametrize("reduction", ["batchmean", "mean", "sum"])
def test_kl_div_notices_row_counts_that_differ(device, reduction):
    x = Draw(dist.get_rank(), device).normal(2 + dist.get_rank(), 4)
    loss = vc.nn.KLDivLoss(reduction=reduction, sharding=vc.Sharding(vocab=world()))
    if device == "cuda":
        assert loss(x, x.exp()).isnan()
    else:
        with pytest.raises(ValueError, match="different numbers of rows"):
            loss(x, x.exp())


# Gloo fills a short message up on the rank that has more rows, and aborts the rank that has fewer.
DIFFERENT_ROWS = """
import os, sys, torch, torch.distributed as dist, vcollect as vc

dist.init_process_group("gloo")
rows = 3 + 2 * dist.get_rank()
logits, labels = torch.randn(rows, 4), torch.zeros(rows, dtype=torch.int64)
try:
    vc.cross_entropy(logits, labels, sharding=vc.Sharding(vocab=dist.group.WORLD))
    print("no error", flush=True)
except Exception as error:
    print(error, flush=True)
os._exit(1)
"""


def test_row_counts_that_differ_on_gloo_give_no_result_and_blame_no_label():
    fewer, more = without_torchrun([[sys.executable, "-c", DIFFERENT_ROWS]] * 2)
    assert fewer.stdout == ""
    assert re.search("different numbers of rows|by peer", more.stdout)  # whichever it learns of first


@pytest.mark.parametrize("name", ["cross_entropy", "kl_div_with_logits", "linear_cross_entropy"])
def test_a_message_that_gloo_filled_up_is_noticed(monkeypatch, name):
    def gather_from_fewer_rows(everyones, mine, group):
        everyones.view(2, -1)[:] = mine
        everyones[0] -= 7  # the size of rank 0's message

    monkeypatch.setattr(collectives, "_all_gather", gather_from_fewer_rows)
    with pytest.raises(ValueError, match=r"different numbers of rows.*checked\(\)"):
        vc.virtual.run(lambda: LOSSES[name](WEIGHT.T, sharding=vc.Sharding(vocab=world())), 2)


CHECKED_ON_NCCL = """
import os, sys, pytest, torch, torch.distributed as dist, vcollect as vc
from torch.distributed import init_device_mesh

rank = int(os.environ["RANK"])
# NCCL refuses two ranks on one GPU of one host.
os.environ.update(NCCL_HOSTID=f"rank-{rank}", NCCL_IB_DISABLE="1", LOCAL_RANK="0")
torch.cuda.set_device(0)
if sys.argv[1] == "mesh":
    group = init_device_mesh("cuda", (2,))
else:
    dist.init_process_group(*sys.argv[2:])
    group = dist.group.WORLD
whole = torch.linspace(-2, 3, 16, device="cuda").view(2, 8).requires_grad_()
labels, sharding = torch.tensor([0, 7], device="cuda"), vc.Sharding(vocab=group)
with vc.checked():
    mine = vc.shard(whole, 1, group)
    loss = vc.cross_entropy(mine, labels, sharding=sharding)
    actual = loss, *torch.autograd.grad(loss, whole)
    with pytest.raises(ValueError, match="rank 1"):
        vc.cross_entropy(mine, labels.cpu() if rank else labels, sharding=sharding)
    with pytest.raises(TypeError, match="rank 0"):
        vc.logsumexp(mine if rank else None, 1, group=group)
loss = torch.nn.functional.cross_entropy(whole.double(), labels)
torch.testing.assert_close(actual, (loss.float(), *torch.autograd.grad(loss, whole)))
dist.destroy_process_group()
"""


@pytest.mark.gpu
@pytest.mark.parametrize("start", [["bare"], ["mesh"], ["named", "cuda:nccl"]], ids=" ".join)
def test_checks_work_on_nccl_however_the_group_was_started(tmp_path, start):
    (tmp_path / "job.py").write_text(CHECKED_ON_NCCL)
    result = torchrun(2, tmp_path / "job.py", *start, env={"VCOLLECT_BACKEND": "native"})
    assert result.returncode == 0, result.stderr
