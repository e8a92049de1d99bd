"""Losses in the epilogue of the output layer's product, on Hopper."""

import dataclasses
import itertools

import pytest
import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, NAN, Draw, assert_value, assert_within, exact, mine, peak_gpu_bytes
from logit_functions import map_tensors, tensors_of
from torch.overrides import TorchFunctionMode

import vcollect as vc
from vcollect._backend import accumulate
from vcollect._ops.linear import blocks, chunks, epilogue, gradients, small, totals

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def only_in_the_epilogue(native_only, monkeypatch):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs compute capability 9.0")
    monkeypatch.setattr(chunks, "linear", lambda *_: pytest.fail("torch formed the logits"))
    monkeypatch.setattr(small, "_MOST_LOGITS", {})


@pytest.fixture(params=["logits", "weights"])
def stored(request, monkeypatch):
    """Small calls would never store weights."""
    monkeypatch.setattr(epilogue, "_FEWEST_TO_FOLD", -INF if request.param == "weights" else INF)


@pytest.fixture
def poisoned():
    """New tensors hold NaN. It stands in for initcheck, which does not see these kernels' stores."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def policy(stats, advantage):
    return stats.logprob * advantage + 0.1 * stats.logsumexp


def bonus(stats, advantage):
    return stats.logprob * advantage - 0.3 * stats.entropy


def plain_stats(logits, labels, temperature):
    logprob, entropy, *_ = references.token_stats(logits, labels, temperature)
    return vc.LogitStats(
        logsumexp=(logits / temperature).logsumexp(-1) * (labels >= 0), logprob=logprob, entropy=entropy
    )


def per_token(formula, logits, labels, advantage, reduction, **options):
    return vc.token_loss(
        formula,
        logits,
        labels,
        advantage,
        entropy=formula is bonus,
        temperature=0.7,
        reduction=reduction,
        **options,
    )


LOSSES = {
    "cross_entropy": (
        lambda x, y, a, reduction, **more: vc.cross_entropy(x, y, reduction=reduction, **more),
        lambda x, y, a: references.cross_entropy(x, y),
    ),
    "z_loss": (
        lambda x, y, a, reduction, **more: vc.cross_entropy(x, y, z_loss=0.01, reduction=reduction, **more),
        lambda x, y, a: references.cross_entropy(x, y) + 0.01 * plain_stats(x, y, 1).logsumexp ** 2,
    ),
    "smoothing": (
        lambda x, y, a, reduction, **more: vc.cross_entropy(
            x, y, label_smoothing=0.1, reduction=reduction, **more
        ),
        lambda x, y, a: references.cross_entropy(x, y, label_smoothing=0.1),
    ),
    "policy": (
        lambda *x, **more: per_token(policy, *x, **more),
        lambda x, y, a: policy(plain_stats(x, y, 0.7), a),
    ),
    "bonus": (
        lambda *x, **more: per_token(bonus, *x, **more),
        lambda x, y, a: bonus(plain_stats(x, y, 0.7), a),
    ),
}


def draw_layer(draw, rows, depth, classes, dtype=torch.bfloat16, bias=False, **options):
    """Small multiples of powers of 2, whose sums are exact in fp32 in any order."""
    tensors = [
        (draw.normal(rows, depth) * 2).round() / 2,
        (draw.normal(classes, depth) * 64 / depth**0.5).round() / 32,
        *[(draw.normal(classes) * 4).round() / 4] * bias,
    ]
    return vc.LinearLogits(*[x.to(dtype).requires_grad_() for x in tensors], **options)


def draw_labels(draw, rows, classes):
    """Some are ignored, many repeat, and the first and the last class are among them."""
    labels = (draw.normal(rows).abs() * 1e6).long() % classes
    labels[1::5], labels[2::7] = classes - 1, 0
    return labels.masked_fill(draw.normal(rows) > 1, -100)


def check(name, layer, labels, reduction, columns=slice(None), **options):
    """Against float64 on the whole logits. This rank has the `columns`."""
    ours, plain = LOSSES[name]
    dtype, draw, counts = layer.weight.dtype, Draw(1, "cuda"), labels >= 0
    wide = [x.detach().double() for x in tensors_of(layer)]
    product = F.linear(*wide)
    product = exact(product.to(dtype) if layer.round_logits else product)
    logits = product * layer.scale
    logits = logits if layer.softcap is None else layer.softcap * (logits / layer.softcap).tanh()
    advantage = draw.normal(len(labels))
    losses = plain(logits, labels, advantage.double())
    divisor = max(1, counts.sum().item()) if reduction == "mean" else 1
    wanted = losses if reduction == "none" else losses.sum() / divisor
    upstream = draw.normal(*wanted.shape)
    (grad,) = torch.autograd.grad(wanted, product, upstream.double())

    hidden = layer.hidden.detach().masked_fill(~counts[:, None], NAN)
    own = map_tensors(
        lambda x: (hidden if x is layer.hidden else x.detach()[columns]).requires_grad_(x.requires_grad),
        layer,
    )
    found = ours(own, labels, advantage, reduction, **options)
    found.backward(upstream)
    size = losses.detach().abs() + logits.detach().nan_to_num(0, 0, 0).abs().amax(-1) * (
        name != "cross_entropy"
    )
    size = size * (1 + advantage.abs())
    assert_within(found, wanted, 1e-5 * (size if reduction == "none" else size.sum() / divisor) + 3e-6)

    # A term is rounded up to three times: the stored value, the scaled hidden state, and a sum with no label.
    eps, fp32_error = (
        torch.finfo(dtype).eps,
        2e-5 * upstream.abs()[..., None] / divisor * (1 + advantage.abs()[:, None]),
    )
    terms = (
        logits.detach().softmax(-1)
        + (logits.detach() / 0.7).softmax(-1)
        + (name == "smoothing") / len(wide[1])
    )
    error = 1.5 * eps * grad.abs() + fp32_error * terms * 10 + (6e-8 if dtype is torch.float16 else 1e-30)

    def through_layer(grad, hidden, weight):
        return grad @ weight, (grad.T @ hidden)[columns], grad.sum(0)[columns]

    bounds = through_layer(error, *map(abs, wide[:2]))
    for x, gradient, bound in zip(tensors_of(own), through_layer(grad, *wide[:2]), bounds, strict=False):
        if x.requires_grad:
            assert_within(
                x.grad, gradient, bound + eps * gradient.abs() + (6e-8 if dtype is torch.float16 else 0)
            )


def frozen(layer):
    return map_tensors(lambda x: x if x is layer.hidden else x.detach(), layer)


SHAPES = [(1, 8, 1), (17, 72, 63), (129, 64, 257), (300, 328, 1001), (2400, 16, 600), (130, 24, 65900)]
"""Rows, depth and classes. They have tails in each, several bands of rows, and a short last part."""


@pytest.mark.parametrize("shape", SHAPES, ids=lambda shape: "x".join(map(str, shape)))
@pytest.mark.parametrize("name", ["cross_entropy", "policy"])
def test_every_plan_over_every_tail(stored, poisoned, name, shape):
    draw, (rows, _, classes) = Draw(0, "cuda"), shape
    labels = draw_labels(draw, rows, classes)
    for chunk_size, reduction in itertools.product((None, -(-rows // 3)), ("mean", "none")):
        layer = draw_layer(draw, *shape, chunk_size=chunk_size)
        check(name, layer, labels, reduction)
        check(name, frozen(layer), labels, reduction)


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("round_logits", [True, False])
def test_every_option(stored, name, dtype, round_logits):
    draw = Draw(0, "cuda")
    for _ in range(12):
        rows, depth, classes = draw.choice(SHAPES[1:4])
        options = {
            "round_logits": round_logits,
            "skip_ignored": draw.random() < 0.3,
            "chunk_size": draw.choice([None, rows // 2]),
            **draw.choice([{}, {}, {"scale": 0.5, "softcap": 4.0}, {"scale": 2.0}]),
        }
        layer = draw_layer(draw, rows, depth, classes, dtype, draw.random() < 0.5, **options)
        if layer.bias is not None:
            layer.bias.requires_grad_(draw.random() < 0.5)
        layer = frozen(layer) if draw.random() < 0.2 else layer
        check(name, layer, draw_labels(draw, rows, classes), draw.choice(["mean", "sum", "none"]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(
    "shape", [(150, 128, 1), (333, 896, 1001), (70, 2112, 600), (2500, 256, 20011)], ids=str
)
def test_the_weights_gradient_is_added_up_by_its_own_kernel(stored, poisoned, monkeypatch, shape, dtype):
    monkeypatch.setattr(accumulate, "_FEWEST_ELEMENTS", 0)
    monkeypatch.setattr(totals, "_FEWEST_TO_HALVE", 0)
    monkeypatch.setattr(blocks, "suits", lambda *_: False)
    served, add = [], accumulate.add
    monkeypatch.setattr(
        accumulate, "add", lambda *x, first: served.append(add(*x, first=first)) or served[-1]
    )
    draw, (rows, _, classes) = Draw(0, "cuda"), shape
    layer = draw_layer(draw, *shape, dtype, chunk_size=rows * 9 // 10)
    check("cross_entropy", layer, draw_labels(draw, rows, classes), "sum")
    assert set(served) == {True}


@pytest.mark.parametrize("chunk_size", [None, 140])
def test_with_no_product_by_cublas(stored, monkeypatch, chunk_size):
    """compute-sanitizer's racecheck does not survive cuBLAS's kernels for Hopper."""

    class ProductsOnTheCpu(TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function not in (F.linear, torch.Tensor.matmul):
                return function(*args, **(kwargs or {}))
            return function(*[x.cpu() for x in args]).cuda()

    def add_product(total, a, b, *, first):
        total.copy_(torch.mm(a.cpu().float(), b.cpu().float()) + (0 if first else total.cpu()))

    monkeypatch.setattr(gradients, "add_product", add_product)
    monkeypatch.setattr(accumulate, "_FEWEST_ELEMENTS", 0)
    draw = Draw(0, "cuda")
    for reduction in ("mean", "none"):
        with ProductsOnTheCpu():
            check(
                "policy",
                draw_layer(draw, 270, 384, 700, chunk_size=chunk_size),
                draw_labels(draw, 270, 700),
                reduction,
            )


def test_blocks_of_the_vocabulary_borrow_from_the_weights_gradient(poisoned, monkeypatch):
    draw, seen, cut = Draw(0, "cuda"), [], blocks.blocks
    monkeypatch.setattr(blocks, "blocks", lambda *x: (seen.append(each) or each for each in cut(*x)))
    check(
        "bonus",
        draw_layer(draw, 200, 128, 5001, bias=True, chunk_size=12),
        draw_labels(draw, 200, 5001),
        "none",
    )
    assert {borrows for _, borrows in seen} == {True, False}


@pytest.mark.parametrize("name", ["cross_entropy", "policy"])
@pytest.mark.parametrize("chunk_size", [None, 40])
@pytest.mark.parametrize(
    "case", ["a loss of 200", "ten thousand", "far from 0", "huge", "padding", "first masked"]
)
def test_any_finite_logits(stored, name, chunk_size, case):
    draw = Draw(0, "cuda")
    layer = draw_layer(draw, 100, 64, 900, bias=True, chunk_size=chunk_size, round_logits=False)
    labels, bias = draw_labels(draw, 100, 900), layer.bias.requires_grad_(False)
    if case == "a loss of 200":
        bias[700] = 200
    elif case == "ten thousand":
        bias[::2], bias[701] = -1e4, 1e4
    elif case == "far from 0":
        bias -= 128
    elif case == "huge":
        layer = dataclasses.replace(layer, round_logits=True)  # which makes all the logits of a row equal
        bias.fill_(2.0**30)
    else:
        bias[slice(800, None) if case == "padding" else slice(300)] = -INF
        labels = torch.where(labels < 0, labels, labels % 500 + 300)
    check(name, layer, labels, "mean")


def test_a_confident_row_keeps_its_digits(stored):
    hidden = torch.zeros(1, 8, dtype=torch.bfloat16, device="cuda")
    hidden[0, 0] = 25
    weight = torch.eye(8, dtype=torch.bfloat16, device="cuda")[:4].requires_grad_()
    loss = vc.cross_entropy(
        vc.LinearLogits(hidden.requires_grad_(), weight), torch.tensor([0], device="cuda")
    )
    loss.backward()
    assert loss.item() == pytest.approx(4.16638e-11, rel=1e-5, abs=0)
    wanted = [-4.16638e-11, *[1.38879e-11] * 3]
    assert hidden.grad[0, :4].tolist() == pytest.approx(wanted, rel=2**-7, abs=0)


def test_argmax_a_mask_and_a_scheduled_temperature():
    draw = Draw(0, "cuda")
    layer, mask = draw_layer(draw, 200, 16, 66000), draw.normal(200) < 1
    logits = F.linear(layer.hidden.double(), layer.weight.double()).bfloat16().double()
    stats = vc.logit_stats(layer, argmax=True, mask=mask, temperature=torch.tensor(2.0, device="cuda"))
    assert torch.equal(stats.argmax, logits.argmax(-1).where(mask, -1))
    assert_value(stats.logsumexp, (logits / 2).logsumexp(-1) * mask)


def test_faults_in_the_data_show(stored):
    draw = Draw(0, "cuda")
    layer, labels = draw_layer(draw, 20, 16, 300, chunk_size=8), torch.arange(20, device="cuda")
    layer.hidden.detach()[3, 5], labels[7] = NAN, 300
    losses = vc.cross_entropy(layer, labels, reduction="none")
    assert losses.isnan().nonzero().flatten().tolist() == [3, 7]
    vc.cross_entropy(layer, labels).backward()
    assert layer.hidden.grad[[3, 7]].isnan().all()
    assert layer.weight.grad.isnan().all()


def test_hidden_states_that_the_kernel_cannot_read_in_place(stored):
    draw = Draw(0, "cuda")
    layer, labels = draw_layer(draw, 50, 16, 300, chunk_size=20), draw_labels(draw, 50, 300)

    def outcome(hidden, reduction):
        value = vc.cross_entropy(dataclasses.replace(layer, hidden=hidden), labels, reduction=reduction)
        return value, *torch.autograd.grad(value.sum(), (hidden, layer.weight))

    for reduction, _ in itertools.product(("mean", "none"), range(8)):
        other = draw.restride(layer.hidden.detach()).requires_grad_()
        torch.testing.assert_close(outcome(other, reduction), outcome(layer.hidden, reduction))


@pytest.mark.ranks(3)
@pytest.mark.parametrize("name", ["cross_entropy", "smoothing", "policy"])
@pytest.mark.parametrize(("device", "backend"), [("cuda", "native")])  # by which test_real_ranks.py finds it
def test_a_split_vocabulary(stored, name, device, backend):
    draw, world = Draw(0, device), dist.group.WORLD
    for chunk_size, reduction in itertools.product((None, 50), ("mean", "none")):
        layer = draw_layer(draw, 140, 40, 1500, bias=True, chunk_size=chunk_size)
        layer.bias.requires_grad_(False)[1400] = draw.choice([0, 150])
        columns = mine([(0, 1), (1, 777), (777, 1500)], world)
        sharding = vc.Sharding(vocab=world, vocab_start=columns.start, vocab_size=1500)
        check(name, layer, draw_labels(draw, 140, 1500), reduction, columns, sharding=sharding)


def random_layer(rows, depth, classes, **options):
    generator = torch.Generator("cuda").manual_seed(0)
    hidden, weight = (
        torch.randn(size, depth, device="cuda", generator=generator) for size in (rows, classes)
    )
    layer = vc.LinearLogits(hidden.bfloat16(), (weight * 2 / depth**0.5).bfloat16(), **options)
    return map_tensors(torch.Tensor.requires_grad_, layer), torch.randint(
        classes, (rows,), device="cuda", generator=generator
    )


@pytest.mark.parametrize("round_logits", [True, False])
def test_a_log_probability_has_the_same_bits_however_it_is_asked_for(stored, round_logits):
    layer, labels = random_layer(5000, 256, 70001, round_logits=round_logits)
    with torch.no_grad():
        wanted = vc.logit_stats(layer, labels, temperature=0.7).logprob
    for chunk_size, each, entropy in itertools.product(
        (None, 77, 1024, 5000), (layer, frozen(layer)), (False, True)
    ):
        each, options = (
            dataclasses.replace(each, chunk_size=chunk_size),
            {"temperature": 0.7, "entropy": entropy},
        )
        assert torch.equal(vc.logit_stats(each, labels, **options).logprob, wanted)
        _, ratio = vc.token_loss(
            lambda s, old: (s.logprob, (s.logprob - old).exp()), each, labels, wanted, **options
        )
        assert (ratio == 1).all()
    some = dataclasses.replace(layer, hidden=layer.hidden[1234:1237], skip_ignored=True)
    assert torch.equal(vc.token_stats(some, labels[1234:1237], temperature=0.7).logprob, wanted[1234:1237])


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("chunk_size", [None, 512])
def test_results_repeat_bit_for_bit_and_backward_can_run_twice(stored, reduction, chunk_size):
    layer, labels = random_layer(2000, 512, 20001, chunk_size=chunk_size)
    labels, found = labels % 50, []
    for _ in range(5):
        loss = vc.cross_entropy(layer, labels, reduction=reduction).sum()
        for keep in (True, False):
            found.append((loss, *torch.autograd.grad(loss, tensors_of(layer), retain_graph=keep)))
    assert all(all(map(torch.equal, each, found[0])) for each in found)


@pytest.mark.parametrize("chunk_size", [None, 256])
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_gradients_are_as_accurate_as_unfused_torchs(stored, reduction, chunk_size):
    layer, labels = random_layer(2048, 512, 32001, chunk_size=chunk_size)
    leaves, wide = tensors_of(layer), [exact(x) for x in tensors_of(layer)]
    wanted = torch.autograd.grad(F.cross_entropy(F.linear(*wide), labels, reduction=reduction).sum(), wide)
    for factor in (1, 0.75):
        ours = vc.cross_entropy(layer, labels, reduction=reduction)
        torchs = F.cross_entropy(F.linear(*leaves).float(), labels, reduction=reduction)
        found = [torch.autograd.grad(loss.sum() * factor, leaves) for loss in (ours, torchs)]
        for own, other, reference in zip(*found, wanted, strict=True):
            assert (own - factor * reference).norm() <= 1.1 * (other - factor * reference).norm()


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_in_a_cuda_graph_and_in_a_compiled_one(stored, reduction):
    layer, labels = random_layer(300, 64, 1001, chunk_size=128)

    def loss(hidden, weight):
        return vc.cross_entropy(
            vc.LinearLogits(hidden, weight, chunk_size=128), labels, reduction=reduction
        ).sum()

    def step(function):
        value = function(*tensors_of(layer))
        return value.detach(), *torch.autograd.grad(value, tensors_of(layer))

    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(loss)
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        replayed = step(loss)
    layer.weight.detach()[900] *= 500  # which takes the weights out of range
    graph.replay()
    torch._dynamo.reset()
    for found in (replayed, step(torch.compile(loss, backend="aot_eager", fullgraph=True))):
        torch.testing.assert_close(found, step(loss))


def test_kept_logits_of_an_odd_width_are_not_copied(stored):
    layer, labels = random_layer(2048, 64, 50257)
    peak = peak_gpu_bytes(lambda: torch.autograd.grad(vc.cross_entropy(layer, labels), tensors_of(layer)))
    assert peak < 1.1 * 2048 * 50257 * 2


def test_more_than_two_to_the_31_logits(stored):
    rows, classes = 8500, 262139
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB")
    layer, labels = random_layer(rows, 16, classes, chunk_size=rows)
    labels[:-40] = -100
    losses = vc.cross_entropy(layer, labels, reduction="none")
    found = torch.autograd.grad(losses.sum(), tensors_of(layer))
    last = dataclasses.replace(layer, hidden=layer.hidden[-40:])
    wanted = vc.cross_entropy(last, labels[-40:], reduction="none")
    assert torch.equal(losses[-40:], wanted)
    for own, other in zip(found, torch.autograd.grad(wanted.sum(), tensors_of(layer)), strict=True):
        assert (own - other).norm() < 2**-8 * other.norm()
