"""`token_loss` and its module, on dense logits."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import NAN, Draw, counting_collectives, exact, on_ranks
from shards import assert_close, gradient, shards
from test_bad_input import assert_still_usable

import vcollect as vc

X, Y = torch.linspace(0, 1, 12).view(3, 4), torch.tensor([0, -100, 3])


def nll(stats):
    return -stats.logprob


def torch_nll(logits, labels):
    return F.cross_entropy(logits.movedim(-1, 1), labels, reduction="none")


@on_ranks(1, 4)
def test_each_reduction_on_uneven_empty_and_padded_shards(device):
    draw = Draw(0, device)
    logits, weight = exact(draw.normal(5, 2, 37)), exact(draw.normal(5, 2))
    labels = torch.arange(10, device=device).view(5, 2) * 4
    mask = labels != 12
    labels[3] = -100
    counts = mask & (labels >= 0)
    rows = weight * (1 + torch_nll(logits, labels)) * counts
    for shard in shards(draw, 5, 37):
        x = shard.leaf(logits.float().where(counts[..., None], NAN))
        my_weight = weight.detach().float()[shard.rows].requires_grad_()
        for options, expected in [
            ({}, rows.sum() / 7),
            ({"denominator": 20}, rows.sum() / 20),
            ({"reduction": "sum"}, rows.sum()),
            ({"reduction": "none"}, rows),
        ]:
            value = vc.token_loss(
                lambda stats, weight: weight * (1 - stats.logprob),
                *(x, labels[shard.rows], my_weight),
                mask=mask[shard.rows],
                sharding=shard.sharding,
                **options,
            )
            assert_close(value, expected[shard.rows] if expected.ndim else expected)
            assert_close(gradient(value, x), shard.of(gradient(expected, logits)))
            assert_close(gradient(value, my_weight), gradient(expected, weight)[shard.rows])


def test_metrics_are_detached_unreduced_and_0_in_rows_that_do_not_count(device, backend):
    x, labels = X.to(device, copy=True).requires_grad_(), Y.to(device)
    loss, shifted, positive = vc.token_loss(
        lambda stats: (-stats.logprob, stats.logprob + 5, stats.logprob < 1), x, labels
    )
    assert_close(loss, F.cross_entropy(x.double(), labels))
    assert_close(shifted, (5 - torch_nll(x.double(), labels)) * (labels >= 0))
    assert not shifted.requires_grad
    assert positive.tolist() == [True, False, True]


def test_row_arguments_of_every_kind(device, backend):
    def fn(stats, vectors, scalar, number, nothing):
        assert nothing is None
        return (vectors.sum(-1) + scalar + number) * stats.logprob

    draw, labels = Draw(0, device), Y.to(device)
    leaves = [draw.normal(*shape).requires_grad_() for shape in [(3, 4), (3, 2), ()]]
    value = vc.token_loss(fn, leaves[0], labels, *leaves[1:], 2, None, reduction="sum")
    logits, vectors, scalar = wide = [exact(x) for x in leaves]
    expected = -((vectors.sum(-1) + scalar + 2) * torch_nll(logits, labels)).sum()
    assert_close(value, expected)
    for leaf, wide_leaf in zip(leaves, wide, strict=True):
        assert_close(gradient(value, leaf), gradient(expected, wide_leaf))


@pytest.mark.parametrize("trained_logits", [True, False])
def test_a_tensor_in_the_closure_gets_its_gradient(device, backend, trained_logits):
    x, labels = X.to(device, copy=True).requires_grad_(trained_logits), Y.to(device)
    alpha = torch.tensor(0.5, device=device, requires_grad=True)
    vc.token_loss(lambda stats: -alpha * stats.logprob, x, labels).backward()
    assert_close(alpha.grad, F.cross_entropy(x.double(), labels))


def test_nan_from_a_row_that_does_not_count_reaches_no_result(device, backend):
    x, labels = X.to(device, copy=True).requires_grad_(), Y.to(device)
    weight, wide = torch.tensor([1, NAN, 1], device=device), exact(x)
    alpha = torch.ones((), device=device, requires_grad=True)
    value = vc.token_loss(lambda stats, weight: -alpha * weight * stats.logprob, x, labels, weight)
    assert_close(value, F.cross_entropy(wide, labels))
    assert_close(gradient(value, alpha), F.cross_entropy(wide, labels))
    assert_close(gradient(value, x), gradient(F.cross_entropy(wide, labels), wide))


def test_the_mean_of_no_rows_is_0(device, backend):
    x = X.to(device, copy=True).requires_grad_()
    value = vc.token_loss(lambda stats: 1 - stats.logprob, x, torch.full((3,), -100, device=device))
    assert value == 0
    assert not gradient(value, x).any()


@on_ranks(2)
def test_a_mean_over_the_batch_is_scaled_for_ranks_that_average_gradients(device):
    x, labels = X.to(device, copy=True).requires_grad_(), Y.to(device)
    sharding = vc.Sharding(batch=dist.group.WORLD, grad_sync="mean")
    ours = vc.token_loss(nll, x, labels, sharding=sharding)
    assert_close(ours, F.cross_entropy(x.double(), labels))
    assert_close(gradient(ours, x), gradient(F.cross_entropy(x.double(), labels), x))


@on_ranks(2)
def test_one_collective_forward_and_none_backward(device):
    x, split = (X.to(device) + dist.get_rank()).requires_grad_(), vc.Sharding(vocab=dist.group.WORLD)
    with counting_collectives() as calls:
        loss = vc.token_loss(
            lambda stats: stats.kl - stats.logprob, x, Y.to(device), teacher=-x.detach(), sharding=split
        )
        assert len(calls) == 1
        loss.backward()
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vc.token_loss(X, X, Y), TypeError, "fn is Tensor"),
        (lambda: vc.token_loss(lambda s: s.logprob.mean(), X, Y), ValueError, r"fn .*\(\)"),
        (lambda: vc.token_loss(lambda s: s.logprob[:, None], X, Y), ValueError, r"fn .*\(3, 1\)"),
        (lambda: vc.token_loss(lambda s: (s.logprob, s.logprob[:2]), X, Y), ValueError, r"fn .*\(2,\)"),
        (lambda: vc.token_loss(lambda s: s.entropy, X, Y), TypeError, "fn .*None"),
        (lambda: vc.token_loss(lambda s, _: s.logprob, X, Y, X.T), ValueError, r"row_args.*\(4, 3\)"),
        (lambda: vc.token_loss(nll, X, Y, reduction="batchmean"), ValueError, "reduction is 'batchmean'"),
        (lambda: vc.token_loss(nll, X, Y, reduction="sum", denominator=2), ValueError, "denominator is"),
        (lambda: vc.token_loss(nll, X, Y, denominator=0), ValueError, "denominator is 0"),
        (lambda: vc.token_loss(nll, X, Y + 1), ValueError, "ids .* out of range"),
        (lambda: vc.nn.TokenLoss(None), TypeError, "fn is NoneType"),
        (lambda: vc.nn.TokenLoss(nll, entropy=1), TypeError, "entropy is 1"),
        (lambda: vc.nn.TokenLoss(nll, kl_temperature=0), ValueError, "kl_temperature is 0"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_ranks(2)
def test_checked_raises_on_every_rank_for_one_ranks_mistake(device):
    odd, world = dist.get_rank() == 1, dist.group.WORLD
    x, labels = X.to(device) + odd, Y.to(device)
    for sharding in (vc.Sharding(vocab=world), vc.Sharding(batch=world, grad_sync="sum")):
        for fn, argument, message in [
            (
                lambda stats, _: stats.logprob.sum() if odd else stats.logprob,
                x,
                "rank 1: the loss of fn has shape",
            ),
            (lambda stats, _: stats.logprob, x[:2] if odd else x, "rank 1: row_args"),
        ]:
            with vc.checked(), pytest.raises(ValueError, match=message):
                vc.token_loss(fn, x, labels, argument, sharding=sharding)
    assert_still_usable(device)


class Weighted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.alpha = torch.nn.Parameter(torch.tensor(0.5))

    def forward(self, stats, advantage):
        return self.alpha * stats.kl - advantage * stats.logprob


def test_the_module_passes_everything_on_and_owns_the_parameters_of_its_formula(backend):
    options = {"temperature": 0.7, "kl_temperature": 2.0, "ignore_index": 3}
    tensors = {"teacher": -X, "mask": Y >= 0, "denominator": 5}
    layer = copy.deepcopy(vc.nn.TokenLoss(Weighted(), **options))
    value = layer(X, Y.abs() % 4, X[:, 1], **tensors)
    assert value == vc.token_loss(Weighted(), X, Y.abs() % 4, X[:, 1], **tensors, **options)
    value.backward()
    assert [(name, x.grad > 0) for name, x in layer.named_parameters()] == [("fn.alpha", True)]
    assert "kl_temperature=2.0" in repr(layer)


@pytest.mark.parametrize("trained", ["row_args", "neither"])
def test_a_statistic_that_is_kept_from_linear_logits_cannot_be_differentiated(trained):
    hidden, kept = X.clone().requires_grad_(), []

    def keeping(stats, weight):
        kept.append(stats.logsumexp)
        return -weight * stats.logprob

    weight = torch.ones(3, requires_grad=trained == "row_args")
    loss = vc.token_loss(keeping, vc.LinearLogits(hidden, torch.eye(4), chunk_size=2), Y, weight)
    with pytest.raises(RuntimeError, match="has been kept and differentiated"):
        torch.autograd.grad(loss + torch.cat(kept).sum(), hidden)


def test_a_trained_0d_argument_gets_its_gradient_from_every_chunk(device):
    hidden, labels = X.to(device, copy=True).requires_grad_(), Y.to(device)
    factor = torch.tensor(2.0, device=device, requires_grad=True)
    logits = vc.LinearLogits(hidden, torch.eye(4, device=device), chunk_size=2)
    vc.token_loss(lambda stats, factor: -factor * stats.logprob, logits, labels, factor).backward()
    assert_close(factor.grad, F.cross_entropy(hidden.detach().double(), labels))


@on_ranks(2)
def test_ranks_that_would_skip_different_rows_raise(device):
    labels = torch.tensor([[-100, 1, 2], [1, -100, 2]], device=device)[dist.get_rank()]
    logits = vc.LinearLogits(X.to(device), torch.eye(4, device=device), skip_ignored=True)
    with pytest.raises(ValueError, match="disagree on which rows count"):
        vc.token_loss(nll, logits, labels, sharding=vc.Sharding(vocab=dist.group.WORLD))
