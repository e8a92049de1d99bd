"""Bad input to the losses from logits and the attention merge."""

import pytest
import torch
import torch.distributed as dist
from harness import NAN, meshes, on_ranks
from test_bad_input import assert_still_usable

import vcollect as vc

X, Y = torch.linspace(0, 1, 12).view(3, 4), torch.tensor([0, 1, 3])


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: vc.kl_div_with_logits(X, X[:, :3]),
            ValueError,
            r"student has shape \(3, 4\) and teacher \(3, 3\)",
        ),
        (lambda: vc.kl_div_with_logits(X, X.to("meta")), ValueError, "student is on cpu and teacher on meta"),
        (lambda: vc.kl_div_with_logits(X, None), TypeError, "teacher is NoneType"),
        (lambda: vc.kl_div_with_logits(X[0, 0], X[0, 0]), ValueError, "student is a scalar"),
        (
            lambda: vc.kl_div_with_logits(X, X, temperature=0),
            ValueError,
            "temperature is 0; expected a positive",
        ),
        (lambda: vc.kl_div_with_logits(X, X, temperature=NAN), ValueError, "temperature is nan"),
        (lambda: vc.kl_div_with_logits(X, X, temperature=X[0]), TypeError, "temperature is a Tensor"),
        (
            lambda: vc.kl_div_with_logits(X, X, mask=X > 0),
            ValueError,
            r"mask has shape \(3, 4\); expected \(3,\)",
        ),
        (lambda: vc.kl_div_with_logits(X, X, mask=Y.to("meta")), ValueError, "mask is on meta"),
        (lambda: vc.kl_div_with_logits(X, X, reduction="batchmean"), ValueError, "reduction is 'batchmean'"),
        (lambda: vc.jsd_with_logits(X, X, beta=1.5), ValueError, "beta is 1.5"),
        (
            lambda: vc.jsd_with_logits(X, X, reduction="sum", denominator=3),
            ValueError,
            "denominator is given with",
        ),
        (lambda: vc.cross_entropy(X, Y, denominator=-1), ValueError, "denominator is -1"),
        (lambda: vc.cross_entropy(X, Y, denominator=Y), ValueError, "not one real number"),
        (lambda: vc.cross_entropy(X, X), TypeError, "expected integer class ids"),
        (lambda: vc.cross_entropy(X.T, Y), ValueError, r"target has shape \(3,\); expected \(4,\)"),
        (lambda: vc.cross_entropy(X[:, :0], Y), ValueError, "at least one class"),
        (lambda: vc.cross_entropy(X, Y, label_smoothing=-0.1), ValueError, "label_smoothing is -0.1"),
        (lambda: vc.token_stats(X, Y, ignore_index=None), TypeError, "ignore_index is NoneType"),
        (lambda: vc.token_stats(X, Y, temperature=-1), ValueError, "temperature is -1"),
        (lambda: vc.nn.JSDWithLogitsLoss(beta=2), ValueError, "beta is 2"),
        (lambda: vc.log_softmax(X, (0, 1)), TypeError, "dim is tuple"),
        (lambda: vc.merge_states(X, X), ValueError, r"expected \[..., D\] and \[...\]"),
        (lambda: vc.merge_states(X, X[:, 0], dim=1), IndexError, "dim is 1"),
        (lambda: vc.merge_states(X, X[:, 0], base=2), ValueError, "base is 2"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


def my_shard(device):
    return X.to(device) + dist.get_rank()


def assert_fault(loss, x, message, *, here=True):
    """`loss(x)` raises under checks and on the CPU, and gives NaN on a GPU. Returns the gradient there."""
    x = x.clone().requires_grad_()
    with vc.checked(), pytest.raises(ValueError, match=message):
        loss(x)
    if not x.is_cuda:
        with pytest.raises(ValueError, match=message if here else "another rank"):
            loss(x)
        return None
    value = loss(x).sum()
    assert value.isnan()
    return torch.autograd.grad(value, x)[0]


@on_ranks(1, 2, 4)
def test_a_label_out_of_range_reaches_every_rank(device):
    x = my_shard(device)
    for batch, vocab in meshes():
        sharding, here = (
            vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum", vocab_size=4 * vocab.size() - 1),
            batch.rank() == 0,
        )
        for bad in (-1, sharding.vocab_size, 2**40):
            labels = torch.tensor([0, bad if here else 1, -100], device=device)
            for options in ({}, {"reduction": "sum"}, {"denominator": 5}):
                message = rf"target is {bad} in row \[1\], which is out of range"
                gradient = assert_fault(
                    lambda x: vc.cross_entropy(x, labels, sharding=sharding, **options), x, message, here=here
                )
                assert gradient is None or (gradient[1, :3].isnan().all() and (gradient[2] == 0).all())
    assert_still_usable(device)


@on_ranks(1, 2)
def test_a_bad_row_leaves_the_results_of_other_rows(device):
    sharding, x = vc.Sharding(vocab=dist.group.WORLD), my_shard(device)
    for loss, message in [
        (lambda x: vc.token_stats(x, Y.to(device) * 50 % 150, sharding=sharding).entropy, "target is 50"),
        (
            lambda x: vc.jsd_with_logits(
                x, x.detach() * 2, mask=x.new_tensor([1, 0.5, 1]), reduction="none", sharding=sharding
            ),
            "mask is neither 0 nor 1",
        ),
        (
            lambda x: vc.kl_div_with_logits(
                x, x.detach() * 2, mask=x.new_tensor([1, NAN, 1]), reduction="none", sharding=sharding
            ),
            "mask is neither 0 nor 1",
        ),
    ]:
        gradient = assert_fault(loss, x, message)
        if gradient is not None:
            assert (
                loss(x).isnan().tolist()
                == gradient.isnan().all(1).tolist()
                == gradient.isnan().any(1).tolist()
                == [False, True, False]
            )


@on_ranks(2, 3)
def test_shards_that_do_not_tile_are_detected(device):
    world, x, labels = dist.group.WORLD, my_shard(device), Y.to(device) * 0
    uneven, short = (
        x[:, : 4 - dist.get_rank()],
        vc.Sharding(vocab=world, vocab_size=4 * world.size() + 1, vocab_start=4 * world.rank()),
    )
    for loss, logits in [
        (lambda x: vc.cross_entropy(x, labels, sharding=vc.Sharding(vocab=world)), uneven),
        (lambda x: vc.token_stats(x, labels, sharding=vc.Sharding(vocab=world, vocab_start=0)).logsumexp, x),
        (lambda x: vc.kl_div_with_logits(x, x.detach() * 2, sharding=short), x),
        (lambda x: vc.jsd_with_logits(x, x.detach() * 2, sharding=short), x),
    ]:
        gradient = assert_fault(loss, logits, "the shards do not tile")
        assert gradient is None or gradient.isnan().all()
    assert_still_usable(device)


def test_a_denominator_of_0_is_a_fault_while_rows_count(device, backend):
    for denominator in (0, torch.tensor(0, device=device), torch.tensor(-2.0, device=device)):
        assert_fault(
            lambda x: vc.cross_entropy(x, Y.to(device), denominator=denominator),
            X.to(device),
            "denominator is",
        )


@on_ranks(2, 4)
def test_checked_raises_on_every_rank_for_one_ranks_mistake(device):
    x, y, last = my_shard(device), Y.to(device), dist.get_world_size() - 1
    odd = dist.get_rank() == last
    for batch, vocab in meshes():
        s = vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum")
        calls = [
            (
                lambda: vc.kl_div_with_logits(x, x, temperature=0 if odd else 1, sharding=s),
                f"rank {last}: temperature is 0",
            ),
            (
                lambda: vc.kl_div_with_logits(x, x, mask=y[:2] > 0 if odd else None, sharding=s),
                f"rank {last}: mask has shape",
            ),
            (
                lambda: vc.cross_entropy(x, y.to("meta") if odd else y, sharding=s),
                f"rank {last}: target is on meta",
            ),
            (lambda: vc.jsd_with_logits(x, x, beta=0 if odd else 0.5, sharding=s), "disagree on beta"),
            (lambda: vc.cross_entropy(x, y, denominator=3 + odd, sharding=s), "disagree on denominator"),
            (lambda: vc.all_merge_states(x, x[:, 0], dist.group.WORLD, base="e2"[odd]), "disagree on base"),
        ]
        if vocab.size() > 1:
            calls += [
                (lambda: vc.token_stats(x, y.flip(0) if odd else y, sharding=s), "disagree on target"),
                (lambda: vc.kl_div_with_logits(x, x, mask=y > odd, sharding=s), "disagree on mask"),
                (
                    lambda: vc.cross_entropy(x[odd + 0 :], y[odd + 0 :], sharding=s),
                    "disagree on the shape of the rows",
                ),
            ]
        for call, message in calls:
            with vc.checked(), pytest.raises(ValueError, match=message):
                call()
        with vc.checked(), pytest.raises(ValueError, match="disagree on the upstream gradient"):
            (vc.cross_entropy(x.clone().requires_grad_(), y, sharding=s) * (1 + odd)).backward()
    assert_still_usable(device)


@on_ranks(3)
def test_default_starts_that_tile_out_of_order_are_detected(device):
    x = torch.arange(6.0, device=device)[None].split([2, 3, 1], -1)[dist.get_rank()]
    label, sharding = torch.tensor([2], device=device), vc.Sharding(vocab=dist.group.WORLD)
    assert_fault(lambda x: vc.cross_entropy(x, label, sharding=sharding), x, "the shards do not tile")


@on_ranks(2)
def test_ranks_that_disagree_on_whether_a_row_counts_get_no_number(device):
    x, sharding = my_shard(device), vc.Sharding(vocab=dist.group.WORLD)
    counts = torch.tensor([True, dist.get_rank() == 0, True], device=device)
    for loss in (
        lambda x: vc.kl_div_with_logits(x, x.detach() * 2, mask=counts, sharding=sharding),
        lambda x: vc.jsd_with_logits(x, x.detach() * 2, mask=counts, sharding=sharding),
        lambda x: vc.cross_entropy(x, torch.where(counts, 1, -100), sharding=sharding),
    ):
        assert_fault(loss, x, "disagree|differs between the ranks")
