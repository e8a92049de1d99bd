"""The fused losses' 16-bit products, where torch has none with an fp32 result."""

import pytest
import torch
import torch.nn.functional as F
from harness import Draw, exact
from test_linear import layer
from torch.utils._python_dispatch import TorchDispatchMode

import vcollect as vc
from vcollect._ops import products


class Fp32Results(TorchDispatchMode):
    """Records the size of the largest fp32 tensor that is made, and whether `out_dtype` is asked for."""

    largest, out_dtype = 0, False

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.out_dtype |= "addmm.dtype" in str(function)
        if isinstance(result, torch.Tensor) and result.dtype is torch.float32:
            self.largest = max(self.largest, result.numel())
        return result


def check(device, dtype, classes, trained):
    hidden, weight = layer(Draw(0, device), (6,), classes, 16, dtype, bias=False)
    labels = torch.arange(6, device=device)
    wide = exact(hidden), exact(weight)
    expected = torch.autograd.grad(F.cross_entropy(F.linear(*wide), labels), wide[:trained])
    leaves = [x.requires_grad_() for x in (hidden, weight)[:trained]]
    with Fp32Results() as seen:
        actual = torch.autograd.grad(vc.linear_cross_entropy(hidden, weight, labels, chunk_size=4), leaves)
    eps = torch.finfo(dtype).eps  # the gradient of the logits is rounded to `dtype`, and then the result
    torch.testing.assert_close(actual, expected, rtol=eps, atol=eps / 2, check_dtype=False)
    return seen


def test_a_frozen_weight_is_never_whole_in_fp32(native_only):
    classes = 5000
    assert check("cpu", torch.bfloat16, classes, trained=1).largest < classes * 16 / 4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_blocks_that_divide_nothing_evenly_add_up(native_only, monkeypatch, dtype):
    monkeypatch.setattr(products, "_BLOCK_ROWS", 7)
    monkeypatch.setattr(products, "_BLOCK_DEPTH", 3)
    check("cpu", dtype, 25, trained=2)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_the_wide_product_is_used_where_torch_has_it(native_only, dtype):
    assert check("cuda", dtype, 40, trained=2).out_dtype


@pytest.mark.gpu
def test_fp16_under_fp16_accumulation(native_only):
    torch.backends.cuda.matmul.allow_fp16_accumulation = True
    try:
        assert not check("cuda", torch.float16, 40, trained=2).out_dtype
    finally:
        torch.backends.cuda.matmul.allow_fp16_accumulation = False


@pytest.mark.gpu
def test_bf16_below_compute_capability_8(native_only, monkeypatch):
    check("cuda", torch.bfloat16, 40, trained=2)  # builds for the card that is really there
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (7, 5))
    assert not check("cuda", torch.bfloat16, 40, trained=2).out_dtype
