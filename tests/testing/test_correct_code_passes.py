"""The kit neither fails nor warns on correct code. vcollect's warnings are errors in these tests."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import DTYPES, Draw
from sharded_programs import (
    CORRECT,
    X,
    log_softmax_by_hand,
    logits,
    logsumexp,
    total,
    upcast,
    variance_by_hand,
)
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

import vcollect as vc
from vcollect.testing import assert_matches_single_device


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
@pytest.mark.parametrize("name", CORRECT)
def test_ordinary_programs(device, name, dtype):
    program = CORRECT[name]
    masked = logits(0, 100, dtype, device, offset=100, masked=program.takes_masks)
    program.check(masked, world_sizes=[3])
    program.check(logits(1, 12, dtype, device, spread=3), world_sizes=[2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", ["smoothed", "smoothed_by_hand", "kl"])
def test_a_real_vocabulary(device, name, dtype):
    CORRECT[name].check(logits(2, 32000, dtype, device, spread=3), world_sizes=[1])


def test_rounding_in_fp32_that_16_bits_do_not_show(device):
    x = (Draw(3, device).normal(4, 64) + 100).bfloat16()
    assert_matches_single_device(variance_by_hand, lambda x: x.var(1, correction=0), [x], dims=[1])
    assert_matches_single_device(
        lambda x: log_softmax_by_hand(upcast(x) * 100).exp(),
        lambda x: (x * 100).softmax(1),
        [x],
        dims=[1],
        out_dim=1,
        world_sizes=[2],
    )


def test_small_gradients_that_are_lost_to_rounding(device):
    x = Draw(4, device).normal(4, 256) + 18
    x[:, 0] = 3
    assert_matches_single_device(
        lambda x: total(x.float().sigmoid().sum(1)), lambda x: x.sigmoid().sum(1), [x], dims=[1]
    )


def refuses_fp32(x):
    assert x.dtype == torch.bfloat16
    return logsumexp(x)


def reads_the_bits(x):
    """Finds the signs in a way that only works for 16 bits."""
    negative = x.detach().view(torch.int16)[:, : x.shape[1]] < 0
    return logsumexp(x.abs() * torch.where(negative, -1, 1))


@pytest.mark.parametrize("offset", [0, 100])
@pytest.mark.parametrize(
    "sharded",
    [
        refuses_fp32,
        reads_the_bits,
        lambda x: logsumexp(x.bfloat16()),
        lambda x: logsumexp(x).bfloat16().float(),
    ],
)
def test_code_that_needs_16_bits(device, sharded, offset):
    x = (X + offset).to(device, torch.bfloat16)
    assert_matches_single_device(sharded, lambda x: x.logsumexp(1), [x], dims=[1], world_sizes=[1, 3])


def test_one_rank_that_rounds_in_backward_leaves_no_dispatch_mode_behind(device):
    def sharded(x):
        if dist.get_rank() == 1:
            x.register_hook(lambda gradient: gradient.bfloat16().to(gradient.dtype))
        return logsumexp(x)

    x = X.to(device, torch.bfloat16)
    assert_matches_single_device(sharded, lambda x: x.logsumexp(1), [x], dims=[1], world_sizes=[3])
    assert not is_in_torch_dispatch_mode()


def test_a_reference_that_rounds_as_16_bit_code_does(device):
    x = X.to(device, torch.bfloat16)
    assert_matches_single_device(
        lambda x, w: F.linear(x, w).float().square().sum(1),
        lambda x, w: F.linear(x, w).bfloat16().double().square().sum(1),
        [x, x.flip(1)],
        dims=[None, None],
        world_sizes=[1],
    )


def test_an_integer_result_needs_no_gradient_though_its_input_requires_one():
    def sharded_argmax(x):
        return vc.unshard(x, 1, dist.group.WORLD).argmax(1)

    x = torch.randn(3, 8, generator=torch.Generator().manual_seed(0), requires_grad=True)
    assert_matches_single_device(sharded_argmax, lambda x: x.argmax(1), [x], dims=[1])
