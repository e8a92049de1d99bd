"""Which device torch is asked for under script mode's mapping. No GPU is needed to see that."""

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from vcollect.virtual._one_gpu import OneGpu


class Asked(TorchFunctionMode):
    """Stands where torch would, and answers a call with the devices among its arguments."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.device:
            return func(*args, **(kwargs or {}))
        given = [*args, *(kwargs or {}).values()]
        return [str(each) for each in given if type(each) in (int, str, torch.device)]


X = torch.ones(1)
THIRD = torch.device("cuda:3")


@pytest.mark.parametrize(
    ("call", "asked"),
    [
        (lambda: X.to("cuda:3"), "cuda:1"),
        (lambda: X.to(THIRD, torch.float16), "cuda:1"),
        (lambda: X.to(3, non_blocking=True), "1"),
        (lambda: X.to(device="cuda:3"), "cuda:1"),
        (lambda: X.cuda(3), "1"),
        (lambda: X.cuda(device=THIRD), "cuda:1"),
        (lambda: torch.zeros((2,), device="cuda:3"), "cuda:1"),
        (lambda: torch.tensor([2.0], device=THIRD), "cuda:1"),
        (lambda: X.new_ones((2,), device=3), "1"),
        (lambda: torch.empty_like(X, device=torch.device("cuda", 3)), "cuda:1"),
        (lambda: X.to("cuda"), "cuda"),
        (lambda: X.to("cpu"), "cpu"),
        (lambda: X.to("meta:3"), "meta:3"),
        (lambda: X.add(3), "3"),
    ],
)
def test_tensor_functions_ask_for_the_one_gpu(call, asked):
    with Asked(), OneGpu(1):
        result = call()
    assert result == [asked]


def test_a_device_object_equals_the_device_of_its_tensors():
    with OneGpu(0):
        devices = [torch.device("cuda:3"), torch.device("cuda", 2), torch.device(type="cuda", index=1)]
        plain = torch.device("cuda")
    assert devices == [torch.device("cuda:0")] * 3
    assert plain.index is None


def test_functions_that_take_an_index_get_that_of_the_one_gpu(monkeypatch):
    selected = []
    monkeypatch.setattr(torch._C, "_cuda_setDevice", selected.append, raising=False)
    monkeypatch.setattr(torch._C, "_accelerator_setDeviceIndex", selected.append)
    with OneGpu(0).elsewhere():
        for device in (3, "cuda:3", THIRD, -1):
            torch.cuda.set_device(device)
        torch.accelerator.set_device_index(3)
        assert torch.cuda.device(3).idx == 0
        assert torch.nn.parallel.distributed._get_device_index(3, True) == 0
    assert selected == [0] * 4
    assert torch.cuda.device(3).idx == 3


def test_code_that_runs_in_backward_is_redirected_too():
    seen = []

    def layer(x):
        seen.append(torch.device("cuda:3").index)
        return x * x

    x = torch.ones((), requires_grad=True)
    with OneGpu(0) as gpu, gpu.elsewhere():
        checkpoint(layer, x, use_reentrant=True).backward()
    assert (seen, x.grad) == ([0, 0], 2)


def test_a_default_device_can_be_set_and_unset_inside():
    with OneGpu(0):
        torch.set_default_device("meta")
        inside = torch.ones(1).device.type, torch.device("cuda:3").index
    torch.set_default_device(None)
    assert inside == ("meta", 0)
    assert (torch.ones(1).device.type, torch.device("cuda:3").index) == ("cpu", 3)


def test_attention_leaves_its_fast_path(monkeypatch):
    fast_calls, x = [], torch.ones(1, 2, 4)
    monkeypatch.setattr(torch, "_native_multi_head_attention", lambda *_: fast_calls.append(1))
    attention = torch.nn.MultiheadAttention(4, 2, batch_first=True).eval().requires_grad_(False)
    with OneGpu(0):
        attention(x, x, x)
    assert fast_calls == []
    attention(x, x, x)
    assert fast_calls == [1]
