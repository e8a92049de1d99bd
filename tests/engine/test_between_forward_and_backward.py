"""What a program may do between a loss and its backward, and what the loss keeps alive meanwhile."""

import gc

import pytest
import torch
import torch.nn.functional as F
from every_operation import assert_close, for_every_operation, upstream_for, with_gradients
from harness import Draw, assert_value
from torch.utils.checkpoint import checkpoint

import vcollect as vc
from vcollect._backend import plans
from vcollect._ops.losses import function

MASKED = {
    "kl": vc.kl_div_with_logits,
    "jsd": vc.jsd_with_logits,
    "linear": lambda x, other, **options: vc.linear_kl_div(
        x, x.detach(), other, other, reduction="none", **options
    ),
}


def gradient(value, x):
    return torch.autograd.grad(value.sum(), x)[0]


@pytest.mark.parametrize("loss", MASKED.values(), ids=MASKED)
def test_a_mask_may_be_used_again_at_once(device, backend, loss):
    x, other = Draw(0, device).normal(2, 4, 9).unbind()
    x, mask = x.clone().requires_grad_(), torch.tensor([True, False, True, True], device=device)
    expected, value = gradient(loss(x, other, mask=mask.clone()), x), loss(x, other, mask=mask)
    mask.logical_not_()
    assert torch.equal(gradient(value, x), expected)


@pytest.mark.parametrize("loss", MASKED.values(), ids=MASKED)
def test_any_byte_but_0_is_true_in_a_bool_mask(device, backend, loss):
    x, other = Draw(0, device).normal(2, 3, 9).unbind()
    raw = torch.tensor([255, 0, 2], dtype=torch.uint8, device=device)
    assert torch.equal(loss(x, other, mask=raw.view(torch.bool)), loss(x, other, mask=raw != 0))


def test_a_checkpoint_that_recomputes_other_logits_gets_their_gradient(device, backend):
    x, labels, scales = (
        Draw(0, device).normal(6, 50).requires_grad_(),
        torch.arange(6, device=device),
        [3.0, 1.0],
    )
    value = checkpoint(lambda x: vc.cross_entropy(x * scales.pop(), labels), x, use_reentrant=False)
    logits = (3 * x.detach().double()).requires_grad_()
    # Autograd keeps the first factor, since that is a number.
    assert_value(gradient(value, x), gradient(F.cross_entropy(logits, labels), logits))


def test_new_data_for_the_logits_may_lie_in_another_way(device, native_only):
    x, labels = Draw(0, device).normal(9, 9).requires_grad_(), torch.arange(9, device=device)
    expected, value = gradient(vc.cross_entropy(x, labels), x), vc.cross_entropy(x, labels)
    values = x.detach().clone()
    x.data = x.data.T  # at the same address
    x.data.copy_(values)
    assert_value(gradient(value, x), expected.double())


@pytest.mark.parametrize("retain_graph", [False, True])
def test_a_loss_keeps_nothing_of_its_rows_after_backward(native_only, retain_graph):
    x = torch.zeros(12345, 3, requires_grad=True)
    value = vc.cross_entropy(x, torch.zeros(12345, dtype=torch.int64))
    value.backward(retain_graph=retain_graph)
    kept = [each for each in gc.get_objects() if type(each) is torch.Tensor and each.shape == (12345, 2)]
    assert len(kept) == retain_graph


@pytest.mark.skipif(torch.__version__ < "2.12", reason="compiled autograd crashes there on any of our losses")
def test_compiled_autograd_after_an_eager_forward(native_only):
    torch._dynamo.reset()
    x, labels = Draw(0).normal(4, 9).requires_grad_(), torch.arange(4)
    value = vc.cross_entropy(x, labels)
    with torch._dynamo.compiled_autograd._enable(torch.compile(backend="aot_eager", fullgraph=True)):
        value.backward()
    torch.testing.assert_close(x.grad, gradient(F.cross_entropy(x, labels), x))


UPSTREAMS = [
    torch.clone,
    lambda x: x.flatten()[:1].reshape([1] * x.ndim).expand(x.shape),
    lambda x: torch.stack([x, x], -1)[..., 1],
    lambda x: (-x)._neg_view(),
]


@for_every_operation
def test_a_backward_that_repeats_an_earlier_one_gives_its_own_gradients(device, native_only, operation):
    for seed, lay_out in enumerate([*UPSTREAMS[:1] * 3, *UPSTREAMS, *UPSTREAMS[1:2] * 20, UPSTREAMS[0]]):
        inputs = operation.inputs(device, seed)
        results = operation(*inputs)
        upstream = [lay_out(x * (seed + 1) / 10) for x in upstream_for(results)]
        expected = operation.expected(inputs, [x.double() for x in upstream])
        assert_close(with_gradients(results, inputs, upstream), expected)


@pytest.mark.parametrize("low_addresses", [False, True])
def test_a_repeated_backward_goes_straight_to_its_kernel(device, native_only, monkeypatch, low_addresses):
    if low_addresses:  # as on the heap of some builds of Python
        monkeypatch.setattr(plans, "_BEYOND_ANY_OFFSET", 2**64)
    x, labels = Draw(0, device).normal(9, 9).requires_grad_(), torch.arange(9, device=device)

    def gradients():
        stats = vc.token_stats(x, labels)  # whose sum passes one tensor down as two upstream gradients
        return gradient(vc.cross_entropy(x, labels), x), gradient(stats.logprob + stats.entropy, x)

    plans.forget()
    expected = gradients()
    monkeypatch.setattr(function, "run_backward", lambda *_: pytest.fail("it took the general way"))
    torch.testing.assert_close(gradients(), expected, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_a_hook_may_give_the_upstream_gradient_another_dtype(device, native_only, dtype):
    x, labels = Draw(0, device).normal(9, 9).requires_grad_(), torch.arange(9, device=device)
    expected = gradient(vc.cross_entropy(x, labels), x)
    for _ in range(40):  # past the renewal of a guard
        value = vc.cross_entropy(x, labels)
        value.register_hook(lambda upstream: setattr(upstream, "data", upstream.data.to(dtype)))
        assert torch.equal(torch.autograd.grad(value, x)[0], expected)


def test_one_tensor_in_two_places_and_then_two_tensors(device, native_only):
    x, other = Draw(0, device).normal(2, 4, 16).unbind()
    expected = vc.kl_div_with_logits(x, other.clone())
    plans.forget()
    assert [vc.kl_div_with_logits(x, x) for _ in range(3)] == [0] * 3
    assert_value(vc.kl_div_with_logits(x, other.T.contiguous().T), expected.double())
