"""`topk_kl_div` and its module."""

import math

import pytest
import references
import torch
import torch.distributed as dist
from harness import INF, NAN, Draw, counting_collectives, exact, on_ranks
from shards import assert_close, gradient, shards
from test_bad_data import assert_fault
from test_bad_input import assert_still_usable

import vcollect as vc

X, IDS, LOG_P = torch.tensor([[2.0, 0, 1, -1]]), torch.tensor([[0, 2]]), torch.tensor([[0.5, 0.25]]).log()
KNOWN = {
    "bucket": (0.072154, [0.143914, -0.095620, -0.013117, -0.035177]),
    "drop": (-0.113005, [-0.017064, 0.065358, -0.072338, 0.024044]),
    "zero": (0.137009, [-0.022752, 0.087144, -0.096451, 0.032059]),
    "renormalize": (0.010081, [0.064392, 0, -0.064392, 0]),
}
FORMS = [(rest, reverse) for rest in KNOWN for reverse in (False, True) if (rest, reverse) != ("zero", True)]


def by_the_definition(logits, log_p, ids, rest, reverse):
    p, q = log_p.exp(), logits.softmax(-1).gather(-1, ids)
    if rest == "bucket":
        p, q = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in (p, q))
    if rest in ("zero", "renormalize"):
        p = p / p.sum(-1, keepdim=True)
    if rest == "renormalize":
        q = q / q.sum(-1, keepdim=True)
    return (q * (q / p).log() if reverse else p * (p / q).log()).sum(-1)


@on_ranks(1, 2)
def test_known_values(device):
    sharding = vc.Sharding(vocab=dist.group.WORLD)
    for rest, (value, grad) in KNOWN.items():
        x = X.to(device, copy=True).requires_grad_()
        mine = vc.shard(x, 1, sharding.vocab)
        loss = vc.topk_kl_div(mine, LOG_P.to(device), IDS.to(device), rest=rest, sharding=sharding)
        assert_close(loss, value)
        assert_close(gradient(loss, x), [grad])


@on_ranks(1, 4)
def test_every_form_on_uneven_empty_and_padded_shards(device):
    draw = Draw(0, device)
    logits, (log_p, ids) = exact(draw.normal(5, 2, 37)), draw.normal(5, 2, 37).log_softmax(-1).topk(6)
    log_p, mask = exact(log_p), torch.arange(10, device=device).view(5, 2) != 7
    # The last of each row is padding, and so is all of one row. What stands beside padding is never used.
    padded_ids = torch.cat([ids[..., :5], torch.full_like(ids[..., 5:], -100)], -1)
    padded_ids[1, 0] = -100
    counts = mask & (padded_ids >= 0).any(-1)
    served = log_p.detach().float().where((padded_ids >= 0) & counts[..., None], NAN)
    for shard in shards(draw, 5, 37):
        x, teacher = shard.leaf(logits.float().where(counts[..., None], NAN)), served[shard.rows].clone()
        for rest, reverse in FORMS:
            rows = by_the_definition(logits / 2, log_p[..., :5], ids[..., :5], rest, reverse)
            expected = rows[counts].mean()
            value = vc.topk_kl_div(
                *(x, teacher.requires_grad_(), padded_ids[shard.rows]),
                rest=rest,
                reverse=reverse,
                temperature=2.0,
                mask=mask[shard.rows],
                sharding=shard.sharding,
            )
            assert_close(value, expected)
            assert_close(gradient(value, x), shard.of(gradient(expected, logits)))
            assert_close(gradient(value, teacher), gradient(expected, log_p)[shard.rows])


@pytest.mark.parametrize("reverse", [False, True])
def test_with_every_class_it_is_the_whole_divergence(device, backend, reverse):
    student, teacher = Draw(0, device).normal(2, 3, 8)
    expected = references.kl(student.double(), teacher.double(), reverse=reverse)
    log_p, ids = teacher.log_softmax(-1).topk(8)
    for rest in ("bucket", "drop", "renormalize"):
        assert_close(
            vc.topk_kl_div(student, log_p, ids, rest=rest, reverse=reverse, reduction="none"), expected
        )


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(("student_has_all", "teacher_has_all"), [(True, False), (False, True), (True, True)])
def test_the_bucket_stays_finite_when_the_ids_hold_all_the_mass(
    device, backend, student_has_all, teacher_has_all, reverse
):
    x = torch.tensor([[0.0, -INF, 0, -INF] if student_has_all else [0.0] * 4], device=device).requires_grad_()
    log_p = torch.full((1, 2), 0.5 if teacher_has_all else 0.25, device=device).log().requires_grad_()
    value = vc.topk_kl_div(x, log_p, IDS.to(device), reverse=reverse)
    assert all(each.isfinite().all() for each in (value, gradient(value, x), gradient(value, log_p)))
    if student_has_all != teacher_has_all and student_has_all != reverse:  # half the mass meets the floor
        assert_close(value, 0.5 * math.log(0.5) + 0.5 * math.log(0.5 / 1e-7))


@pytest.mark.parametrize("rest", KNOWN)
def test_minus_inf_is_a_probability_of_0(device, backend, rest):
    x, ids = X.to(device, copy=True).requires_grad_(), torch.tensor([[0, 2, 1]], device=device)
    log_p = torch.tensor([[0.5, 0.25, 0]], device=device).log().requires_grad_()
    value, wide = vc.topk_kl_div(x, log_p, ids, rest=rest), exact(x)
    expected = by_the_definition(wide, log_p.double().clamp(min=-500), ids, rest, False)[0]
    assert_close(value, expected)
    assert_close(gradient(value, x), gradient(expected, wide))
    assert_close(gradient(value, log_p), gradient(expected, log_p))


@on_ranks(2)
def test_one_collective_forward_and_none_backward(device):
    x, split = (X.to(device) + dist.get_rank()).requires_grad_(), vc.Sharding(vocab=dist.group.WORLD)
    with counting_collectives() as calls:
        loss = vc.topk_kl_div(x, LOG_P.to(device), IDS.to(device), sharding=split)
        assert len(calls) == 1
        loss.backward()
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vc.topk_kl_div(X, LOG_P, IDS, rest="tail"), ValueError, "rest is 'tail'"),
        (lambda: vc.topk_kl_div(X, LOG_P, IDS, rest="zero", reverse=True), ValueError, "reverse"),
        (lambda: vc.topk_kl_div(X, LOG_P, IDS, reverse=1), TypeError, "reverse is 1"),
        (lambda: vc.topk_kl_div(X, LOG_P[:, :1], IDS), ValueError, r"teacher_logprobs has shape \(1, 1\)"),
        (lambda: vc.topk_kl_div(X, LOG_P.T, IDS.T), ValueError, r"teacher_\w+ has shape \(2, 1\)"),
        (lambda: vc.topk_kl_div(X, LOG_P[:, 0], IDS[:, 0]), ValueError, r"teacher_\w+ has shape \(1,\)"),
        (lambda: vc.topk_kl_div(X, IDS, LOG_P), TypeError, r"teacher_\w+ has dtype"),
        (lambda: vc.topk_kl_div(X, LOG_P.to("meta"), IDS), ValueError, "teacher_logprobs is on meta"),
        (lambda: vc.nn.TopKKLDivLoss(rest="tail"), ValueError, "rest is 'tail'"),
        (lambda: vc.nn.TopKKLDivLoss(rest="zero", reverse=True), ValueError, "reverse"),
        (lambda: vc.nn.TopKKLDivLoss(temperature=0), ValueError, "temperature is 0"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_ranks(1, 2)
def test_faults_in_the_teachers_data_reach_every_rank(device):
    split, log_p, ids = vc.Sharding(vocab=dist.group.WORLD), LOG_P.to(device), IDS.to(device)
    for teacher, message in [
        ((log_p.exp(), ids), "teacher_logprobs .*log-probabilities"),
        ((log_p, ids * 50), "teacher_ids .*100.* out of range"),
    ]:
        x = X.to(device) + dist.get_rank()
        assert_fault(lambda x: vc.topk_kl_div(x, *teacher, sharding=split), x, message)
    assert_still_usable(device)


@on_ranks(2)
def test_checked_names_the_rank_that_was_given_probabilities(device):
    log_p = (LOG_P.exp() if dist.get_rank() == 1 else LOG_P).to(device)
    sharding = vc.Sharding(batch=dist.group.WORLD, grad_sync="sum")
    with vc.checked(), pytest.raises(ValueError, match="rank 1: teacher_logprobs"):
        vc.topk_kl_div(X.to(device), log_p, IDS.to(device), sharding=sharding)
    assert_still_usable(device)


def test_a_log_probability_that_rounding_has_made_positive_is_taken(backend):
    value = vc.topk_kl_div(X, torch.tensor([[5e-5, -INF]]), IDS, rest="zero")
    assert_close(value, -X.double().log_softmax(-1)[0, 0])


def test_the_module_passes_everything_on(backend):
    options = {"rest": "drop", "reverse": True, "temperature": 2.0}
    tensors = X.repeat(2, 1), LOG_P.repeat(2, 1), IDS.repeat(2, 1)
    value = vc.nn.TopKKLDivLoss(**options)(*tensors, torch.tensor([True, False]), 4)
    assert_close(value, by_the_definition(X.double() / 2, LOG_P.double(), IDS, "drop", True)[0] / 4)


@pytest.mark.parametrize("rest", ["bucket", "drop", "zero", "renormalize"])
def test_a_repeated_id_counts_once(device, rest):
    student = torch.tensor([[2.0, 0, 1, -1]], device=device)
    logprobs = torch.tensor([[0.25, 0.5, 0.25]], device=device).log()
    ids = torch.tensor([[2, 0, 2]], device=device)
    expected = {"bucket": 0.072154, "drop": -0.113005, "zero": 0.137009, "renormalize": 0.010081}[rest]
    assert vc.topk_kl_div(student, logprobs, ids, rest=rest).item() == pytest.approx(expected, abs=2e-6)


@pytest.mark.ranks(2)
def test_probabilities_on_one_rank_of_the_batch_raise_on_both():
    logprobs = torch.tensor([[-1.0, 0.25 if dist.get_rank() else -2.0]])
    sharding = vc.Sharding(batch=dist.group.WORLD, grad_sync="sum")
    with pytest.raises(ValueError, match="never positive" if dist.get_rank() else "another rank"):
        vc.topk_kl_div(torch.zeros(1, 4), logprobs, torch.tensor([[0, 2]]), sharding=sharding)
