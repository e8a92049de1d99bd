"""The kit passes correct code, and catches planted bugs and names them."""

import re
import threading

import pytest
import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import DTYPES, INF, NAN, Draw
from real_ranks import ROOT
from sharded_programs import X, by_columns, failure, logsumexp, total, world
from torch.utils.checkpoint import CheckpointFunction

import vcollect as vc
from vcollect.testing import assert_matches_single_device


class ScaledGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        ctx.factor = factor
        return x.clone()

    @staticmethod
    def backward(ctx, upstream):
        return upstream * ctx.factor, None


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_our_reductions_pass(device, dtype):
    assert_matches_single_device(
        lambda x: (logsumexp(x), vc.log_softmax(x, 1, group=world())),
        lambda x: (x.logsumexp(1), x.log_softmax(1)),
        [(X * 3 + 1000).to(device, dtype)],
        dims=[-1],
        out_dim=(None, -1),
    )


def test_our_losses_pass_split_by_columns(device):
    def sharded(s, t, labels, columns, smoothing):
        sharding = by_columns(columns)
        return (
            vc.cross_entropy(s, labels, label_smoothing=smoothing, sharding=sharding),
            vc.kl_div_with_logits(s, t, reduction="none", sharding=sharding),
            vc.kl_div_with_logits(s, s, sharding=sharding),
        )

    def reference(s, t, labels, _, smoothing):
        loss = F.cross_entropy(s, labels, label_smoothing=smoothing)
        return loss, references.kl(s, t), references.kl(s, s).mean()

    draw, labels = Draw(1, device), torch.tensor([0, 10, -100, 4], device=device)
    inputs = [draw.normal(4, 11), draw.normal(4, 11), labels, torch.arange(11), 0.1]
    assert_matches_single_device(sharded, reference, inputs, dims=[1, 1, None, 0, None])


def test_a_split_batch_with_a_replicated_weight_passes(device):
    def sharded(x, weight, labels):
        sharding = vc.Sharding(batch=world(), grad_sync="sum")
        return vc.cross_entropy(x @ vc.replicate(weight, world()), labels, sharding=sharding)

    draw = Draw(2, device)
    inputs = [draw.normal(3, 4), draw.normal(4, 6), torch.tensor([5, -100, 0], device=device)]
    assert_matches_single_device(
        sharded, lambda x, w, y: F.cross_entropy(x @ w, y), inputs, dims=[0, None, 0]
    )


def test_each_split_is_tried_once_on_copies_of_the_inputs():
    seen, x = [], torch.arange(12)

    def sharded(x):
        seen.append(len(x))
        return x.mul_(2)

    assert_matches_single_device(sharded, lambda x: x.mul_(2), [x], dims=[0], out_dim=0, world_sizes=(1, 3))
    assert seen == [12, 4, 4, 4, 2, 4, 6, 0, 6, 6]
    assert x.tolist() == list(range(12))


def test_a_mean_of_means():
    message = failure(lambda x: total(x.mean(1)) / world().size(), lambda x: x.mean(1))
    assert message.startswith("on 2 ranks, split unevenly into sizes [4, 8]: the result differs")
    assert "likely cause: a mean of means" in message


def test_the_manual_shows_a_real_failure():
    x = torch.arange(24.0).view(2, 12)
    message = failure(lambda x: total(x.mean(1)) / world().size(), lambda x: x.mean(1), x)
    assert f"```\nAssertionError: {message}\n```" in (ROOT / "docs" / "testing.md").read_text()


@pytest.mark.parametrize("size", [1, 1e-9])
@pytest.mark.parametrize(("factor", "words"), [(4, "4× the reference: the world size"), (1 / 4, "1/4 of")])
def test_a_gradient_scaled_by_the_world_size(factor, words, size):
    message = failure(
        lambda x: ScaledGradient.apply(logsumexp(x), factor) * size,
        lambda x: x.logsumexp(1) * size,
        world_sizes=[4],
    )
    assert "the gradient of input 0 differs from the reference on ranks 0, 1, 2, 3" in message
    assert f"likely cause: the gradient is {words}" in message


@pytest.mark.parametrize("offset", [100, -200])
def test_a_missing_max_shift(offset):
    message = failure(lambda x: total(x.exp().sum(1)).log(), lambda x: x.logsumexp(1), X + offset)
    assert "likely cause: a missing max shift" in message


def test_a_missing_max_shift_does_not_show_on_small_logits():
    assert_matches_single_device(
        lambda x: total(x.exp().sum(1)).log(), lambda x: x.logsumexp(1), [X], dims=[1], world_sizes=[2]
    )


def test_a_sum_that_nearly_cancels_needs_atol():
    functions = (lambda x: total(x.sum(1)), lambda x: x.sum(1))
    x = torch.tensor([[4096, 1e-4, -4096, 1e-4]])
    assert "the result differs" in failure(*functions, x, world_sizes=[2])
    assert_matches_single_device(*functions, [x], dims=[1], world_sizes=[2], atol=1e-3)


def test_a_collective_that_all_ranks_skip():
    assert "likely cause: a skipped collective" in failure(lambda x: x.sum(1), lambda x: x.sum(1))
    assert "a skipped collective" in failure(lambda x: x.softmax(1), lambda x: x.softmax(1), out_dim=1)


@pytest.mark.parametrize("size", [3e-3, 1e-5])
def test_a_skipped_collective_on_small_values(size):
    def own(x):
        return x.square().sum() / X.numel()

    def reference(x):
        return x.square().mean()

    assert "likely cause: a skipped collective" in failure(own, reference, X * size, dims=[0])
    assert_matches_single_device(lambda x: total(own(x)), reference, [X * size], dims=[0])


def test_small_values_may_cancel_to_zero_or_round_to_the_steps_of_fp16():
    with torch.no_grad():
        inputs = [torch.cat([X, -X], 1)]
        assert_matches_single_device(lambda x: total(x.sum(1)), lambda x: x.sum(1), inputs, dims=[1])
        assert_matches_single_device(lambda x: x / 2**22, lambda x: x / 2**22, [X.half()], dims=[None])


def test_a_reentrant_checkpoint():
    def sharded(x):  # what `checkpoint(..., use_reentrant=True)` calls, after seconds of importing dynamo
        return CheckpointFunction.apply(logsumexp, True, x)

    assert_matches_single_device(sharded, lambda x: x.logsumexp(1), [X], dims=[1])
    message = failure(lambda x: ScaledGradient.apply(sharded(x), world().size()), lambda x: x.logsumexp(1))
    assert "the gradient is 2× the reference" in message


def test_every_call_has_its_own_copy_of_other_inputs():
    def scale(x, factors):
        return x * factors.pop()

    factors = [2]
    assert_matches_single_device(scale, scale, [X, factors], dims=[1, None], out_dim=1)
    assert factors == [2]
    with pytest.raises(TypeError, match="input 1 is lock, which cannot be deep-copied"):
        assert_matches_single_device(scale, scale, [X, threading.Lock()], dims=[1, None])


def test_a_module_as_an_input():
    def apply(x, module):
        return module(x)

    inputs, options = [X, torch.nn.Linear(12, 3)], {"dims": [0, None], "out_dim": 0}
    with pytest.raises(RuntimeError) as caught:
        assert_matches_single_device(apply, apply, inputs, **options)
    assert "in float64" in caught.value.__notes__[0]
    assert_matches_single_device(apply, lambda x, module: module.double()(x), inputs, **options)
    assert inputs[1].weight.dtype == torch.float32
    assert inputs[1].weight.grad is None


def test_the_gradients_of_a_modules_parameters_are_not_compared():
    assert_matches_single_device(
        lambda x, module: module.requires_grad_(False)(x),
        lambda x, module: module.double()(x),
        [X, torch.nn.Linear(12, 3)],
        dims=[None, None],
        world_sizes=[1],
    )


def test_a_collective_that_an_empty_rank_skips():
    message = failure(lambda x: total(x.sum(1)) if x.numel() else x.sum(1), lambda x: x.sum(1))
    assert "with an empty shard into sizes [0, 12]: Deadlock" in message
    assert "likely cause: a rank skips a collective" in message


def test_an_empty_shard_that_raises_or_gives_nan():
    message = failure(lambda x: vc.unshard(x.amax(1, True), 1, world()).amax(1), lambda x: x.amax(1))
    assert re.search("IndexError.*does not allow for an empty shard", message, re.DOTALL)
    message = failure(lambda x: total(x.mean(1) * x.shape[1]), lambda x: x.sum(1))
    assert "likely cause: an empty shard gives NaN" in message


def test_a_start_that_assumes_equal_shards():
    def sharded(x):
        return x + torch.arange(x.shape[1]) + dist.get_rank() * 12 // world().size()

    message = failure(sharded, lambda x: x + torch.arange(12), out_dim=1)
    assert "likely cause: the even split passes" in message


def test_a_missing_replicate():
    message = failure(torch.mul, torch.mul, X, X[:, :1], dims=[1, None], out_dim=1)
    assert re.search("gradient of input 1.*only its own part.*vc.replicate", message, re.DOTALL)
    message = failure(lambda x: x - logsumexp(x)[:, None], lambda x: x.log_softmax(1), out_dim=1)
    assert "needs vc.replicate" in message


def test_gradients_are_checked_unless_the_caller_opts_out():
    def sharded(x, y):
        return x * y.detach()

    options = {"dims": [1, 1], "out_dim": 1}
    assert "no gradient arrives" in failure(sharded, torch.mul, X, X, **options)
    assert_matches_single_device(sharded, torch.mul, [X.clone().requires_grad_(), X], **options)
    with torch.no_grad():
        assert_matches_single_device(sharded, torch.mul, [X, X], **options)


def test_the_worst_element_is_located_even_beside_a_mask():
    def sharded(x):
        if dist.get_rank() == 1:
            x[0, 0] += 0.25
            x[3, 2] += 0.5
        return x, x

    x = torch.ones(5, 12)
    x[4, 4] = -1e9
    options = {"out_dim": 1, "world_sizes": [2]}
    message = failure(sharded, lambda x: (x, x), x, **options)
    assert "result 0 differs from the reference on rank 1\n" in message
    assert "worst: rank 1 at [3, 2] of its shard, [3, 8] of the whole: 1.5, expected 1\n" in message
    assert "2 of 30 elements" in message
    assert_matches_single_device(
        lambda x: x + 0.01, lambda x: x, [torch.ones(4)], dims=[None], rtol=0, atol=0.02
    )


def test_nan_and_infinities_have_to_match():
    x = X.clone()
    x[0], x[1, 9], x[2, 3] = -INF, NAN, -INF
    assert_matches_single_device(logsumexp, lambda x: x.logsumexp(1), [x], dims=[1])
    hides_nan = failure(lambda x: logsumexp(x).nan_to_num(0, INF, -INF), lambda x: x.logsumexp(1), x)
    assert "at [1]: 0, expected nan" in hides_nan
    assert "expected -inf" in failure(lambda x: logsumexp(x).clamp(min=-1e30), lambda x: x.logsumexp(1), x)


def test_integer_results_are_exact():
    x = torch.full((2, 4), 2**58)
    assert_matches_single_device(lambda x: total(x.sum(1)), lambda x: x.sum(1), [x], dims=[1])
    message = failure(lambda x: total(x.sum(1)) + 1, lambda x: x.sum(1), x)
    assert f"{2**60 + 1}, expected {2**60}" in message


@pytest.mark.parametrize(
    ("dtype", "rtol"),
    [(torch.float64, 1e-9), (torch.float32, 1e-5), (torch.float16, 2e-3), (torch.bfloat16, 1.6e-2)],
)
def test_the_default_tolerances(dtype, rtol):
    def tolerances(*values):
        message = failure(torch.neg, torch.clone, torch.tensor(values, dtype=dtype), dims=[None])
        return [float(x) for x in re.search(r"rtol=(\S+) and atol=(\S+)", message).groups()]

    assert tolerances(2, 8, -3e4) == pytest.approx([rtol, 8 * rtol])
    for small in (2**-8, 2**-14):
        atol = max(rtol * small, min(rtol, 1e-5, 0.01 * small))
        assert tolerances(small) == pytest.approx([rtol, atol], rel=1e-2)


def test_a_reference_near_zero_needs_atol():
    tiny = X * 1e-14
    with torch.no_grad():
        assert_matches_single_device(torch.neg, torch.clone, [tiny], dims=[None])
        assert "differs" in failure(torch.neg, torch.clone, tiny, dims=[None], atol=1e-20)


def test_each_rank_has_its_own_copy_of_the_same_upstream_gradient():
    seen = []

    def double(upstream):
        seen.append(upstream.clone())
        return upstream.mul_(2)

    def sharded(x):
        y = logsumexp(x / 2 + x.detach() / 2)
        y.register_hook(double)
        return y

    assert_matches_single_device(sharded, lambda x: x.logsumexp(1), [X], dims=[1], world_sizes=[3])
    assert len(seen) == 9
    assert all(upstream.equal(seen[0]) for upstream in seen)


def test_a_tensor_in_a_closure_collects_gradients_and_must_be_a_leaf():
    leaf = torch.ones(1, requires_grad=True)
    assert_matches_single_device(lambda x: x * leaf, lambda x: x * leaf, [X], dims=[None])
    assert leaf.grad is not None
    inner = leaf.exp()
    assert "a second time" in failure(lambda x: x * inner, lambda x: x * inner, dims=[None])


def test_results_of_the_wrong_shape_or_number():
    assert "shapes [5, 6], [5, 6], and the reference [5, 12]: pass out_dim" in failure(torch.neg, torch.neg)
    assert "do not join along 0" in failure(torch.neg, torch.neg, out_dim=0)
    assert "rank 0 has 2 results" in failure(lambda x: (x, x), torch.neg)
    assert "sharded_fn returned float" in failure(lambda x: 1.0, torch.neg)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"inputs": X}, TypeError, "inputs is Tensor"),
        ({"inputs": [2.0]}, TypeError, "input 0 is float"),
        ({"inputs": [X * 1j]}, TypeError, "expected a real dtype"),
        ({"dims": [0, 1]}, ValueError, "dims has 2 entries"),
        ({"dims": [2]}, ValueError, r"dims\[0\] is 2"),
        ({"out_dim": 2}, ValueError, "out_dim is 2"),
        ({"out_dim": [0, 0]}, ValueError, "out_dim has 2 entries"),
        ({"world_sizes": ()}, ValueError, "world_sizes is"),
        ({"rtol": -1}, ValueError, "rtol is -1"),
        ({"reference_fn": lambda x: None}, TypeError, "reference_fn returned NoneType"),
    ],
)
def test_bad_arguments_are_named(change, error, words):
    arguments = {"sharded_fn": torch.neg, "reference_fn": torch.neg, "inputs": [X], "dims": [0]}
    with pytest.raises(error, match=words):
        assert_matches_single_device(**arguments | change)
