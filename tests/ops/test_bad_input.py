import pytest
import torch
import torch.distributed as dist
from harness import meshes, on_ranks

import vcollect as vc

X = torch.rand(3, 4)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vc.logsumexp([1.0], 0), TypeError, "x is list; expected a tensor"),
        (lambda: vc.logsumexp(X, 2), IndexError, "dim is 2, which is out of range"),
        (lambda: vc.logsumexp(X, None), TypeError, "dim is NoneType"),
        (lambda: vc.logsumexp(X, ()), ValueError, "at least one dimension"),
        (lambda: vc.logsumexp(X, (1, -1)), ValueError, "none twice"),
        (lambda: vc.logsumexp(X, 0, "yes"), TypeError, "keepdim is 'yes'"),
        (lambda: vc.logsumexp(X, 0, dtype=torch.int32), TypeError, "dtype is torch.int32"),
        (lambda: vc.logsumexp(X.cfloat(), 0), TypeError, "x has dtype torch.complex64"),
        (lambda: vc.logsumexp(X.to_sparse(), 0), TypeError, "expected a dense one"),
        (lambda: vc.logsumexp(X, 0, group="world"), TypeError, "group is str"),
        (lambda: vc.kl_div(X, X.long()), TypeError, "target has dtype torch.int64"),
        (lambda: vc.kl_div(X, X.T), ValueError, r"\(3, 4\) and target \(4, 3\), which do not broadcast"),
        (lambda: vc.kl_div(X, X.to("meta")), ValueError, "input is on cpu and target on meta"),
        (lambda: vc.kl_div(X, X, reduction="avg"), ValueError, "reduction is 'avg'; expected one of"),
        (lambda: vc.kl_div(X, X, log_target="False"), TypeError, "log_target is 'False'"),
        (lambda: vc.kl_div(X, X, sharding="rows"), TypeError, "sharding is str"),
        (lambda: vc.kl_div(X, X, sharding=vc.Sharding(vocab_size=5)), ValueError, "only 4 columns"),
        (lambda: vc.kl_div(X, X, sharding=vc.Sharding(vocab_size=2, vocab_start=1)), ValueError, "not split"),
        (lambda: vc.nn.KLDivLoss(reduction="avg"), ValueError, "reduction is 'avg'"),
        (lambda: vc.Sharding(vocab_size=0), ValueError, "vocab_size is 0; expected at least 1"),
        (lambda: vc.Sharding(vocab_start=1.5), TypeError, "vocab_start is float"),
        (lambda: vc.Sharding(grad_sync="avg"), ValueError, "grad_sync is 'avg'"),
        (lambda: vc.shard_range(-1, None), ValueError, "size is -1"),
        (lambda: vc.shard(X, 2, None), IndexError, "dim is 2"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_unknown_backend_is_named(monkeypatch):
    vc.logsumexp(X, 0)
    monkeypatch.setenv("VCOLLECT_BACKEND", "gpu")
    with pytest.raises(ValueError, match="VCOLLECT_BACKEND is 'gpu'"):
        vc.logsumexp(X, 0)


@on_ranks(2)
def test_a_bad_group_is_named(device):
    world, first = dist.group.WORLD, dist.new_group([0])
    for call in (
        lambda: vc.all_logsumexp(X, None),
        lambda: vc.shard(X, 0, None),
        lambda: vc.shard_range(4, None),
    ):
        with pytest.raises(ValueError, match="group is None"):
            call()
    with pytest.raises(ValueError, match="grad_sync is required"):
        vc.Sharding(batch=world)
    with pytest.raises(ValueError, match=r"share the ranks \[0, 1\]"):
        vc.Sharding(vocab=world, batch=world, grad_sync="sum")
    with pytest.raises(ValueError, match="split tensors do not broadcast"):
        vc.kl_div(X, X[0], sharding=vc.Sharding(vocab=world))
    with pytest.raises(ValueError, match="both the batch and the vocabulary"):
        vc.kl_div(X[0], X[0], sharding=vc.Sharding(batch=world, grad_sync="sum", vocab_size=3))
    if dist.get_rank() == 1:
        with pytest.raises(ValueError, match="group does not contain this rank"):
            vc.logsumexp(X, 0, group=first)


def assert_still_usable(device):
    value = vc.all_logsumexp(torch.zeros((), device=device), dist.group.WORLD)
    assert value.exp().item() == pytest.approx(dist.get_world_size())


@on_ranks(2, 4)
def test_checked_raises_one_ranks_bad_argument_on_every_rank(device):
    x, last = X.to(device), dist.get_world_size() - 1
    odd = dist.get_rank() == last
    with vc.checked():
        with pytest.raises(IndexError, match=f"rank {last}: dim is 7"):
            vc.logsumexp(x, 7 if odd else 0, group=dist.group.WORLD)
        with pytest.raises(TypeError, match=f"rank {last}: x is NoneType"):
            vc.unshard(None if odd else x, 0, dist.group.WORLD)
        with pytest.raises(IndexError, match=f"rank {last}: dim is 1"):
            vc.nn.LogSumExp(1, group=dist.group.WORLD, shard_inputs=True)(x[0] if odd else x)
        for batch, vocab in meshes():
            sharding = vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum")
            layer = vc.nn.KLDivLoss(sharding=sharding, shard_inputs=True)
            with pytest.raises(ValueError, match=f"rank {last}: input has shape"):
                layer(x, x[:, :3] if odd else x)
            with pytest.raises(ValueError, match="disagree on the shape"):
                layer(*[x[:, :3] if odd else x] * 2)
            with pytest.raises(ValueError, match=f"rank {last}: reduction is"):
                vc.kl_div(x, x, reduction='"é' * 5000 if odd else "sum", sharding=sharding)
        assert_still_usable(device)


@on_ranks(2, 4)
def test_checked_names_the_ranks_that_disagree(device):
    x, world, last = X.to(device), dist.group.WORLD, dist.get_world_size() - 1
    odd = dist.get_rank() == last
    with vc.checked():
        for call, fact in [
            (lambda: vc.logsumexp(x[:2] if odd else x, 1, group=world), "the shape of the result"),
            (lambda: vc.all_logsumexp(x.half() if odd else x, world), "the dtype of x"),
            (lambda: vc.all_logsumexp(x.clone().requires_grad_(odd), world), "whether x needs a gradient"),
            (lambda: (vc.replicate if odd else vc.all_logsumexp)(x, world), "the operation"),
            (lambda: vc.shard(x, int(odd), world), "dim"),
        ]:
            with pytest.raises(ValueError, match=f"disagree on {fact}: .* on rank {last}$"):
                call()
        assert_still_usable(device)


@on_ranks(4)
def test_checked_spreads_what_one_column_of_a_mesh_finds(device):
    _, (batch, vocab), _ = meshes()
    x = X.to(device)[:, : 3 if dist.get_rank() == 3 else 4]
    with vc.checked(), pytest.raises(ValueError, match=r"shape of a row: \(4,\) on rank 1, \(3,\) on rank 3"):
        vc.kl_div(x, x, sharding=vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum"))
    assert_still_usable(device)


@on_ranks(2)
def test_checked_finds_a_missing_replicate_in_backward(device):
    x = (X.to(device) + dist.get_rank()).requires_grad_()
    with vc.checked():
        loss = (x - vc.logsumexp(x, 1, True, group=dist.group.WORLD)).square().sum()
    with pytest.raises(ValueError, match=r"disagree on the upstream gradient.*vcollect\.replicate"):
        loss.backward()


def test_the_environment_switches_checks_on(monkeypatch):
    monkeypatch.setenv("VCOLLECT_CHECK", "1")
    with pytest.raises(ValueError, match="disagree on dim"):
        vc.virtual.run(lambda: vc.logsumexp(torch.zeros(3, 3), dist.get_rank(), group=dist.group.WORLD), 2)


def test_virtual_ranks_inherit_checks():
    with vc.checked(), pytest.raises(ValueError, match="disagree on dim"):
        vc.virtual.run(lambda: vc.logsumexp(torch.zeros(3, 3), dist.get_rank(), group=dist.group.WORLD), 2)


@on_ranks(4)
def test_shards_that_do_not_tile_give_no_plausible_number(device):
    x = (X.to(device) + dist.get_rank()).requires_grad_()
    for batch, vocab in list(meshes())[:2]:
        start = 4 * vocab.rank() - (dist.get_rank() == 3)
        sharding = vc.Sharding(
            vocab=vocab, batch=batch, grad_sync="sum", vocab_start=start, vocab_size=4 * vocab.size()
        )
        for reduction in ("sum", "batchmean", "none"):
            with vc.checked(), pytest.raises(ValueError, match="do not tile"):
                vc.kl_div(x, x.detach(), reduction=reduction, sharding=sharding)
            if reduction == "none" and 3 not in dist.get_process_group_ranks(vocab):
                assert vc.kl_div(x, x, reduction=reduction, sharding=sharding).isfinite().all()
            elif x.is_cuda:
                value = vc.kl_div(x, x.detach(), reduction=reduction, sharding=sharding)
                assert value.isnan().all()
                assert torch.autograd.grad(value.sum(), x)[0].isnan().all()
            else:
                with pytest.raises(ValueError, match="do not tile"):
                    vc.kl_div(x, x.detach(), reduction=reduction, sharding=sharding)
    assert_still_usable(device)
