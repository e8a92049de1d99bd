"""The manual's tables of departures from torch and of traffic, row by row."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, NAN, Draw, counting_collectives

import vcollect as vc


def gradient(function, values):
    x = torch.tensor(values, requires_grad=True)
    return torch.autograd.grad(function(x).sum(), x)[0].tolist()


def kl(library, input, target, **options):
    return library.kl_div(torch.tensor(input), torch.tensor(target), reduction="sum", **options).item()


DEPARTURES = {
    "logsumexp of -inf": (
        lambda of: gradient(lambda x: (vc if of is vc else torch).logsumexp(x, 0), [-INF, -INF]),
        [NAN, NAN],
        [0, 0],
    ),
    "log_softmax of -inf": (
        lambda of: gradient(lambda x: of.log_softmax(x, 0), [-INF, -INF]),
        [NAN, NAN],
        [0, 0],
    ),
    "logsumexp of 1e8": (
        lambda of: gradient(lambda x: (vc if of is vc else torch).logsumexp(x, 0), [1e8, 1e8]),
        [1, 1],
        [0.5, 0.5],
    ),
    "the default reduction": (lambda of: of.kl_div(-torch.ones(2, 4), torch.ones(2, 4)).item(), 1, 4),
    "the bytes of a 16-bit loss": (
        lambda of: of.cross_entropy(torch.ones(1, 4).bfloat16(), torch.tensor([0])).element_size(),
        2,
        4,
    ),
    "the dimension of the classes": (
        lambda of: of.cross_entropy(torch.eye(2)[:, :1].expand(1, 2, 2) * 50, torch.tensor([[0, 0]])).item(),
        0,
        0.693147,
    ),
    "no row counts": (lambda of: of.cross_entropy(torch.ones(1, 4), torch.tensor([-100])).item(), NAN, 0),
    "0 against 0": (lambda of: kl(of, [-INF], [0.0]), NAN, 0),
    "a target that underflows against 0": (lambda of: kl(of, [-INF], [-200.0], log_target=True), NAN, INF),
    "an infinite target": (lambda of: kl(of, [0.0], [INF]), NAN, INF),
}


@pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")
@pytest.mark.parametrize(("case", "torchs", "ours"), DEPARTURES.values(), ids=DEPARTURES)
def test_a_departure_from_torch(backend, case, torchs, ours):
    assert case(F) == pytest.approx(torchs, abs=1e-6, nan_ok=True)
    assert case(vc) == pytest.approx(ours, abs=1e-6)


def test_more_than_eight_strides_of_rows_still_give_the_right_value():
    x = Draw(0).normal(*[3] * 9, 4)[(slice(2),) * 9]
    torch.testing.assert_close(vc.logsumexp(x, -1), x.double().logsumexp(-1).float())


@pytest.mark.ranks(3)
def test_the_bytes_that_a_rank_receives(device, native_only):
    world, r, n, size = dist.group.WORLD, 5, 3, 6
    x, y = Draw(dist.get_rank(), device).normal(r, size).requires_grad_(), torch.arange(r, device=device)
    hidden, split = torch.ones_like(x, requires_grad=True), {"sharding": vc.Sharding(vocab=world)}
    columns, k = 16 * n, 3
    ids = torch.arange(k, device=device).expand(r, k)

    def gather(per_row, more=0):
        return "gather", per_row * r * n + more

    for call, forward, backward in [
        (lambda: vc.logsumexp(x, 1, group=world), [gather(8)], []),
        (lambda: vc.all_logsumexp(x[:, 0], world), [gather(8)], []),
        (lambda: vc.log_softmax(x, 1, group=world), [gather(8)], [("total", 8 * r)]),
        (lambda: vc.all_merge_states(x, x[:, 0], world)[0], [gather(4 * (size + 2))], []),
        (lambda: vc.kl_div_with_logits(x, -x, **split), [gather(28)], []),
        (lambda: vc.cross_entropy(x, y, **split), [gather(28, columns)], []),
        (lambda: vc.token_stats(x, y, **split).entropy, [gather(32, columns)], []),
        (
            lambda: vc.cross_entropy(x, y, class_weight=x.new_ones(n * size), **split),
            [gather(32, columns)],
            [],
        ),
        (lambda: vc.logit_stats(x, y, entropy=True, argmax=True, **split).entropy, [gather(32, columns)], []),
        (lambda: vc.logit_stats(x, y, teacher=-x, **split).kl, [gather(60, columns)], []),
        (lambda: vc.logit_stats(x, ids, **split).logprob, [gather(36 + 4 * k, columns)], []),
        (lambda: vc.token_loss(lambda stats: -stats.logprob, x, y, **split), [gather(32, columns)], []),
        (lambda: vc.topk_kl_div(x, x.new_full((r, k), -2), ids, **split), [gather(36 + 4 * k, columns)], []),
        (
            lambda: vc.linear_cross_entropy(hidden, x, y, **split),
            [gather(28, columns), ("total", 4 * r * size)],
            [],
        ),
        (
            lambda: vc.token_stats(vc.LinearLogits(hidden, x, chunk_size=r), y, **split).logprob,
            [gather(32, columns)],
            [("total", 4 * r * size)],
        ),
        (lambda: vc.kl_div(x, x.exp(), **split), [("total", 24)], []),
    ]:
        with counting_collectives() as calls:
            result = call()
            assert calls == forward
            result.sum().backward()
            assert calls == forward + backward
    with counting_collectives() as calls:
        vc.jsd_with_logits(x, -x, **split).backward()
    assert [name for name, _ in calls] == ["gather"] * 2
    assert sum(size for _, size in calls) == 40 * r * n
    for log_probs in (False, True):
        with counting_collectives() as calls:
            vc.topk(x, k, log_probs=log_probs, **split)
        assert calls == [gather(8 * k + 8 * log_probs, columns)]
