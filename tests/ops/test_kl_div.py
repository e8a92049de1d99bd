import dataclasses
import itertools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    DTYPES,
    INF,
    NAN,
    Draw,
    assert_gradient,
    assert_same_bits_on_all_ranks,
    assert_value,
    assert_within,
    counting_collectives,
    exact,
    meshes,
    mine,
    on_ranks,
)

import vcollect as vc
from vcollect._catalog import KLDiv

REDUCTIONS = ("batchmean", "mean", "sum", "none")
FORMS = [{"log_input": a, "log_target": b} for a, b in itertools.product((False, True), repeat=2)]

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")


def reference(input, target, reduction, log_input, log_target):
    """Torch's value, except that a target of probability 0 contributes 0 with gradient 0."""
    return KLDiv(reduction, log_input, log_target).reference({"input": input, "target": target})


def distributions(draw, shape, log_input, log_target, dtypes):
    """Unrelated or nearly equal; sometimes peaked, and sometimes with zeros in the target."""
    first = draw.normal(*shape) * draw.choice([0.1, 1, 3])
    second = first + draw.normal(*shape) * draw.choice([1e-3, 1, 3])
    if first.numel() and draw.random() < 0.3:
        first[..., 0] += 6
    pair = [first.log_softmax(-1), second.log_softmax(-1)]
    if draw.random() < 0.3:
        zeros = draw.normal(*shape) > 1
        pair[1][zeros] = -INF
        pair[0][zeros & (draw.normal(*shape) > 0)] = -INF
    # The floor keeps fp16 inputs and their gradients in range.
    pair = [
        torch.where(x > -INF, x.clamp(min=-8), x) if t == torch.float16 else x
        for x, t in zip(pair, dtypes, strict=True)
    ]
    return [
        (x if log else x.exp()).to(t) for x, log, t in zip(pair, (log_input, log_target), dtypes, strict=True)
    ]


def check(draw, whole, reduction, form, *, index=..., sharding=None, restride=True, wanted=(True, True)):
    shards = [draw.restride(x[index]) if restride else x[index].detach() for x in whole]
    for shard, needed in zip(shards, wanted, strict=True):
        shard.requires_grad_(needed)
    value = vc.kl_div(*shards, reduction=reduction, sharding=sharding, **form)
    leaves = [exact(x) for x in whole]
    expected = reference(*leaves, reduction, **form)
    upstream = draw.normal(*expected.shape)
    expected.backward(upstream.double())
    part = index if reduction == "none" else ...
    value.backward(draw.restride(upstream[part]))

    input, target = (leaf.detach() for leaf in leaves)
    divisor = {"batchmean": len(input), "mean": input.numel()}.get(reduction, 1) or 1
    assert value.dtype == torch.float32
    assert_value(
        value, expected[part], rows=1 if reduction == "none" else math.prod(input.shape[:-1]) / divisor
    )
    ratio = (target if form["log_target"] else target.log()) - (input if form["log_input"] else input.log())
    of_target = (
        upstream
        / divisor
        * (1 + ratio.abs().nan_to_num(0, 0, 0))
        * (target.exp() if form["log_target"] else 1)
    )
    synced = (
        dist.get_world_size(sharding.batch)
        if sharding and sharding.grad_sync == "mean" and reduction != "none"
        else 1
    )
    for shard, leaf, scale in zip(shards, leaves, (leaves[0].grad, of_target), strict=True):
        if shard.requires_grad:
            assert shard.grad.dtype == shard.dtype
            assert_gradient(shard.grad, synced * leaf.grad[index], synced * scale[index])
    for _ in range(2):  # without autograd, and then by the remembered plan
        again = vc.kl_div(*(x.detach() for x in shards), reduction=reduction, sharding=sharding, **form)
        torch.testing.assert_close(again, value.detach(), rtol=0, atol=0, equal_nan=True)
    return value


def random_case(draw, least_ndim=1):
    shape = [draw.choice([0, 1, 2, 3, 5, 9, 9]) for _ in range(draw.randint(least_ndim, 3) - 1)]
    shape.append(draw.choice([1, 3, 8, 31, 64, 257, 1000]))
    form = draw.choice(FORMS)
    whole = distributions(draw, shape, **form, dtypes=draw.choices(DTYPES, k=2))
    return whole, draw.choice(REDUCTIONS), form


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_stride_and_dtype(device, backend, seed):
    draw = Draw(seed, device)
    for _ in range(120):
        check(draw, *random_case(draw), wanted=draw.choice([(True, True), (True, False), (False, True)]))


@on_ranks(1, 2, 3, 4, 8)
def test_any_split_by_rows_columns_or_both(device):
    draw = Draw(dist.get_world_size(), device)
    for batch, vocab in meshes():
        for _ in range(12):
            whole, reduction, form = random_case(draw, least_ndim=2)
            rows = mine(draw.bounds(whole[0].shape[0], batch.size()), batch)
            columns = mine(draw.bounds(whole[0].shape[-1], vocab.size()), vocab)
            sharding = vc.Sharding(vocab=vocab, batch=batch, grad_sync=draw.choice(["sum", "mean"]))
            value = check(draw, whole, reduction, form, index=(rows, ..., columns), sharding=sharding)
            if reduction != "none":
                assert_same_bits_on_all_ranks(value)


@on_ranks(3)
def test_one_dimension_is_both_the_batch_and_the_vocabulary(device):
    draw, world = Draw(0, device), dist.group.WORLD
    whole = distributions(draw, [31], True, False, DTYPES[:1] * 2)
    for sharding in (vc.Sharding(vocab=world), vc.Sharding(batch=world, grad_sync="sum")):
        check(draw, whole, "batchmean", FORMS[2], index=mine(draw.bounds(31, 3), world), sharding=sharding)


def test_peaked_distributions_give_the_true_divergence(device, backend):
    # The sum of exp(p) - q·p over the element count is 1.0002 on random inputs, and 1 here.
    p, q = torch.full((2, 128, 4096), 1e-6, device=device)
    p[:, 0] = q[:, 1] = 1 - 4095e-6
    assert vc.kl_div(p, q, log_input=False).item() == pytest.approx(
        (1 - 4096e-6) * math.log(1e6 - 4095), rel=1e-6
    )


def test_nearly_equal_probabilities_keep_their_digits(device, backend):
    draw = Draw(0, device)
    x = draw.normal(128, 4096)
    p, q = x.softmax(-1), (x + 1e-3 * draw.normal(128, 4096)).softmax(-1)
    expected = reference(p.double(), q.double(), "none", False, False)
    assert_within(vc.kl_div(p, q, log_input=False, reduction="none"), expected, 1e-6 * expected.abs())
    assert vc.kl_div(p, q, log_input=False).item() == pytest.approx(
        expected.sum().item() / 128, rel=1e-3, abs=0
    )


def test_the_targets_gradient_holds_for_tiny_probabilities(device, backend):
    draw = Draw(0, device)
    input = (draw.normal(50, 400) * 3 - 80).exp()
    check(draw, [input, input * (draw.normal(50, 400) / 4 - 1).exp()], "sum", FORMS[0], wanted=(False, True))


def test_a_probability_of_any_size_against_its_logarithm(device, backend):
    logs = torch.linspace(-103, 88, 20000, device=device)
    probabilities = (logs + 0.3 * Draw(0, device).normal(20000).clamp(-1, 1)).exp()
    of_target = probabilities.clone().requires_grad_()
    vc.kl_div(logs, of_target, reduction="sum").backward()
    ratio = probabilities.double().log() - logs.double()
    assert_gradient(of_target.grad, 1 + ratio, 1 + ratio.abs())


def test_a_distribution_is_exactly_0_from_itself(device, backend):
    x = Draw(0, device).normal(9, 1001) * 30
    assert vc.kl_div(x.softmax(-1), x.softmax(-1), log_input=False).item() == 0
    assert vc.kl_div(x.log_softmax(-1), x.log_softmax(-1), log_target=True).item() == 0


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_zeros_infinities_nan_and_subnormals(device, backend, form):
    logs, plain = [-INF, -80.0, -1.0, 0.0, NAN], [0.0, 1e-42, 1e-30, 0.5, 1.0, -0.5, NAN]
    values = [
        torch.tensor(logs if form[name] else plain, device=device) for name in ("log_input", "log_target")
    ]
    input, target = torch.cartesian_prod(*values).T.contiguous()
    assert_value(
        vc.kl_div(input, target, reduction="none", **form),
        reference(exact(input), exact(target), "none", **form),
    )
    for x, t in zip(input, target, strict=True):
        assert_value(vc.kl_div(x, t, **form), reference(exact(x), exact(t), "sum", **form))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_a_target_of_0_contributes_nothing_even_where_the_input_is_0(device, backend, form):
    probabilities = torch.tensor([[0, 0.5, 0.5], [0, 0, 1]], device=device)
    input, target = (
        (x.log() if log else x.clone()).requires_grad_()
        for x, log in zip(probabilities, form.values(), strict=True)
    )
    value = vc.kl_div(input, target, reduction="sum", **form)
    value.backward()
    assert value.item() == pytest.approx(math.log(2))
    assert input.grad.tolist() == pytest.approx([0, 0, -1 if form["log_input"] else -2])
    assert target.grad.tolist() == pytest.approx([0, 0, 1 + math.log(2)])


def test_a_target_that_underflows_does_not_hide_an_input_of_0(device, backend):
    input = torch.tensor([-INF, NAN, -INF], device=device)
    target = torch.tensor([-200, -200, -1e9], device=device)
    assert_value(
        vc.kl_div(input, target, log_target=True, reduction="none"), input.new_tensor([INF, NAN, 0]).double()
    )


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize(
    "shapes", [((5, 9), (9,)), ((1, 9), (5, 9)), ((5, 1), (3, 1, 9)), ((), (4,)), ((), ())], ids=str
)
def test_unsplit_inputs_broadcast_as_in_torch(device, backend, reduction, shapes):
    draw = Draw(0, device)
    ours = [draw.normal(*shape).sigmoid().requires_grad_() for shape in shapes]
    theirs = [exact(x) for x in ours]
    value, expected = vc.kl_div(*ours, reduction=reduction), F.kl_div(*theirs, reduction=reduction)
    upstream = draw.normal(*value.shape)
    value.backward(upstream), expected.backward(upstream.double())
    for actual, wanted in [(value, expected), (ours[0].grad, theirs[0].grad), (ours[1].grad, theirs[1].grad)]:
        torch.testing.assert_close(actual, wanted.float())
    for _ in range(2):
        assert torch.equal(vc.kl_div(*(x.detach() for x in ours), reduction=reduction), value)


@on_ranks(1, 2, 3, 4, 8)
def test_padding_is_never_read(device):
    draw, world, size = Draw(0, device), dist.group.WORLD, 13
    whole = distributions(draw, (4, size), True, False, DTYPES[:1] * 2)
    leaves = [exact(F.pad(x, (0, 24 - size))) for x in whole]
    for reduction in REDUCTIONS:
        shards = [vc.shard(F.pad(x, (0, 24 - size), value=NAN), 1, world).requires_grad_() for x in whole]
        value = vc.kl_div(*shards, reduction=reduction, sharding=vc.Sharding(vocab=world, vocab_size=size))
        expected = reference(*(x[:, :size] for x in leaves), reduction, True, False)
        gradients = torch.autograd.grad(expected.sum(), leaves)
        value.sum().backward()
        assert_value(
            value, vc.shard(F.pad(expected, (0, 24 - size)), 1, world) if reduction == "none" else expected, 4
        )
        for shard, gradient in zip(shards, gradients, strict=True):
            torch.testing.assert_close(shard.grad, vc.shard(gradient, 1, world).float())


def test_a_broadcast_16_bit_gradient_is_rounded_once(device, backend):
    input = torch.full((1, 100), -10.8, dtype=torch.float16, device=device, requires_grad=True)
    (vc.kl_div(input, torch.full((1024, 1), 2e-5, device=device), reduction="sum") / 1024).backward()
    expected = torch.full_like(input, -2e-5, dtype=torch.float64)
    assert_gradient(input.grad, expected, expected)


def test_unsplit_inputs_may_be_padded_differently(device, backend):
    input, target = distributions(Draw(0, device), (4, 13), True, False, DTYPES[:1] * 2)
    padded = F.pad(input, (0, 3), value=NAN), F.pad(target, (0, 7), value=NAN)
    assert_value(
        vc.kl_div(*padded, sharding=vc.Sharding(vocab_size=13)),
        reference(exact(input), exact(target), "batchmean", True, False),
    )


@on_ranks(4)
def test_each_group_costs_one_all_reduce_and_backward_none(device):
    for batch, vocab in meshes():
        x = torch.rand(3, 5, device=device, requires_grad=True)
        sharding = vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum", vocab_size=5 * vocab.size())
        with counting_collectives() as calls:
            vc.kl_div(x, x, sharding=sharding).backward()
            unpadded = dataclasses.replace(sharding, vocab_size=None)
            vc.kl_div(x, x, sharding=unpadded, reduction="none").sum().backward()
        assert [name for name, _ in calls] == ["total"] * ((batch.size() > 1) + (vocab.size() > 1))


@pytest.mark.parametrize("form", FORMS, ids=str)
def test_float64_is_computed_in_float64(device, form):
    draw = Draw(0, device)
    inputs = [exact(draw.normal(3, 5).sigmoid()) for _ in range(2)]
    for reduction in REDUCTIONS:
        torch.testing.assert_close(
            vc.kl_div(*inputs, reduction=reduction, **form),
            reference(*inputs, reduction, **form),
            rtol=1e-12,
            atol=1e-15,
        )
        assert torch.autograd.gradcheck(lambda *x, r=reduction: vc.kl_div(*x, reduction=r, **form), inputs)
    assert vc.kl_div(inputs[0].bfloat16(), inputs[1], **form).dtype == torch.float64
