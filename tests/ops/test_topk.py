"""topk, against a sort of the whole rows in float64."""

import contextlib

import numpy as np
import pytest
import torch
import torch.distributed as dist
from harness import (
    DTYPES,
    INF,
    NAN,
    Draw,
    assert_same_bits_on_all_ranks,
    assert_within,
    counting_collectives,
    meshes,
    on_ranks,
)
from torch._subclasses.fake_tensor import FakeTensorMode

import vcollect as vc
from vcollect import LinearLogits, topk
from vcollect._backend import selection
from vcollect._backend.plain import topk as twin

MAX_NATIVE_K = 1024


@pytest.fixture(autouse=True)
def _twin_serves_only_where_it_should(monkeypatch):
    run = twin.run

    def guarded(logits, values, ids):
        is_beyond_kernels = logits.dtype is torch.float64 or ids.shape[-1] > MAX_NATIVE_K
        assert is_beyond_kernels or selection.setting() == "torch", "the plain-torch backend ran"
        run(logits, values, ids)

    monkeypatch.setattr(twin, "run", guarded)


def assert_topk(result, whole, k, *, log_probs=False, temperature=1.0):
    values, ids = result
    exact = whole.detach().cpu().double()
    expected_ids = exact.sort(dim=-1, descending=True, stable=True).indices[..., :k]
    scaled = exact / float(temperature)
    expected = (scaled.log_softmax(-1) if log_probs else scaled).gather(-1, expected_ids)
    assert values.dtype is (torch.float64 if whole.dtype is torch.float64 else torch.float32)
    assert values.device == ids.device == whole.device
    assert not values.requires_grad
    torch.testing.assert_close(ids.cpu(), expected_ids, rtol=0, atol=0)
    if log_probs:
        tolerance = 1e-11 if whole.dtype is torch.float64 else 1e-5 * expected.abs() + 3e-6
    else:  # a GPU rounds the temperature, its inverse and the product
        tolerance = 0 if temperature == 1 else 2 * torch.finfo(values.dtype).eps * expected.abs()
    assert_within(values.cpu(), expected, tolerance)


def check(x, k, **options):
    assert_topk(topk(x, k, **options), x, k, **options)


def hard_rows(draw, length, dtype):
    """One row of each kind that takes its own path through a kernel."""
    x = draw.normal(length)
    special = torch.tensor([0.0, -0.0, INF, -INF, NAN, -NAN, 1e-40, -1e-40]).to(x)
    special = special[(draw.normal(length).abs() * 1000).long() % len(special)]
    at_the_ends = x.clone()
    at_the_ends[:3] += 9
    at_the_ends[-3:] += 9
    rows = [
        x,
        -x.abs(),
        x.sort().values,
        x.sort(descending=True).values,
        x.round(),
        x * 0,  # zeros of both signs
        torch.full_like(x, 1.5),
        torch.full_like(x, -INF),
        torch.where(x > 3, x, -INF),
        torch.where(x > 2.5, special, x),
        special,
        at_the_ends,
    ]
    return torch.stack(rows).to(dtype)


def test_a_small_case_by_hand(device, backend):
    x = torch.tensor([1.0, -0.0, 3.0, NAN, 0.0, 3.0, -INF, INF], device=device)
    values, ids = topk(x, 8, temperature=2)
    assert ids.tolist() == [3, 7, 2, 5, 0, 1, 4, 6]
    assert values[0].isnan()
    assert values[1:].tolist() == [INF, 1.5, 1.5, 0.5, 0.0, 0.0, -INF]


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_kind_of_row_at_every_length(device, native_only, dtype):
    """Rows of an odd length start at every alignment."""
    draw = Draw(0, device)
    for length in (1, 2, 7, 9, 65, 257, 1024, 2049, 8191, 32769):
        x = hard_rows(draw, length, dtype)
        for k in sorted({min(k, length) for k in (1, 8, 100, MAX_NATIVE_K)}):
            check(x, k)


def test_a_real_vocabulary_gives_the_same_bits_every_time(device, native_only):
    x = hard_rows(Draw(1, device), 128256, torch.bfloat16)
    values, ids = topk(x, 256)
    assert_topk((values, ids), x, 256)
    for k in (8, 64, 256):
        again = topk(x, k)
        assert torch.equal(again[0].view(torch.int32), values[:, :k].view(torch.int32))
        assert torch.equal(again[1], ids[:, :k])


def test_a_very_long_row(device, native_only):
    x = torch.arange(1_000_003, device=device).float()[1:]
    assert topk(x, 3)[1].tolist() == [1_000_001, 1_000_000, 999_999]
    assert topk(x * 0, 3)[1].tolist() == [0, 1, 2]


@pytest.mark.parametrize("dtype", [*DTYPES, torch.float64])
def test_the_twin(device, monkeypatch, dtype):
    monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    monkeypatch.setattr(twin, "_CHUNK_ELEMENTS", 25_000)
    for length in (33, 5000):  # a GPU sorts long rows by another algorithm
        check(hard_rows(Draw(2, device), length, dtype), 30)


def test_k_past_the_limit_of_the_kernels(device, backend):
    check(hard_rows(Draw(3, device), 1500, torch.bfloat16), MAX_NATIVE_K + 1)


def test_any_shape_strides_and_options(device, backend):
    for seed in range(60):
        draw = Draw(seed, device)
        rows = [draw.choice([0, 1, 2, 3, 3, 5]) for _ in range(draw.randint(0, 3))]
        length, dtype = draw.choice([1, 5, 40, 333]), draw.choice([torch.float32, torch.bfloat16])
        x = draw.restride(draw.logits(*rows, length).to(dtype)).requires_grad_()
        options = {"log_probs": draw.random() < 0.5, "temperature": draw.choice([1, 0.7, 3.0])}
        check(x, draw.randint(1, length), **options)


def test_views(device, backend):
    x = Draw(4, device).normal(3, 4, 50)
    for view in (x[:, :-1], x[:1].expand(3, 4, 50), x[..., :1].expand(3, 4, 50), x.mT, torch._neg_view(x)):
        check(view, np.int64(3))


def test_log_probs_of_unusual_rows(device, backend):
    x = hard_rows(Draw(5, device), 700, torch.float32)
    check(x, 20, log_probs=True)
    check(x + 1000, 20, log_probs=True, temperature=0.3)
    if backend == "torch":
        check(x.double(), 20, log_probs=True, temperature=0.3)


def test_a_temperature_in_a_tensor(device, backend):
    x = Draw(6, device).normal(4, 90)
    for log_probs in (False, True):
        check(x, 5, log_probs=log_probs, temperature=torch.tensor(0.75, device=device))


def test_padding_is_never_chosen(device, backend):
    x = torch.tensor([[-INF, 2.0, -INF, NAN, 9.0]], device=device)
    result = topk(x, 3, log_probs=True, sharding=vc.Sharding(vocab_size=3))
    assert_topk(result, x[:, :3], 3, log_probs=True)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 2.0}, TypeError, "k is float"),
        ({"k": True}, TypeError, "k is bool"),
        ({"k": 0}, ValueError, "k is 0; expected at least 1"),
        ({"k": 6}, ValueError, "k is 6; expected at most the 5 classes"),
        ({"k": 4, "sharding": vc.Sharding(vocab_size=3)}, ValueError, "at most the 3 classes"),
        ({"logits": torch.zeros(2, 0)}, ValueError, "at most the 0 classes"),
        ({"logits": torch.tensor(1.0)}, ValueError, "logits is a scalar"),
        ({"logits": torch.zeros(2, 5, dtype=torch.int64)}, TypeError, "logits has dtype"),
        ({"logits": [1.0, 2.0]}, TypeError, "logits is list"),
        ({"logits": LinearLogits(torch.zeros(2, 3), torch.zeros(5, 4))}, ValueError, "weight has shape"),
        ({"log_probs": 1}, TypeError, "log_probs is 1"),
        ({"temperature": 0}, ValueError, "temperature is 0"),
        ({"temperature": torch.ones((), requires_grad=True)}, ValueError, "temperature is a tensor that"),
        ({"sharding": "vocab"}, TypeError, "sharding is str"),
    ],
)
def test_an_error_names_the_argument(change, error, message):
    with pytest.raises(error, match=message):
        topk(**{"logits": torch.zeros(2, 5), "k": 2, **change})


def small_integers(draw, *shape):
    """Their products are exact, and often equal."""
    return draw.normal(*shape).round()


@pytest.mark.parametrize("rows", [(), (0,), (3, 5)])
def test_linear_logits(device, backend, rows):
    draw = Draw(7, device)
    hidden, weight, bias = (small_integers(draw, *shape) for shape in [(*rows, 6), (40, 6), (40,)])
    whole = torch.nn.functional.linear(hidden, weight, bias)
    layer = LinearLogits(hidden.requires_grad_(), weight.requires_grad_(), bias, chunk_size=4)
    assert_topk(topk(layer, 7), whole, 7)
    layer = LinearLogits(hidden, weight, bias, scale=0.5, softcap=8.0, chunk_size=4)
    options = {"log_probs": True, "temperature": 2.0}
    result = topk(layer, 7, sharding=vc.Sharding(vocab_size=37), **options)
    assert_topk(result, 8 * (whole[..., :37] / 16).tanh(), 7, **options)


@on_ranks(2, 3)
def test_uneven_and_empty_shards_in_any_order(device, backend):
    world, rank = dist.group.WORLD, dist.get_rank()
    dtypes = [torch.bfloat16, torch.float64 if backend == "torch" else torch.float32]
    for seed in range(10):
        draw = Draw(seed, device)
        length, dtype = draw.choice([1, 6, 50, 300]), draw.choice(dtypes)
        whole = hard_rows(draw, length, dtype).view(3, 4, length)[: draw.choice([0, 3, 3, 3])]
        start, stop = draw.sample(draw.bounds(length, world.size()), world.size())[rank]
        sharding = vc.Sharding(vocab=world, vocab_start=start)
        k = draw.choice([length, draw.randint(1, length)])
        options = {"log_probs": seed % 2 == 0, "temperature": draw.choice([1.0, 0.5])}
        with counting_collectives() as calls:
            result = topk(whole[..., start:stop], k, sharding=sharding, **options)
        assert [name for name, _ in calls] == ["gather"]
        assert_topk(result, whole, k, **options)
        assert_same_bits_on_all_ranks(result[0])


@on_ranks(4)
def test_padded_shards_on_a_mesh(device):
    whole = hard_rows(Draw(8, device), 21, torch.float32)
    for batch, vocab in meshes():
        width = 32 // vocab.size()
        mine = vc.shard(whole, 0, batch)
        padded = torch.nn.functional.pad(mine, (0, 11), value=NAN).narrow(-1, vocab.rank() * width, width)
        sharding = vc.Sharding(vocab=vocab, batch=batch, vocab_size=21, grad_sync="mean")
        for k in (3, 21):
            with vc.checked():
                assert_topk(topk(padded, k, log_probs=True, sharding=sharding), mine, k, log_probs=True)


@on_ranks(2)
def test_a_split_layer_makes_one_collective_for_all_its_chunks(device):
    draw, world = Draw(9, device), dist.group.WORLD
    hidden, weight = small_integers(draw, 9, 6), small_integers(draw, 31, 6)
    layer = LinearLogits(hidden, vc.shard(weight, 0, world), chunk_size=2)
    with counting_collectives() as calls:
        result = topk(layer, 20, log_probs=True, sharding=vc.Sharding(vocab=world, vocab_size=31))
    assert len(calls) == 1
    assert_topk(result, hidden @ weight.T, 20, log_probs=True)


@on_ranks(2)
def test_dtensors(device):
    from torch.distributed.tensor import DeviceMesh, Replicate, Shard, distribute_tensor

    mesh, whole = DeviceMesh.from_group(dist.group.WORLD, device), Draw(10, device).normal(3, 2, 15).round()
    for given, expected in [(Shard(2), Replicate()), (Shard(0), Shard(0)), (Replicate(), Replicate())]:
        result = topk(distribute_tensor(whole, mesh, [given], src_data_rank=None), 9, log_probs=True)
        assert [x.placements for x in result] == [(expected,)] * 2
        assert_topk([x.full_tensor() for x in result], whole, 9, log_probs=True)


@on_ranks(2)
def test_faults_that_only_the_collective_shows(device):
    world, rank = dist.group.WORLD, dist.get_rank()
    x = Draw(rank, device).normal(3, 4)
    for k, start, message in [
        (9, None, "k is 9; expected at most the 8 classes"),
        (2, 5 * rank, "do not tile"),
    ]:
        sharding = vc.Sharding(vocab=world, vocab_start=start)
        with vc.checked(), pytest.raises(ValueError, match=message):
            topk(x, k, sharding=sharding)
        with pytest.raises(ValueError, match=message) if device == "cpu" else contextlib.nullcontext():
            topk(x, k, sharding=sharding)


@pytest.mark.ranks(2)
def test_such_faults_give_nan_where_nothing_may_wait(device, monkeypatch):
    if device == "cpu":
        monkeypatch.setattr(f"{topk.__module__}.raises_on_data", lambda like: False)
    world, rank = dist.group.WORLD, dist.get_rank()
    x = Draw(rank, device).normal(3, 4)
    for k, start in [(9, None), (2, 5 * rank)]:
        values, ids = topk(x, k, sharding=vc.Sharding(vocab=world, vocab_start=start))
        assert values.isnan().all()
        assert (ids == -1).all()


@on_ranks(4)
def test_one_ranks_mistake_raises_on_all_under_checked(device):
    (batch, vocab), rank = meshes()[1], dist.get_rank()
    x, sharding = Draw(rank, device).normal(3, 4), vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum")
    for change, message in [
        ({"k": 0}, "rank 3: k is 0"),
        ({"k": 3}, "disagree on k"),
        ({"log_probs": True}, "disagree on log_probs"),
        ({"temperature": 2.0}, "disagree on temperature"),
        ({"logits": x[:2]}, "disagree on the shape of the rows"),
        ({"logits": x[:, :3]}, "do not tile"),
    ]:
        with vc.checked(), pytest.raises(ValueError, match=message):
            topk(**{"logits": x, "k": 2, "sharding": sharding, **(change if rank == 3 else {})})


def test_one_graph_serves_every_shape_k_and_temperature(device, native_only):
    torch._dynamo.reset()
    compiled = torch.compile(topk, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, (rows, length, k) in enumerate([(5, 33, 4), (7, 40, 9), (12, 101, 101)]):
        x = Draw(index, device).normal(rows, length).requires_grad_()
        options = {"log_probs": True, "temperature": 0.5 + index}
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            assert_topk(compiled(x, k, **options), x, k, **options)


def test_opcheck(device, native_only):
    x = Draw(11, device).normal(2, 3, 20)
    for logits, k in [(x, 4), (x.bfloat16().mT, 2), (x[:, :, :3], 5), (x[:0], 4)]:
        torch.library.opcheck(torch.ops.vcollect.topk.default, (logits, k))


def test_fake_and_meta_tensors(device):
    with FakeTensorMode():
        fake = topk(torch.empty(2, 3, 50, dtype=torch.bfloat16, device=device), 4, log_probs=True)
    for values, ids in (fake, topk(torch.empty(2, 3, 50, device="meta"), 4, log_probs=True)):
        assert values.shape == ids.shape == (2, 3, 4)
        assert (values.dtype, ids.dtype) == (torch.float32, torch.int64)


@pytest.mark.gpu
def test_in_a_cuda_graph(native_only):
    draw = Draw(12, "cuda")
    x, temperature = draw.normal(6, 5000).bfloat16(), torch.ones((), device="cuda")
    topk(x, 40, log_probs=True, temperature=temperature)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = topk(x, 40, log_probs=True, temperature=temperature)
    x.copy_(draw.normal(6, 5000))
    temperature.fill_(0.5)
    graph.replay()
    assert_topk(result, x, 40, log_probs=True, temperature=0.5)
