"""The kit does not pass wrong code for want of a comparison, or because of a wide tolerance."""

import functools
import math
import warnings

import pytest
import sharded_programs
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, NAN, Draw
from sharded_programs import (
    CORRECT,
    X,
    by_columns,
    entropy,
    largest,
    logits,
    logsumexp,
    total,
    upcast,
    world,
)

import vcollect as vc

NARROW = [torch.bfloat16, torch.float16]

# Two ranks are enough to show these errors, and take three splits where the default takes ten.
passes = functools.partial(vc.testing.assert_matches_single_device, world_sizes=[2])
failure = functools.partial(sharded_programs.failure, world_sizes=[2])


def reference(x):
    return x.logsumexp(1)


def off_by_log_ranks(x):
    return logsumexp(x) - math.log(world().size())


def warning(sharded_fn, reference_fn, *inputs, dims=(1,), **options):
    with pytest.warns(vc.ToleranceWarning, match="too wide to tell.*pass the rtol") as caught:
        passes(sharded_fn, reference_fn, inputs, dims=dims, **options)
    assert [each.filename for each in caught] == [__file__]
    return str(caught[0].message)


def smoothing_lost_in_backward(x, _, labels, columns):
    loss = vc.cross_entropy(x, labels, label_smoothing=0.1, sharding=by_columns(columns))
    uniform = total(upcast(x).sum()) * 0.1 / total(torch.tensor(x.numel()))
    return loss + (uniform - uniform.detach())


LOST_SMOOTHING = CORRECT["smoothed"]._replace(sharded=smoothing_lost_in_backward)


class TestNothingToCompare:
    @pytest.fixture
    def masked(self, device):
        return X.index_fill(1, torch.tensor(3), -INF).to(device)

    def test_a_result_of_nan(self, masked):
        def naive_entropy(x):
            return -(x.softmax(1) * x.log_softmax(1)).sum(1)

        with torch.no_grad():
            message = failure(lambda x: x.new_full([5], NAN), naive_entropy, masked)
        assert message.startswith("nothing to compare: the result of reference_fn has only NaN.")

    def test_one_of_two_results_has_only_nan_and_ignored_rows(self):
        useless = torch.tensor([NAN, 0])
        message = failure(lambda x: (logsumexp(x), useless), lambda x: (reference(x), useless))
        assert "result 1 of reference_fn has only NaN and 0" in message

    def test_a_gradient_of_nan(self, masked):
        def sharded(x):
            return entropy(vc.unshard(x, 1, world()))

        def hides_nan_too_late(x):
            return -torch.where(x.isfinite(), x.softmax(1) * x.log_softmax(1), 0).sum(1)

        message = failure(sharded, hides_nan_too_late, masked)
        assert "nothing to compare: the reference's gradient of input 0 has only NaN" in message
        with torch.no_grad():
            passes(sharded, hides_nan_too_late, [masked], dims=[1])

    def test_empty_results(self):
        assert "every result of reference_fn is empty" in failure(logsumexp, reference, X[:0])
        passes(lambda x: (logsumexp(x), x[:0, :0]), lambda x: (reference(x), x[:0, :0]), [X], dims=[1])

    @pytest.mark.parametrize("size", [1, 1e-8])
    def test_a_reference_with_no_gradient(self, device, size):
        message = failure(lambda x: logsumexp(x) * size, lambda x: reference(x).detach() * size, X.to(device))
        assert "nothing to compare the gradient of input 0 with" in message

    def test_one_of_the_references_results_has_no_gradient(self):
        def both(x):
            return reference(x), x.detach().sum(1)

        message = failure(lambda x: (logsumexp(x), total(x.sum(1))), both)
        assert "result 1 of reference_fn has no gradient" in message
        passes(lambda x: (logsumexp(x), total(x.detach().sum(1))), both, [X], dims=[1])

    def test_neither_has_a_gradient(self):
        functions = (lambda x: logsumexp(x.detach()), lambda x: reference(x.detach()))
        passes(*functions, [X], dims=[1])
        assert "input 0 requires a gradient" in failure(*functions, X.clone().requires_grad_())


@pytest.mark.usefixtures("backend")
class TestSixteenBitsAreTriedInFp32:
    @pytest.mark.parametrize("offset", [100, 1000])
    @pytest.mark.parametrize("wrong", [off_by_log_ranks, lambda x: largest(x)[:, 0], reference])
    def test_an_error_beside_an_offset(self, device, offset, wrong):
        x = (Draw(1, device).normal(4, 12) + offset).bfloat16()
        with torch.no_grad():
            assert "on the same values in fp32" in failure(wrong, reference, x)

    def test_a_mean_that_counts_an_ignored_row(self, device):
        def sharded(x, labels, columns):
            return vc.cross_entropy(x, labels, denominator=64, sharding=by_columns(columns))

        labels = torch.tensor([-100, *range(63)], device=device)
        inputs = Draw(2, device).normal(64, 64).bfloat16(), labels, torch.arange(64)
        message = failure(sharded, lambda x, y, _: F.cross_entropy(x, y), *inputs, dims=[1, None, 0])
        assert "on the same values in fp32" in message

    @pytest.mark.parametrize("dtype", NARROW)
    def test_a_gradient_that_is_slightly_too_large(self, device, dtype):
        message = failure(lambda x: logsumexp(x + (x - x.detach()) * 1e-3), reference, X.to(device, dtype))
        assert "the gradient of input 0 differs" in message
        assert "rtol=0.0001 " in message


def test_a_module_among_the_inputs_is_widened_too(device):
    inputs = X.to(device, torch.bfloat16), torch.nn.Linear(12, 3).to(device, torch.bfloat16)
    options = {"dims": [0, None], "out_dim": 0}

    def in_float64(x, module):
        return module.double()(x)

    passes(lambda x, module: module(x), in_float64, inputs, **options)
    assert "in fp32" in failure(lambda x, module: module(x) * 1.002, in_float64, *inputs, **options)
    assert inputs[1].weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("dtype", "classes"),
    [(torch.bfloat16, 512), (torch.bfloat16, 32000), (torch.float32, 32000), (torch.float32, 128256)],
)
def test_a_small_term_that_backward_omits(device, backend, dtype, classes):
    with pytest.raises(AssertionError, match="the gradient of input 0 differs") as caught:
        LOST_SMOOTHING.check(logits(0, classes, dtype, device))
    assert classes == 512 or "omits or adds a small term" in str(caught.value)


@pytest.mark.parametrize(
    ("elements", "wrong", "error", "fails"),
    [(32, 17, 0.015, True), (32, 16, 0.015, False), (31, 30, 0.015, False), (32, 31, 0.005, False)],
)
def test_how_many_small_elements_have_to_be_off_and_by_how_much(elements, wrong, error, fails):
    weights = torch.tensor([1, *[1e-4] * (elements - 1)])
    errors = torch.zeros(elements)
    errors[-wrong:] = error * 1e-4
    functions = (lambda x: (x * weights + (x - x.detach()) * errors).sum(), lambda x: (x * weights).sum())
    if fails:
        assert "17 of 32 are off" in failure(*functions, torch.ones(elements), dims=[None])
    else:
        passes(*functions, [torch.ones(elements)], dims=[None])


def test_a_given_tolerance_is_the_only_one():
    x = (X + 100).bfloat16()
    passes(off_by_log_ranks, reference, [x], dims=[1], rtol=1.6e-2)
    passes(off_by_log_ranks, reference, [x], dims=[1], atol=2)
    assert "in fp32" in failure(off_by_log_ranks, reference, x, atol=1e-3)
    for option in ({"rtol": 1e-5}, {"atol": 2e-6}):
        LOST_SMOOTHING.check(logits(0, 32000, torch.float32), world_sizes=[1], **option)


class TestWhereItCannotTell:
    def test_a_result_narrower_than_the_inputs(self, device):
        x = X.to(device)

        def rounded(x):
            return logsumexp(x).bfloat16()

        assert "is torch.bfloat16, narrower than any input" in warning(rounded, reference, x)
        passes(rounded, lambda x: reference(x).bfloat16(), [x], dims=[1])
        passes(rounded, reference, [x], dims=[1], rtol=1e-2)

    @pytest.mark.parametrize("wrong", [off_by_log_ranks, lambda x: largest(reference(x)[:, None])[:, 0]])
    def test_an_offset_in_code_that_needs_16_bits(self, device, wrong):
        x = (Draw(3, device).normal(4, 1024) + 100).bfloat16()
        with torch.no_grad():
            assert "a smaller offset" in warning(lambda x: wrong(x.bfloat16()), reference, x)
            assert "differs" in failure(lambda x: wrong(x.bfloat16()), reference, x - 100)

    def test_a_huge_offset_in_fp32(self, device):
        assert "a smaller offset" in warning(off_by_log_ranks, reference, X.to(device) + 1e6)

    def test_a_small_term_in_code_that_needs_16_bits(self, device):
        program = LOST_SMOOTHING._replace(
            sharded=lambda x, *rest: LOST_SMOOTHING.sharded(x.bfloat16(), *rest)
        )
        with pytest.warns(vc.ToleranceWarning, match="in its small elements"):
            program.check(logits(0, 512, torch.bfloat16, device), world_sizes=[2])

    def test_it_warns_once_for_each_line(self):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            for _ in range(2):
                passes(lambda x: logsumexp(x).half(), reference, [X], dims=[1])
        assert [each.category for each in caught] == [vc.ToleranceWarning]


class TestOverwrittenInputs:
    @pytest.mark.parametrize("grad_mode", [True, False])
    def test_in_forward(self, device, grad_mode):
        def sharded(x):
            result = logsumexp(x.clone())
            x.data.zero_()
            return result

        with torch.set_grad_enabled(grad_mode):
            assert "rank 0 overwrites input 0" in failure(sharded, reference, X.to(device))
            passes(sharded, reference, [X.to(device)], dims=[1], allow_overwrite=True)

    def test_in_backward(self):
        def sharded(x):
            x.register_hook(lambda gradient: x.data.copy_(gradient))
            return logsumexp(x)

        assert "overwrites input 0" in failure(sharded, reference)

    def test_labels_on_one_rank(self):
        def sharded(x, labels):
            labels -= dist.get_rank()
            return logsumexp(x)

        message = failure(sharded, lambda x, _: reference(x), X, torch.arange(5), dims=[1, None])
        assert "rank 1 overwrites input 1" in message

    def test_an_input_may_be_returned_or_changed_by_both(self):
        passes(lambda x: x.mul_(2)[0], lambda x: x[0] * 2, [X], dims=[None])
        passes(lambda x: logsumexp(x.mul_(2)), lambda x: reference(x.mul_(2)), [X], dims=[1])
