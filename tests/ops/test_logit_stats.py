"""`logit_stats`. The property tests try it on random shapes, options and splits."""

import pytest
import torch
import torch.distributed as dist
from harness import INF, NAN, Draw, counting_collectives, exact, on_ranks
from shards import assert_close, gradient, shards
from test_bad_data import assert_fault
from test_bad_input import assert_still_usable

import vcollect as vc

X = torch.linspace(0, 1, 12).view(3, 4)
IDS = torch.tensor([[0, 3], [1, 1], [2, -100]])
ALL = {"entropy": True, "argmax": True}
NAMES = ("logsumexp", "logprob", "entropy", "argmax", "kl")


def given(stats):
    return [name for name in NAMES if getattr(stats, name) is not None]


def test_what_was_not_asked_for_is_none(backend):
    assert given(vc.logit_stats(X)) == ["logsumexp"]
    assert given(vc.logit_stats(X, IDS, **ALL)) == ["logsumexp", "logprob", "entropy", "argmax"]
    stats = vc.logit_stats(X, IDS[:, 0], teacher=-X)
    assert given(stats) == ["logsumexp", "logprob", "kl"]
    assert isinstance(stats, vc.LogitStats)
    assert not isinstance(stats, tuple)


def test_logsumexp_alone(device, backend):
    x = Draw(0, device).normal(2, 3, 50).requires_grad_()
    value, wide = vc.logit_stats(x, temperature=2.0).logsumexp, exact(x)
    assert_close(value, (wide / 2).logsumexp(-1))
    assert_close(gradient(value, x), gradient((wide / 2).logsumexp(-1), wide))


@pytest.mark.parametrize("with_teacher", [False, True])
def test_repeated_calls_with_new_data_and_any_form_of_upstream(device, backend, with_teacher):
    """Like calls go straight to their kernels. Each form is repeated until it has replaced the last one."""
    draw = Draw(0, device)
    forms = [
        lambda: draw.normal(4, 3),
        lambda: draw.normal(1, 1).expand(4, 3),
        lambda: draw.normal(3, 4).T,
        lambda: draw.normal(4, 1).expand(4, 3),
    ]
    for form in forms:
        for _ in range(20):
            x, teacher = draw.normal(4, 37).requires_grad_(), draw.normal(4, 37)
            ids, upstream = (draw.normal(4, 3).sigmoid() * 36).long(), form()
            stats = vc.logit_stats(x, ids, teacher=teacher if with_teacher else None)
            log_q = (wide := exact(x)).log_softmax(-1)
            other, wide_other = stats.logsumexp, wide.logsumexp(-1)
            if with_teacher:
                log_p = teacher.double().log_softmax(-1)
                other, wide_other = stats.kl, (log_p.exp() * (log_p - log_q)).sum(-1)
            assert_close(stats.logprob, log_q.gather(-1, ids))
            (found,) = torch.autograd.grad((stats.logprob, other.sum()), x, (upstream, None))
            (right,) = torch.autograd.grad((log_q.gather(-1, ids) * upstream).sum() + wide_other.sum(), wide)
            assert_close(found, right)


@on_ranks(1, 4)
def test_every_statistic_on_uneven_empty_and_padded_shards(device):
    draw = Draw(0, device)
    student, teacher = exact(draw.normal(5, 2, 37) * 2), exact(draw.normal(5, 2, 37))
    ids = torch.tensor([36, 0, 17, 17, -100], device=device).repeat(5, 2, 1)
    ids[1, 0] = -100
    mask = torch.arange(10, device=device).view(5, 2) != 7
    counts = mask & (ids >= 0).any(-1)
    log_q, log_p, log_q_hot = (
        (x / t).log_softmax(-1) for x, t in [(student, 0.7), (teacher, 2), (student, 2)]
    )
    expected = {
        "logsumexp": (student / 0.7).logsumexp(-1) * counts,
        "logprob": log_q.gather(-1, ids.clamp(min=0)) * (ids >= 0) * counts[..., None],
        "entropy": -(log_q.exp() * log_q).sum(-1) * counts,
        "kl": (log_p.exp() * (log_p - log_q_hot)).sum(-1) * counts,
    }
    unread = [x.float().where(counts[..., None], NAN) for x in (student, teacher)]
    for shard in shards(draw, 5, 37):
        x, other = map(shard.leaf, unread)
        options = {"temperature": 0.7, "kl_temperature": 2.0, "sharding": shard.sharding, **ALL}
        stats = vc.logit_stats(x, ids[shard.rows], teacher=other, mask=mask[shard.rows], **options)
        assert torch.equal(stats.argmax, student.argmax(-1).where(counts, -1)[shard.rows])
        for name, value in expected.items():
            assert_close(getattr(stats, name), value[shard.rows])
            assert_close(gradient(getattr(stats, name), x), shard.of(gradient(value, student)))
        assert_close(gradient(stats.kl, other), shard.of(gradient(expected["kl"], teacher)))


def test_more_ids_than_classes(device, backend):
    x, ids = Draw(0, device).normal(2, 5).requires_grad_(), torch.arange(600, device=device).view(2, -1) % 5
    logprob, wide = vc.logit_stats(x, ids, **ALL).logprob, exact(x)
    expected = wide.log_softmax(-1).gather(-1, ids)
    assert_close(logprob, expected)
    assert_close(gradient(logprob.mean(-1), x), gradient(expected.mean(-1), wide))


def test_picked_terms_are_added_before_the_gradient_is_rounded(device, backend):
    """The two terms of each class nearly cancel, so rounding either to bf16 first would lose the result."""
    x = torch.tensor([[0.01, 0, -0.01]], dtype=torch.bfloat16, device=device, requires_grad=True)
    ids, wide = torch.tensor([[0, 1, 2, 2, 1, 0]], device=device), exact(x)
    expected = gradient(wide.log_softmax(-1).gather(-1, ids), wide)
    actual = gradient(vc.logit_stats(x, ids, **ALL).logprob, x)
    torch.testing.assert_close(actual.double(), expected, rtol=2**-8, atol=3e-6)


@on_ranks(1, 3)
def test_argmax_takes_the_first_of_equals_and_nan_before_all(device):
    x = torch.zeros(6, 700, device=device)
    x[1, [650, 300, 301]] = 2
    x[2, [5, 690, 400]] = torch.tensor([INF, NAN, NAN], device=device)
    x[3] = -INF
    x[4, [699, 333]] = INF
    x[5, :9] = -0.0
    ids = torch.zeros(6, 2, dtype=torch.int64, device=device)
    for shard in shards(Draw(0), 6, 700):
        argmax = vc.logit_stats(shard.leaf(x), ids[shard.rows], sharding=shard.sharding, **ALL).argmax
        assert (argmax.dtype, argmax.requires_grad) == (torch.int64, False)
        assert argmax.tolist() == [0, 300, 400, 0, 333, 0][shard.rows]


@on_ranks(2)
def test_one_collective_forward_and_none_backward(device):
    x, split = (X.to(device) + dist.get_rank()).requires_grad_(), vc.Sharding(vocab=dist.group.WORLD)
    with counting_collectives() as calls:
        stats = vc.logit_stats(x, IDS.to(device), teacher=-x, kl_temperature=2.0, sharding=split, **ALL)
        assert len(calls) == 1
        (stats.logprob.sum(-1) + stats.entropy + stats.kl + stats.logsumexp).sum().backward()
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vc.logit_stats(X, IDS[:2]), ValueError, r"ids has shape \(2, 2\)"),
        (lambda: vc.logit_stats(X, IDS[..., None]), ValueError, r"ids has shape \(3, 2, 1\)"),
        (lambda: vc.logit_stats(X, IDS.float()), TypeError, "ids has dtype"),
        (lambda: vc.logit_stats(X, IDS.to("meta")), ValueError, "ids is on meta"),
        (lambda: vc.logit_stats(X, teacher=X[:, :3]), ValueError, r"teacher.* \(3, 3\)"),
        (lambda: vc.logit_stats(X, mask=IDS > 0), ValueError, r"mask has shape \(3, 2\)"),
        (lambda: vc.logit_stats(X, entropy=1), TypeError, "entropy is 1"),
        (lambda: vc.logit_stats(X, argmax="yes"), TypeError, "argmax is 'yes'"),
        (lambda: vc.logit_stats(X, temperature=0), ValueError, "temperature is 0"),
        (lambda: vc.logit_stats(X, teacher=X, kl_temperature=-1), ValueError, "kl_temperature is -1"),
        (lambda: vc.logit_stats(X[0, :1].expand(2**24 + 1), argmax=True), ValueError, "classes"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_ranks(1, 2)
def test_an_id_out_of_range_reaches_every_rank(device):
    world, x = dist.group.WORLD, X.to(device) + dist.get_rank()
    for bad in (-1, 4 * world.size(), 2**40):
        ids = IDS.to(device, copy=True)
        ids[1, 1] = bad
        assert_fault(
            lambda x: vc.logit_stats(x, ids, sharding=vc.Sharding(vocab=world), **ALL).logprob,
            x,
            rf"ids .*{bad}.* out of range",
        )
    assert_still_usable(device)


@on_ranks(2)
def test_checked_raises_on_every_rank_for_one_ranks_mistake(device):
    odd, split = dist.get_rank() == 1, {"sharding": vc.Sharding(vocab=dist.group.WORLD)}
    x, ids = X.to(device) + odd, IDS.to(device)
    for call, message in [
        (lambda: vc.logit_stats(x, ids[:2] if odd else ids, **split), "rank 1: ids has shape"),
        (lambda: vc.logit_stats(x, teacher=x[:2] if odd else x, **split), "rank 1: .*teacher"),
        (lambda: vc.logit_stats(x, ids.flip(0) if odd else ids, **split), "disagree on ids"),
        (lambda: vc.logit_stats(x, ids[:, :1] if odd else ids, **split), "disagree"),
        (lambda: vc.logit_stats(x, ids, entropy=odd, **split), "disagree"),
        (lambda: vc.logit_stats(x, ids, mask=ids[:, 0] > odd, **split), "disagree on mask"),
    ]:
        with vc.checked(), pytest.raises(ValueError, match=message):
            call()
    assert_still_usable(device)
