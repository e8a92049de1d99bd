import math

import pytest
import torch
import torch.distributed as dist
from harness import (
    DTYPES,
    INF,
    NAN,
    Draw,
    assert_gradient,
    assert_same_bits_on_all_ranks,
    assert_value,
    counting_collectives,
    exact,
    mine,
    on_ranks,
)

import vcollect as vc


def reference(x, dims, upstream):
    """Value and gradient in float64. Softmax keeps the maximum apart, which `exp(x - lse)` does not."""
    x = x.detach().double()
    value = torch.logsumexp(x, dims)
    kept = value.reshape([1 if dim in dims else size for dim, size in enumerate(x.shape)])
    weights = (x - kept).exp()
    weights = torch.where(kept.isfinite(), weights / weights.sum(dims, keepdim=True), weights)
    return value, torch.where(kept == -INF, 0, weights * upstream.double().reshape(kept.shape))


def check(draw, whole, dims, *, split=None, bounds=None, dtype=None, keepdim=False, restride=True):
    """Compares with float64. With `split`, that dimension is cut at `bounds` across the world."""
    group, index = None, ...
    if split is not None:
        group = dist.group.WORLD
        bounds = bounds or draw.bounds(whole.shape[split], dist.get_world_size())
        index = (*[slice(None)] * split, mine(bounds, group))
    x = (draw.restride(whole[index]) if restride else whole[index].detach()).requires_grad_()
    before = x.detach().clone()
    value = vc.logsumexp(x, dims, keepdim, group=group, dtype=dtype)
    upstream = draw.normal(*value.shape).to(value.dtype)
    value.backward(draw.restride(upstream))
    expected, gradient = reference(whole, dims, upstream)

    assert value.dtype == (dtype or whole.dtype)
    assert value.shape == torch.logsumexp(whole, dims, keepdim).shape
    assert_value(value.reshape(expected.shape), expected)
    assert x.grad.dtype == x.dtype
    assert_gradient(x.grad, gradient[index], gradient[index])
    torch.testing.assert_close(x.detach(), before, rtol=0, atol=0, equal_nan=True)
    for _ in range(2):  # without autograd, and then by the remembered plan
        again = vc.logsumexp(x.detach(), dims, keepdim, group=group, dtype=dtype)
        torch.testing.assert_close(again, value.detach(), rtol=0, atol=0, equal_nan=True)
    if group is not None:
        assert_same_bits_on_all_ranks(value)


def random_case(draw):
    shape = [draw.choice([1, 2, 3, 5, 8]) for _ in range(draw.randint(1, 4))]
    shape[draw.randrange(len(shape))] = draw.choice([0, 1, 7, 16, 33, 64, 130, 257])
    x = draw.logits(*shape).to(draw.choice(DTYPES))
    if draw.random() < 0.3:
        x[draw.normal(*shape) > draw.choice([-1, 1])] = -INF
    dims = tuple(sorted(draw.sample(range(len(shape)), draw.randint(1, len(shape)))))
    return x, dims, {"dtype": draw.choice([None, None, *DTYPES]), "keepdim": draw.random() < 0.3}


@pytest.mark.parametrize("seed", range(4))
def test_any_shape_stride_and_dtype(device, backend, seed):
    draw = Draw(seed, device)
    for _ in range(150):
        x, dims, options = random_case(draw)
        check(draw, x, dims, **options)


@on_ranks(1, 2, 3, 4, 8)
def test_any_split(device):
    draw = Draw(dist.get_world_size(), device)
    for _ in range(25):
        x, dims, options = random_case(draw)
        check(draw, x, dims, split=draw.choice(dims), **options)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("kind", ["peak", "rising", "constant"])
def test_long_sums_do_not_drift(device, backend, dim, kind):
    x = {
        "peak": torch.zeros(128256),
        "rising": torch.linspace(-1, 0, 128256),
        "constant": torch.full((128256,), 0.1),
    }
    x = x[kind].to(device)
    x[0] += 18 * (kind == "peak")
    x = torch.stack([x - x.logsumexp(0)] * 8, 1 - dim)  # a result near 0 leaves only the absolute tolerance
    check(Draw(0, device), x, (dim,), restride=False)


@on_ranks(1, 2, 3)
def test_infinities_and_nan_are_torchs(device):
    rows = [
        [-INF] * 4,
        [-INF, -INF, 0, 1],
        [0, INF, 1, 2],
        [INF, -INF, 0, INF],
        [0, 1, 2, NAN],
        [NAN, INF, -INF, 0],
        [-INF, -INF, -INF, NAN],
    ]
    draw = Draw(0, device)
    for dtype in DTYPES:
        largest = torch.finfo(dtype).max
        x = torch.tensor([*rows, [largest, -largest, 0, -INF]], dtype=dtype, device=device)
        check(draw, x, (1,), split=1)
        check(draw, x.T.contiguous(), (0,), split=0)


@on_ranks(2)
def test_a_shard_of_all_minus_infinity_leaves_the_gradient_clean(device):
    x = vc.shard(torch.tensor([-INF, -INF, 0, 1], device=device), 0, dist.group.WORLD).requires_grad_()
    value = vc.logsumexp(x, 0, group=dist.group.WORLD)
    value.backward()
    assert value.item() == pytest.approx(1.313261688, rel=1e-6)
    assert x.grad.tolist() == pytest.approx([[0, 0], [0.268941, 0.731059]][dist.get_rank()], abs=1e-6)


@on_ranks(2)
def test_the_maximum_and_the_sum_stay_apart(device):
    for size in (1e8, torch.finfo(torch.float32).min):
        x = torch.tensor([size], device=device, requires_grad=True)
        value = vc.logsumexp(x, 0, group=dist.group.WORLD)
        value.backward()
        assert value.item() == pytest.approx(size + math.log(2), rel=1e-7)
        assert x.grad.item() == 0.5


@on_ranks(1, 2, 3, 4, 8)
def test_all_logsumexp_merges_one_slice_per_rank(device):
    draw, rank = Draw(1, device), dist.get_rank()
    for shape in [(10, 32), (3, 7), (), (0, 5), (45007,)]:
        for dtype in DTYPES[:2]:
            whole = (draw.normal(dist.get_world_size(), *shape) * 5).to(dtype)
            whole[0].view(-1)[::3] = -INF
            whole.view(len(whole), -1)[:, 1::5] = -INF
            x = draw.restride(whole[rank]).requires_grad_()
            value = vc.all_logsumexp(x, dist.group.WORLD)
            upstream = draw.normal(*shape).to(dtype)
            value.backward(upstream)
            expected, gradient = reference(whole, (0,), upstream)
            assert value.dtype == dtype
            assert_value(value, expected)
            assert_gradient(x.grad, gradient[rank], gradient[rank])
            assert_same_bits_on_all_ranks(value)


@on_ranks(3, 4, 8)
def test_traffic_for_a_large_result_does_not_grow_with_the_ranks(device):
    for size, names in ((100, ["gather"]), (120000, ["scatter", "gather"])):
        x = torch.zeros(size, device=device, requires_grad=True)
        with counting_collectives() as calls:
            vc.all_logsumexp(x, dist.group.WORLD).sum().backward()
        assert [name for name, _ in calls] == names
    assert [received for _, received in calls] == [size * 8, size * 8]


def test_a_stride_0_upstream_gradient_is_not_read_as_dense(device, backend):
    for dim in (0, 1):
        x = Draw(0, device).normal(24, 40).requires_grad_()
        (3 * vc.logsumexp(x, dim).sum()).backward()
        expected = 3 * x.detach().double().softmax(dim)
        assert_gradient(x.grad, expected, expected)


def test_a_broadcast_input_is_read_in_place(device, backend):
    draw = Draw(0, device)
    for dims in [(0,), (1,), (2,), (0, 1, 2)]:
        check(draw, draw.normal(6, 1, 40).expand(6, 9, 40), dims, restride=False)


@on_ranks(1, 3)
def test_a_group_may_be_a_mesh(device):
    mesh = dist.device_mesh.DeviceMesh.from_group(dist.group.WORLD, torch.device(device).type)
    x = Draw(0, device).normal(4, 9)
    assert_value(vc.logsumexp(vc.shard(x, 1, mesh), -1, group=mesh), x.double().logsumexp(-1))


def test_float64_is_computed_in_float64(device):
    x = exact(Draw(0, device).normal(3, 4, 5))
    assert torch.autograd.gradcheck(lambda x: vc.logsumexp(x, (0, 2)), x)
    torch.testing.assert_close(
        vc.logsumexp(x.float(), 1, dtype=torch.float64), x.logsumexp(1), rtol=1e-14, atol=0
    )


def test_scalars_integers_and_many_dimensions_work_as_in_torch(device):
    many = Draw(0, device).normal(*[2] * 12)
    for x, dim in [
        (many[0].sum(), 0),
        (torch.arange(6, device=device).view(2, 3), -1),
        (many, [0, 2, 4, 6, 8, 10]),
    ]:
        for keepdim in (False, True, True):
            torch.testing.assert_close(vc.logsumexp(x, dim, keepdim), torch.logsumexp(x, dim, keepdim))


@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_every_16_bit_number_is_read_and_rounded_as_in_torch(device, native_only, dtype):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16, device=device).view(dtype)
    torch.testing.assert_close(
        vc.all_logsumexp(every, None, dtype=torch.float32), every.float(), rtol=0, atol=0, equal_nan=True
    )
    finite = every[every.isfinite()].float().sort().values
    halfway = finite[:-1] / 2 + finite[1:] / 2
    x = torch.cat([halfway, halfway.nextafter(finite[1:]), every.float(), finite * 1.001])
    torch.testing.assert_close(
        vc.all_logsumexp(x, None, dtype=dtype), x.to(dtype), rtol=0, atol=0, equal_nan=True
    )
