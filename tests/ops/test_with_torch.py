"""The operations among torch's other features."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from harness import Draw, meshes
from real_ranks import run_launcher
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import vcollect as vc

OPERATIONS = {
    "logsumexp of rows": lambda x: vc.logsumexp(x, 1),
    "logsumexp of columns": lambda x: vc.logsumexp(x, 0),
    "logsumexp of everything": lambda x: vc.logsumexp(x, (0, 1)),
    "kl_div": lambda x: vc.kl_div(x, x.flip(0).sigmoid()),
    "kl_div terms": lambda x: vc.kl_div(x, x.flip(0).sigmoid(), reduction="none"),
    "log_softmax": lambda x: vc.log_softmax(x, 1),
    "merge_states": lambda x: vc.merge_states(x, x[:, 0])[0],
    "kl_div_with_logits": lambda x: vc.kl_div_with_logits(x, x.flip(0), mask=labels(x) % 2),
    "jsd_with_logits": lambda x: vc.jsd_with_logits(x, x.flip(0), denominator=3),
    "cross_entropy": lambda x: vc.cross_entropy(x, labels(x), reduction="none"),
    "mean cross_entropy": lambda x: vc.cross_entropy(x, labels(x), label_smoothing=0.1),
    "token_stats": lambda x: vc.token_stats(x, labels(x)).entropy,
}


def labels(x):
    return torch.arange(len(x), device=x.device) % x.shape[-1]


@pytest.fixture(params=OPERATIONS)
def operation(request):
    return OPERATIONS[request.param]


def with_gradient(operation, x):
    x = x.detach().requires_grad_()
    value = operation(x)
    return value.detach(), torch.autograd.grad(value.square().sum(), x)[0]


def assert_same_bits(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_double_backward_raises_rather_than_giving_0(device, backend, operation):
    x = Draw(0, device).normal(4, 9).requires_grad_()
    (gradient,) = torch.autograd.grad(operation(x).sum(), x, create_graph=True)
    assert_same_bits(gradient, torch.autograd.grad(operation(x).sum(), x)[0])
    with pytest.raises(RuntimeError, match="does not support double backward"):
        (gradient.square().sum() + x.sum()).backward()


def test_a_tangent_is_not_silently_dropped(operation):
    x = Draw(0).normal(4, 9)
    operation(x)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        operation(forward_ad.make_dual(x, x))


def test_an_input_changed_before_backward_is_noticed(device):
    x = Draw(0, device).normal(4, 9).requires_grad_() * 1
    value = vc.logsumexp(x, 1)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        value.sum().backward()


def test_the_result_may_be_changed_in_place(device, backend, operation):
    x = Draw(0, device).normal(4, 9)
    assert_same_bits(
        with_gradient(lambda x: operation(x).mul_(2), x), with_gradient(lambda x: operation(x) * 2, x)
    )


def test_autocast_and_default_dtype_change_nothing(device, backend, operation):
    x = Draw(0, device).normal(4, 9)
    expected = with_gradient(operation, x)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast(device, torch.bfloat16):
            assert_same_bits(with_gradient(operation, x), expected)
    finally:
        torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(device, native_only, operation, reentrant):
    x = Draw(0, device).normal(4, 9).requires_grad_()
    checkpoint(operation, x, use_reentrant=reentrant).square().sum().backward()
    assert_same_bits(x.grad, with_gradient(operation, x)[1])


def test_a_tracer_sees_the_call(device, native_only, operation):
    x, other = Draw(0, device).normal(2, 4, 9)
    operation(x)
    assert_same_bits(make_fx(operation)(x)(other), operation(other))


def test_functionalize_sees_the_call(operation):
    x = Draw(0).normal(4, 9)
    assert_same_bits(operation(x), torch.func.functionalize(operation)(x))


def test_a_lazily_negated_view_is_read_with_its_sign(device, native_only):
    z = torch.view_as_complex(Draw(0, device).normal(4, 9, 2))
    vc.logsumexp(z.imag, 1)
    torch.testing.assert_close(vc.logsumexp(z.conj().imag, 1), (-z.imag).logsumexp(1))


def test_meta_tensors_give_shapes(operation):
    assert operation(torch.empty(4, 9, device="meta")).shape == operation(torch.ones(4, 9)).shape


def test_the_number_of_threads_changes_no_bit(native_only):
    x, y = Draw(0).normal(2, 21, 70001).sigmoid()

    def results():
        return [vc.kl_div(x, y), vc.logsumexp(x, 0), vc.logsumexp(x, 1), vc.logsumexp(x.view(-1, 21), 1)]

    expected, threads = results(), torch.get_num_threads()
    try:
        for count in (1, 3, 2):
            torch.set_num_threads(count)
            assert_same_bits(results(), expected)
    finally:
        torch.set_num_threads(threads)


def test_repeats_with_no_gradient_give_the_bits_of_a_recorded_call(device, native_only, operation):
    x = Draw(0, device).normal(5, 70001)
    expected = with_gradient(operation, x)[0]
    for _ in range(20):
        assert_same_bits(operation(x), expected)


@pytest.mark.parametrize("shape", [(3, 33001), (600, 9)], ids=["wide", "narrow"])
def test_100_repeats_give_the_same_bits_while_another_call_runs(device, native_only, operation, shape):
    """Two threads share each call's plan. On a GPU, each has its own stream."""
    inputs = Draw(0, device).normal(2, *shape)
    expected = [with_gradient(operation, x) for x in inputs]

    def repeat(x):
        if device == "cpu":
            return [with_gradient(operation, x) for _ in range(100)]
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(50_000_000)  # lets the work pile up
            return [with_gradient(operation, x) for _ in range(100)]

    torch.get_device_module(device).synchronize()
    with ThreadPoolExecutor(2) as pool:
        repeats = list(pool.map(repeat, inputs))
    torch.get_device_module(device).synchronize()
    assert_same_bits(repeats, [[once] * 100 for once in expected])


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream_and_never_wait(native_only, operation):
    x = Draw(0, "cuda").normal(5, 70001)
    expected = with_gradient(operation, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        late = torch.zeros_like(x)
        torch.cuda._sleep(50_000_000)
        late.copy_(x)
        torch.cuda.set_sync_debug_mode("error")
        try:
            actual = with_gradient(operation, late)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    torch.cuda.synchronize()
    assert_same_bits(actual, expected)


@pytest.mark.gpu
def test_streams_that_run_at_once_do_not_share_a_merge(native_only):
    inputs = Draw(0, "cuda").normal(4, 2, 64, 8192).softmax(-1)
    expected = [vc.kl_div(*pair) for pair in inputs]
    streams, results = [torch.cuda.Stream() for _ in inputs], []
    torch.cuda.synchronize()
    for repeat in range(100):
        for stream, pair in zip(streams, inputs, strict=True):
            with torch.cuda.stream(stream):
                torch.cuda._sleep(0 if repeat else 50_000_000)  # lets the work pile up
                results.append(vc.kl_div(*pair))
    torch.cuda.synchronize()
    assert_same_bits(torch.stack(results), torch.stack(expected * 100))


@pytest.mark.gpu
def test_sharded_losses_never_wait(native_only):
    def on_rank():
        batch, vocab = meshes()[1]
        sharding = vc.Sharding(vocab=vocab, batch=batch, vocab_size=17, grad_sync="mean")
        x = torch.rand(4, 9, device="cuda", requires_grad=True)
        torch.cuda.set_sync_debug_mode("error")
        parts = [
            vc.kl_div(x, x, sharding=sharding),
            vc.jsd_with_logits(x, x * 2, mask=labels(x) % 2, denominator=3, sharding=sharding),
            vc.cross_entropy(x, labels(x), sharding=sharding),
            vc.log_softmax(x, 1, group=vocab),
            *vc.all_merge_states(x, x[:, 0], vocab),
        ]
        sum(part.sum() for part in parts).backward()
        return x.grad

    try:
        gradients = vc.virtual.run(on_rank, 4)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert torch.stack(gradients).isfinite().all()


@pytest.mark.gpu
def test_memory_beyond_the_gradient_is_under_1_percent_of_the_logits(native_only):
    s, t = torch.randn(2, 4, 65, 32003, device="cuda", dtype=torch.bfloat16)[:, :, :-1]
    s.requires_grad_()
    y, padded = torch.zeros(4, 64, dtype=torch.int64, device="cuda"), vc.Sharding(vocab_size=32000)
    for loss in (
        lambda: vc.kl_div_with_logits(s, t, sharding=padded),
        lambda: vc.jsd_with_logits(s, t),
        lambda: vc.cross_entropy(s, y, label_smoothing=0.1, sharding=padded),
        lambda: vc.token_stats(s, y).entropy.mean(),
    ):
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        torch.autograd.grad(loss(), s)
        assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.01 * s.nbytes


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(8, 70000), (600, 8)], ids=["wide", "narrow"])
def test_a_cuda_graph_replays_on_new_data(native_only, operation, shape):
    static, fresh = Draw(0, "cuda").normal(2, *shape).clone()
    expected = with_gradient(operation, fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = with_gradient(operation, static)
    static.copy_(fresh)
    graph.replay()
    assert_same_bits(actual, expected)


def test_without_a_compiler_plain_torch_runs_after_one_warning(tmp_path, monkeypatch):
    program = """
import os, warnings, torch, vcollect as vc
x = torch.rand(3, 4)
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    torch.testing.assert_close(vc.logsumexp(x, 1), x.logsumexp(1))
    assert vc.kl_div(x, x, log_input=False) == 0
print(*(warning.message for warning in caught), sep="\\n")
os.environ["VCOLLECT_BACKEND"] = "native"
vc.logsumexp(x, 1)
"""
    for name in ("CXX", "VCOLLECT_BACKEND"):
        monkeypatch.delenv(name, raising=False)
    bare = {"PATH": str(tmp_path), "VCOLLECT_CACHE_DIR": str(tmp_path / "cache")}
    result = run_launcher([sys.executable, "-c", program], env=bare)
    assert result.stdout.count("plain-torch backend") == 1
    assert "install" in result.stdout.lower()
    assert "MissingToolError" in result.stderr
