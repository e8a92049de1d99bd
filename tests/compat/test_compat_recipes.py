"""The recipes of docs/migrating.md, taken from the page, against each library's definition in float64."""

import itertools
import types

import pytest
import torch
import torch.distributed as dist
from harness import DTYPES, INF, NAN, Draw, assert_gradient, assert_value, exact, mine, on_ranks
from manual import code_of

import vcollect as vc


def page():
    return code_of("migrating.md")


def shard(whole):
    return vc.shard(whole.detach(), -1, dist.group.WORLD)


@on_ranks(1, 2, 3)
def test_verls_entropy(device):
    draw = Draw(0, device)
    for dtype in DTYPES:
        whole, upstream = draw.logits(5, 12).to(dtype), draw.normal(5)
        x, leaf = shard(whole).requires_grad_(), exact(whole)
        entropy = page().vocab_parallel_entropy(x, dist.group.WORLD)
        entropy.backward(upstream)

        log_p = leaf.log_softmax(-1)
        expected = -(log_p.exp() * log_p).sum(-1)
        expected.backward(upstream.double())
        assert entropy.dtype == torch.float32
        assert_value(entropy, expected)
        scale = upstream[:, None] * log_p.exp() * (1 - log_p + expected[:, None])
        assert_gradient(x.grad, shard(leaf.grad), shard(scale))


@on_ranks(1, 2)
def test_verls_entropy_holds_where_a_column_is_masked(device):
    x = shard(torch.tensor([[-INF, 1, 1, 1]], device=device)).requires_grad_()
    entropy = page().vocab_parallel_entropy(x, dist.group.WORLD)
    entropy.backward(torch.ones_like(entropy))
    assert_value(entropy, torch.full_like(entropy, 3).double().log())
    assert_gradient(x.grad, torch.zeros_like(x), torch.ones_like(x))


@on_ranks(2)
def test_one_call_gives_verls_entropy_and_the_logprobs(device):
    whole, labels = Draw(0, device).normal(2, 6), torch.tensor([4, -100], device=device)
    stats = vc.logit_stats(shard(whole), labels, entropy=True, sharding=vc.Sharding(vocab=dist.group.WORLD))
    log_p, kept = whole.double().log_softmax(-1), labels != -100
    assert_value(stats.logprob, log_p[:, 4] * kept)
    assert_value(stats.entropy, -(log_p.exp() * log_p).sum(-1) * kept)


@on_ranks(1, 3)
def test_verls_linear_cross_entropy_leaves_the_hidden_gradient_to_be_summed(device):
    draw, world = Draw(0, device), dist.group.WORLD
    wholes, upstream = (draw.normal(2, 3, 8), draw.normal(12, 8) / 2), draw.normal(2, 6)
    labels = torch.tensor([[3, 11, 0], [7, 7, 2]], device=device)
    hidden, weight = (x.clone().requires_grad_() for x in (wholes[0], vc.shard(wholes[1], 0, world)))
    results = torch.stack(page().linear_cross_entropy(hidden, weight, labels, 0.7, "none", world))
    results.backward(upstream)
    dist.all_reduce(hidden.grad)

    leaves = [exact(x) for x in wholes]
    policy = torch.distributions.Categorical(logits=leaves[0] @ leaves[1].T / 0.7)
    expected = torch.stack([policy.log_prob(labels), policy.entropy()]).flatten(1)
    expected.backward(upstream.double())
    assert_value(results, expected)
    assert_value(hidden.grad, leaves[0].grad)
    assert_value(weight.grad, vc.shard(leaves[1].grad, 0, world))
    with pytest.raises(ValueError, match="covers only 'none'"):
        page().linear_cross_entropy(hidden, weight, labels, 0.7, "mean", world)


@on_ranks(1, 3)
def test_torchtitans_losses(device):
    draw, world = Draw(0, device), dist.group.WORLD
    wholes, labels = (
        (draw.normal(4, 8), draw.normal(11, 8) / 2),
        torch.tensor([3, -100, 10, 0], device=device),
    )
    leaves = [exact(x) for x in wholes]
    expected = torch.nn.functional.cross_entropy(leaves[0] @ leaves[1].T, labels, reduction="sum") / 9
    expected.backward()

    size = {"global_vocab_size": 11}
    for loss_of in (
        lambda x, w: page().cross_entropy_loss(x @ w.T, labels, **size, tp_group=world) / 9,
        lambda x, w: -page().compute_logprobs(x @ w.T, labels, **size, vocab_parallel_group=world).sum() / 9,
        lambda x, w: page().chunked_loss(x, w, labels, 9, **size, tp_group=world),
    ):
        hidden, weight = (x.clone().requires_grad_() for x in (wholes[0], vc.shard(wholes[1], 0, world)))
        loss = loss_of(hidden, weight)
        loss.backward()
        dist.all_reduce(hidden.grad)
        assert_value(loss, expected)
        assert_value(hidden.grad, leaves[0].grad)
        assert_value(weight.grad, vc.shard(leaves[1].grad, 0, world))


@on_ranks(1, 2, 3)
def test_nemo_rls_logprobs_score_the_next_token(device):
    draw, world = Draw(0, device), dist.group.WORLD
    target = torch.tensor([[3, 10, 0, 5], [7, 2, -100, 8]], device=device)
    for dtype, length in itertools.product(DTYPES, (4, 6)):  # the logits may be padded past the target
        whole, upstream = draw.logits(2, length, 11).to(dtype), draw.normal(2, 3)
        columns = mine(draw.bounds(11, world.size()), world)
        x, leaf = whole[..., columns].requires_grad_(), exact(whole)
        logprobs = page().from_parallel_logits_to_logprobs(x, target, columns.start, world)
        logprobs.backward(upstream)

        expected, scale = leaf.new_zeros(2, 3), torch.zeros_like(leaf)
        for row, position in itertools.product(range(2), range(3)):
            if (token := target[row, position + 1]) != -100:
                expected[row, position] = leaf[row, position].log_softmax(0)[token]
                scale[row, position] = upstream[row, position] * leaf[row, position].softmax(0)
                scale[row, position, token] += upstream[row, position]
        expected.backward(upstream.double())
        assert logprobs.dtype == torch.float32
        assert_value(logprobs, expected)
        assert_gradient(x.grad, leaf.grad[..., columns], scale[..., columns])


@on_ranks(1, 2)
def test_nemo_rls_logprobs_treat_a_label_out_of_range_as_a_fault(device):
    x, target = shard(Draw(0, device).normal(1, 3, 4)), torch.tensor([[0, 4, 1]], device=device)
    arguments = x, target, dist.get_rank() * x.shape[-1], dist.group.WORLD
    if device == "cpu":
        with pytest.raises(ValueError, match="target"):
            page().from_parallel_logits_to_logprobs(*arguments)
    else:
        assert page().from_parallel_logits_to_logprobs(*arguments).isnan().tolist() == [[True, False]]


def test_the_trainers_loss_is_the_mean_if_the_trainer_gives_no_count(device, backend):
    logits = Draw(0, device).normal(2, 3, 5)
    labels = torch.tensor([[1, -100, 4], [0, 2, 3]], device=device)
    loss = page().causal_lm_loss(types.SimpleNamespace(logits=logits), labels)
    assert_value(loss, torch.nn.functional.cross_entropy(logits[:, :-1].double().mT, labels[:, 1:]))


def kl(p, q):
    return (p * (p / q).log()).sum(-1)


@on_ranks(1, 3)
def test_trls_jsd(device):
    draw, world = Draw(0, device), dist.group.WORLD
    some = torch.tensor([[-100, 4, 0], [9, -100, 1]], device=device)
    none = torch.full_like(some, -100)
    cases = [(some, None, 4), (None, None, 2), (some, torch.tensor(9), 9), (None, 7, 7), (none, None, 1)]
    for (labels, items, divisor), beta in itertools.product(cases, (0, 0.3, 1)):
        wholes, temperature = draw.normal(2, 2, 3, 11).to(draw.choice(DTYPES)), draw.choice([1.0, 2.0])
        x, leaf = shard(wholes[0]).requires_grad_(), exact(wholes[0])
        loss = page().generalized_jsd_loss(
            x, shard(wholes[1]), labels, beta, temperature, num_items_in_batch=items, tp_group=world
        )
        (loss * 0.7).backward()

        student, teacher = (leaf / temperature).softmax(-1), (wholes[1].double() / temperature).softmax(-1)
        mixture = beta * teacher + (1 - beta) * student
        ends = {0: kl(teacher, student), 1: kl(student, teacher)}
        tokens = ends.get(beta, beta * kl(teacher, mixture) + (1 - beta) * kl(student, mixture))
        expected = (tokens if labels is None else tokens[labels != -100]).sum() / divisor
        (expected * 0.7).backward()
        assert loss.dtype == torch.float32
        assert_value(loss, expected)
        assert_gradient(x.grad, shard(leaf.grad), shard(student + teacher) * 0.7 / divisor / temperature)


@on_ranks(1, 3)
def test_ligers_kl(device):
    draw, world = Draw(0, device), dist.group.WORLD
    divisors = {None: 44, "mean": 44, "batchmean": 4, "sum": 1, "none": 1}
    for (reduction, divisor), log_target in itertools.product(divisors.items(), (False, True)):
        whole, target = draw.normal(2, 4, 11).log_softmax(-1)
        if not log_target:
            target = target.exp() * (target > -3)  # with zeros, which Liger's eps is there for
        options = {} if reduction is None else {"reduction": reduction}
        x, leaf = shard(whole).requires_grad_(), exact(whole)
        loss = page().liger_kl_div_loss(**options, log_target=log_target, tp_group=world)(x, shard(target))

        p = target.double().exp() if log_target else target.double()
        terms = p * (p.clamp(min=1e-10).log() - leaf)
        expected = terms if reduction == "none" else terms.sum() / divisor
        upstream = draw.normal(*expected.shape)
        expected.backward(upstream.double())
        if reduction == "none":
            expected, upstream = shard(expected), shard(upstream)
        loss.backward(upstream)
        assert_value(loss, expected, rows=4 if reduction == "sum" else 1)
        assert_gradient(x.grad, shard(leaf.grad), shard(leaf.grad))


def attend(scores, values):
    """Attention as FlashInfer returns it: the output, and the logsumexp to base 2."""
    return (scores.softmax(-1)[..., None] * values).sum(-2), scores.exp().sum(-1).log2()


def test_flashinfers_merge_gives_attention_over_both_segments(device, backend):
    draw = Draw(0, device)
    scores, values = exact(draw.normal(3, 2, 9)), exact(draw.normal(3, 2, 9, 8))
    upstream = draw.normal(3, 2, 8), draw.normal(3, 2)
    states = [*attend(scores[..., :4], values[:, :, :4]), *attend(scores[..., 4:], values[:, :, 4:])]
    merged, expected = page().merge_state(*[x.float() for x in states]), attend(scores, values)
    for actual, wanted in zip(merged, expected, strict=True):
        assert_value(actual, wanted)
    gradients = [torch.autograd.grad(results, (scores, values), upstream) for results in (merged, expected)]
    for actual, wanted in zip(*gradients, strict=True):
        assert_value(actual, wanted)


def test_flashinfers_merge_keeps_its_dtypes_and_skips_empty_states(device, backend):
    v, s = Draw(0, device).normal(3, 2, 8).half(), Draw(1, device).normal(3, 2).half()
    empty = torch.full_like(v, NAN), torch.full_like(s, -INF)
    for state, expected in (((v, s), (v, s)), (empty, (torch.zeros_like(v), empty[1]))):
        merged_v, merged_s = page().merge_state(*empty, *state)
        assert (merged_v.dtype, merged_s.dtype) == (torch.float16, torch.float32)
        assert torch.equal(merged_v, expected[0])
        assert_value(merged_s, expected[1].double())


@on_ranks(2)
def test_flashinfers_states_merge_when_stacked_or_on_ranks(device):
    draw, rank = Draw(0, device), dist.get_rank()
    scores, values = draw.normal(3, 2, 4, 5).double(), draw.normal(3, 2, 4, 5, 8).double()
    v, s = (x.float() for x in attend(scores, values))  # [tokens, states, heads, ...]
    expected = attend(torch.cat(scores.unbind(1), 2), torch.cat(values.unbind(1), 2))
    stacked = vc.merge_states(v, s, dim=1, base="2")
    across = vc.all_merge_states(v[:, rank], s[:, rank], dist.group.WORLD, base="2")
    for actual, wanted in zip((*stacked, *across), expected * 2, strict=True):
        assert_value(actual, wanted)
