"""What reaches the GPU: how many kernels, from which threads, and for which device."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from harness import Draw, assert_value
from torch.profiler import DeviceType, ProfilerActivity, profile

import vcollect as vc
from vcollect import _backend
from vcollect._backend import driver
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda import workspace

pytestmark = [pytest.mark.gpu, pytest.mark.usefixtures("native_only")]

LOSSES = {
    "cross_entropy": lambda x, other, labels, mask: vc.cross_entropy(x, labels),
    "smoothed sum": lambda x, other, labels, mask: vc.cross_entropy(
        x, labels, label_smoothing=0.1, reduction="sum"
    ),
    "kl_div_with_logits": lambda x, other, labels, mask: vc.kl_div_with_logits(
        x, other, mask=mask, denominator=7
    ),
    "kl_div": lambda x, other, labels, mask: vc.kl_div(x, other, log_target=True),
}
SHAPES = [(1, 3), (128, 32000), (3, 200001), (2000, 60000), (70001, 9), (20000, 1024)]


def gpu_work(call):
    """What `call` returns, and the name of each kernel, copy and memset that it queues."""
    with profile(activities=[ProfilerActivity.CUDA]) as profiled:
        result = call()
        torch.cuda.synchronize()
    return result, [event.name for event in profiled.events() if event.device_type == DeviceType.CUDA]


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_an_unsplit_reduced_loss_is_one_launch_each_way(loss):
    upstream = torch.ones((), device="cuda")
    for rows, width in SHAPES:
        x, other = (torch.randn(rows, width, device="cuda", dtype=torch.bfloat16) for _ in range(2))
        labels = torch.randint(width, (rows,), device="cuda")
        arguments = x.requires_grad_(), other, labels, labels % 2 == 0
        loss(*arguments)  # a stream's first call clears its counters
        value, forward = gpu_work(lambda: loss(*arguments))
        _, backward = gpu_work(lambda: torch.autograd.grad(value, x, upstream))
        assert [name.startswith("vcollect_") for name in forward] == [True], forward
        assert [name.startswith("vcollect_") for name in backward] == [True], backward


def test_a_count_of_rows_stays_exact_past_float32():
    rows = 2**24 + 2**20 + 1  # which also takes three levels of the sum tree
    logits, labels = torch.zeros(rows, 2, device="cuda"), torch.zeros(rows, dtype=torch.int64, device="cuda")
    params = {"labels": labels, "ignore_index": -100, "vocab_start": 0, "shard_width": 2, "vocab_ranks": 1}
    params |= {"label_smoothing": 0.0, "z_loss": 0.0, "by_row_count": True, "denominator": 1.0}
    totals = _backend.run(_backend.Reduction("cross_entropy", (1,), ("totals",)), (logits,), params)["totals"]
    assert totals.tolist() == [pytest.approx(rows * 0.6931471805599453, rel=1e-6), rows, 0]


def current_context():
    context = ctypes.c_void_p()
    assert ctypes.CDLL("libcuda.so.1").cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value


def test_a_thread_with_no_context_can_launch_and_is_left_with_none():
    x = Draw(0, "cuda").normal(3, 50)
    vc.logsumexp(x, 1)

    def launch():
        before = current_context()
        return vc.logsumexp(x, 1), before, current_context()

    with ThreadPoolExecutor(1) as pool:
        value, before, after = pool.submit(launch).result()
    assert (before, after) == (None, None)
    assert_value(value, x.double().logsumexp(1))


def test_a_tensor_on_another_device_than_the_current_one(monkeypatch):
    if torch.cuda.device_count() > 1:
        device = "cuda:1"
    else:  # the one GPU plays both: another seems current until torch is asked to switch
        device, entered, enter = "cuda:0", [], torch.cuda.device.__enter__
        monkeypatch.setattr(torch.cuda.device, "__enter__", lambda self: entered.append(enter(self)))
        monkeypatch.setattr(torch_private, "cuda_device", lambda: entered.pop() or 0 if entered else 1)
    x, labels = Draw(0, device).normal(3, 70001).requires_grad_(), torch.arange(3, device=device)
    value, expected = vc.cross_entropy(x, labels), F.cross_entropy(x.double(), labels)
    assert (value.device, torch.cuda.current_device()) == (x.device, 0)
    assert_value(value, expected)
    torch.testing.assert_close(torch.autograd.grad(value, x), torch.autograd.grad(expected, x))


def test_the_very_first_call_may_be_captured_and_replayed_beside_others():
    _backend.forget()
    static, other = Draw(0, "cuda").normal(2, 300, 20001).clone()
    labels, graph = torch.arange(300, device="cuda"), torch.cuda.CUDAGraph()
    capturing, replaying = torch.cuda.Stream(), torch.cuda.Stream()
    with torch.cuda.graph(graph, stream=capturing):
        captured = vc.cross_entropy(static, labels)
    replayed, eager = [], []
    for _ in range(50):
        with torch.cuda.stream(replaying):
            graph.replay()
            replayed.append(captured.clone())
        with torch.cuda.stream(capturing):
            eager.append(vc.cross_entropy(other, labels))
    torch.cuda.synchronize()
    for values, x in ((replayed, static), (eager, other)):
        assert_value(torch.stack(values), F.cross_entropy(x.double(), labels).expand(50))


def test_the_cuda_graphs_of_torch_compile():
    torch._dynamo.reset()
    compiled = torch.compile(vc.cross_entropy, fullgraph=True, mode="reduce-overhead")
    labels = torch.arange(40, device="cuda")
    for seed in range(4):  # a warm-up, a capture, and replays
        x = Draw(seed, "cuda").normal(40, 9001).requires_grad_()
        value, expected = compiled(x, labels), F.cross_entropy(x.double(), labels)
        assert_value(value, expected)
        torch.testing.assert_close(torch.autograd.grad(value, x), torch.autograd.grad(expected, x))


def test_a_new_stream_with_an_old_handle_gets_a_workspace_of_its_own():
    cuda, x, labels = (
        ctypes.CDLL("libcuda.so.1"),
        Draw(0, "cuda").normal(300, 9001),
        torch.arange(300, device="cuda"),
    )
    expected, addresses = vc.cross_entropy(x, labels), set()
    torch.cuda.synchronize()
    for _ in range(3):
        handle = ctypes.c_void_p()
        assert cuda.cuStreamCreate(ctypes.byref(handle), 1) == 0
        with torch.cuda.stream(torch.cuda.ExternalStream(handle.value)):
            assert torch.equal(vc.cross_entropy(x, labels), expected)
            addresses.add(workspace.of_stream(0, handle.value))
        assert cuda.cuStreamDestroy_v2(handle) == 0
    assert len(addresses - {0}) == 3


def test_a_call_brings_its_own_workspace_if_the_stream_gets_none(monkeypatch):
    monkeypatch.setattr(workspace, "_addresses", {})
    monkeypatch.setattr(driver, "allocate_zeros", lambda *_: 0)
    x, labels = Draw(0, "cuda").normal(3, 70001), torch.arange(3, device="cuda")
    assert_value(vc.cross_entropy(x, labels), F.cross_entropy(x.double(), labels))
