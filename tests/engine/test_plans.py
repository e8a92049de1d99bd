"""A plan is made once, serves only the calls that it is right for, and keeps nothing alive."""

import gc
import importlib
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, assert_value
from torch.fx.experimental.proxy_tensor import make_fx

import vcollect as vc
from vcollect._backend import native, plans
from vcollect._ops import arguments

pytestmark = pytest.mark.usefixtures("native_only")

CALLS = {
    "logsumexp": lambda x, group: vc.logsumexp(x, (1,), group=group),
    "log_softmax": lambda x, group: vc.log_softmax(x, 1, group=group),
    "kl_div": lambda x, group: vc.kl_div(x, x.sigmoid(), sharding=vc.Sharding(vocab=group)),
    "jsd": lambda x, group: vc.jsd_with_logits(x, x.flip(0), sharding=vc.Sharding(vocab=group)),
    "cross_entropy": lambda x, group: vc.cross_entropy(x, labels_of(x), sharding=vc.Sharding(vocab=group)),
    "picks": lambda x, group: (
        vc.logit_stats(x, labels_of(x).expand(3, 3), sharding=vc.Sharding(vocab=group)).logprob
    ),
    "linear": lambda x, group: vc.linear_cross_entropy(
        x, x.detach(), labels_of(x), sharding=vc.Sharding(vocab=group)
    ),
    "merge_states": lambda x, group: vc.all_merge_states(x, x[:, 0], group)[0],
}


def labels_of(x):
    return torch.arange(len(x), device=x.device)


def forbid_planning(monkeypatch):
    monkeypatch.setattr(native, "plan", lambda *_: pytest.fail("a pass was planned again"))
    monkeypatch.setattr(arguments, "tensor", lambda *_: pytest.fail("an argument was checked again"))


@pytest.mark.ranks(1, 2)
@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_repeated_call_is_neither_checked_nor_planned(device, monkeypatch, call):
    def with_gradient():
        x = Draw(dist.get_rank(), device).normal(3, 40).requires_grad_()
        value = call(x, dist.group.WORLD)
        return value, torch.autograd.grad(value, x, torch.ones_like(value))

    first = with_gradient()
    dist.barrier()
    forbid_planning(monkeypatch)
    torch.testing.assert_close(with_gradient(), first, rtol=0, atol=0)


def test_a_new_denominator_needs_no_new_plan(device, monkeypatch):
    x = Draw(0, device).normal(3, 40)
    total = F.cross_entropy(x.double(), labels_of(x), reduction="sum")
    vc.cross_entropy(x, labels_of(x), denominator=2)
    with monkeypatch.context() as patch:
        forbid_planning(patch)
        for denominator in (3, 4.5, 10**9):
            assert_value(vc.cross_entropy(x, labels_of(x), denominator=denominator), total / denominator)
    for denominator in (-1, float("inf"), 1e39, True):
        with pytest.raises((TypeError, ValueError), match="denominator is"):
            vc.cross_entropy(x, labels_of(x), denominator=denominator)


def test_tensors_of_one_shape_at_every_alignment(device):
    memory = Draw(0, device).normal(2, 40 * 64 + 16).bfloat16()
    for first, second in [(0, 0), *zip(range(16), range(0, 48, 3), strict=True)]:
        student, teacher = (
            row[start % 16 :][: 40 * 64].view(40, 64)
            for row, start in zip(memory, (first, second), strict=True)
        )
        log_q, log_p = student.double().log_softmax(1), teacher.double().log_softmax(1)
        assert_value(vc.kl_div_with_logits(student, teacher), (log_p.exp() * (log_p - log_q)).sum(1).mean())


def test_an_equal_option_of_another_type_is_still_refused():
    x = torch.zeros(2, 3)
    for valid, invalid in [(1, 1.0), (1, True), ((1,), (1.0,)), ((0, 1), (0, True))]:
        vc.logsumexp(x, valid)
        with pytest.raises(TypeError, match="dim is"):
            vc.logsumexp(x, invalid)


def test_a_plan_follows_the_grad_mode_and_the_default_dtype():
    x, whole_numbers = torch.zeros(2, 3, requires_grad=True), torch.ones(2, 3, dtype=torch.int64)
    with torch.no_grad():
        assert not vc.logsumexp(x, 1).requires_grad
    assert vc.logsumexp(x, 1).requires_grad
    assert vc.logsumexp(whole_numbers, 1).dtype is torch.float32
    torch.set_default_dtype(torch.bfloat16)
    try:
        assert vc.logsumexp(whole_numbers, 1).dtype is torch.bfloat16
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.ranks(2)
def test_a_call_that_warns_does_so_every_time():
    x, sharding = torch.zeros(2, 3), vc.Sharding(vocab=dist.group.WORLD, grad_sync="mean")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        vc.cross_entropy(x, labels_of(x), sharding=sharding)
    assert all(warning.category is vc.ShardingWarning for warning in caught)
    with pytest.raises(vc.ShardingWarning, match="is ignored"):
        vc.cross_entropy(x, labels_of(x), sharding=sharding)


def test_the_number_of_plans_is_bounded(monkeypatch):
    plans.forget()
    monkeypatch.setattr(plans, "CAPACITY", 5)
    for width in (*range(1, 20), 1):
        x = Draw(width).normal(2, width)
        assert_value(vc.logsumexp(x, 1), x.double().logsumexp(1))
    assert len(plans._plans) == 5


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_a_plan_keeps_no_tensor_and_no_group(call):
    def on_rank():
        x, group = torch.rand(3, 4, requires_grad=True), dist.new_group([0, 1])
        call(x, group).sum().backward()
        return weakref.ref(x), weakref.ref(group)

    plans.forget()
    references = [reference for pair in vc.virtual.run(on_rank, 2) for reference in pair]
    gc.collect()
    assert plans._plans
    assert [reference() for reference in references] == [None] * 4


def test_a_denominator_that_rounds_to_0_is_named():
    with pytest.raises(ValueError, match=r"denominator is 0\.0 while rows count"):
        vc.cross_entropy(torch.zeros(2, 3), torch.arange(2), denominator=1e-50)


def test_numpy_denominators_and_lists_of_dimensions_share_a_plan(monkeypatch):
    x = Draw(0).normal(3, 40)
    total, rows = vc.cross_entropy(x, labels_of(x), denominator=1), vc.logsumexp(x, (1,))
    forbid_planning(monkeypatch)
    for denominator in (np.int64(3), np.float16(4)):
        assert vc.cross_entropy(x, labels_of(x), denominator=denominator) == total / float(denominator)
    assert torch.equal(vc.logsumexp(x, [1]), rows)


def test_a_plan_that_is_made_while_another_thread_compiles_still_finds_bad_labels(monkeypatch):
    importlib.import_module("torch._dynamo")  # as that thread would have
    plans.forget()
    x = torch.zeros(2, 3)
    with monkeypatch.context() as patch:
        patch.setattr(torch.compiler, "is_compiling", lambda: True)  # as some releases show it
        vc.cross_entropy(x, torch.tensor([0, 1]))
    with pytest.raises(ValueError, match="target is 9"):
        vc.cross_entropy(x, torch.tensor([0, 9]))


def test_a_plan_of_a_fused_loss_follows_autocast():
    hidden, weight = Draw(0).normal(2, 6, 64)
    for dtype in (torch.float32, torch.bfloat16, torch.float32):
        with torch.autocast("cpu", enabled=dtype is torch.bfloat16):
            value, logits = (
                vc.linear_cross_entropy(hidden, weight, labels_of(hidden)),
                F.linear(hidden, weight),
            )
        assert logits.dtype is dtype
        assert_value(value, F.cross_entropy(logits.double(), labels_of(hidden)))


def test_options_at_the_edge_of_their_types():
    x, other = Draw(0).normal(2, 3, 9).unbind()
    labels, total = torch.arange(3), F.cross_entropy(x.double(), torch.arange(3), reduction="sum")
    assert vc.cross_entropy(x, labels, denominator=3.402e38).item() == pytest.approx(
        total.item() / 3.402e38, rel=1e-5, abs=0
    )
    assert_value(vc.cross_entropy(x, labels, ignore_index=2**63), total / 3)
    nearly_1 = np.longdouble(1) - np.longdouble(1e-18)
    assert vc.jsd_with_logits(x, other, beta=nearly_1) == vc.kl_div_with_logits(x, other, reverse=True)


@pytest.mark.parametrize("has_guards", [True, False])
def test_the_quick_look_at_a_plan_misses_nothing_that_its_key_tells(device, monkeypatch, has_guards):
    if not has_guards:
        monkeypatch.setattr(plans, "_TensorGuards", None)
    plans.forget()
    memory = Draw(0, device).normal(2**19 + 1)  # large enough to be mapped at a high address
    x = memory[:-1].view(2**10, 2**9)
    others = [
        memory[1:].view(x.shape),
        x.T.contiguous().T,
        x.half(),
        x._neg_view(),
        x.clone().requires_grad_(),
    ]
    for other in others:
        for _ in range(3):
            vc.logsumexp(x, 1)
        value = vc.logsumexp(other, 1)
        assert_value(value, other.double().logsumexp(1))
        assert value.requires_grad == other.requires_grad
    for _ in range(3):
        vc.logsumexp(x, 1)
    assert "run_reduction" in make_fx(lambda x: vc.logsumexp(x, 1))(x).code
    memory.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        vc.logsumexp(x, 1)
