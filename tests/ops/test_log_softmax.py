import torch
import torch.distributed as dist
from harness import (
    DTYPES,
    INF,
    NAN,
    Draw,
    assert_gradient,
    assert_value,
    counting_collectives,
    exact,
    mine,
    on_ranks,
)

import vcollect as vc


def check(draw, whole, dim, dtype):
    world = dist.group.WORLD
    index = (*[slice(None)] * dim, mine(draw.bounds(whole.shape[dim], world.size()), world))
    x, leaf = draw.restride(whole[index]).requires_grad_(), exact(whole)
    value, expected = vc.log_softmax(x, dim, group=world, dtype=dtype), leaf.log_softmax(dim)
    upstream = draw.normal(*whole.shape).to(value.dtype)
    value.backward(draw.restride(upstream[index])), expected.backward(upstream.double())
    assert value.dtype == (dtype or whole.dtype)
    assert_value(value, expected[index])
    gradient = torch.where((whole == -INF).all(dim, keepdim=True), 0, leaf.grad)
    size = upstream.abs() + expected.exp().nan_to_num() * upstream.double().abs().sum(dim, keepdim=True)
    assert_gradient(x.grad, gradient[index], size[index])


@on_ranks(1, 2, 3, 4, 8)
def test_any_shape_stride_dtype_and_split(device):
    draw = Draw(0, device)
    for _ in range(150 // dist.get_world_size()):
        shape = [draw.choice([1, 2, 3, 8]) for _ in range(draw.randint(1, 3))]
        shape[draw.randrange(len(shape))] = draw.choice([0, 7, 16, 130, 2051])
        x = draw.logits(*shape).masked_fill(draw.normal(*shape) > draw.choice([9, 0]), -INF)
        check(draw, x.to(draw.choice(DTYPES)), draw.randrange(len(shape)), draw.choice([None, None, *DTYPES]))


@on_ranks(1, 2)
def test_infinities_and_nan_are_torchs(device):
    x = torch.tensor([[-INF] * 3, [0, INF, 1], [0, 1, NAN], [1e8, 1e8, -INF]], device=device)
    check(Draw(0, device), x, 1, None)


@on_ranks(3)
def test_one_collective_each_way(device):
    x = torch.zeros(2, 3, device=device, requires_grad=True)
    with counting_collectives() as calls:
        vc.log_softmax(x, -1, group=dist.group.WORLD).sum().backward()
    assert [name for name, _ in calls] == ["gather", "total"]


def test_float64_and_scalars(device):
    assert torch.autograd.gradcheck(lambda x: vc.log_softmax(x, 1), exact(Draw(0, device).normal(2, 4, 3)))
    assert vc.log_softmax(torch.tensor(3.0, device=device), 0) == 0
