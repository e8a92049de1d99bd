import math

import pytest
import references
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
    assert_within,
    counting_collectives,
    exact,
    on_ranks,
)

import vcollect as vc


def check(draw, shape, width, dim, *, across=False):
    """With `across`, dimension 0 counts the ranks."""
    base, dtype = draw.choice("e2"), draw.choice(DTYPES)
    empty = draw.normal(*shape) > draw.choice([9, 0.5, -0.5])
    lse = (
        (draw.normal(*shape) * 4 + draw.choice([0, 1000]))
        .masked_fill(empty, -INF)
        .to(draw.choice([torch.float32, dtype]))
    )
    values = draw.normal(*shape, width).masked_fill(empty[..., None], NAN).to(dtype)
    index = dist.get_rank() if across else ...
    ours, theirs = (
        [draw.restride(x[index]).requires_grad_() for x in (values, lse)],
        [exact(values), exact(lse)],
    )
    results = (
        vc.all_merge_states(*ours, dist.group.WORLD, base=base)
        if across
        else vc.merge_states(*ours, dim=dim, base=base)
    )
    expected = references.merge_states(*theirs, dim, base)
    upstream = [draw.normal(*x.shape).to(x.dtype) for x in results]
    torch.autograd.backward(results, [draw.restride(x) for x in upstream])
    torch.autograd.backward(expected, [x.double() for x in upstream])

    assert [x.dtype for x in results] == [values.dtype, lse.dtype]
    for result, wanted in zip(results, expected, strict=True):
        assert_value(result, wanted)
    assert_gradient(ours[0].grad, theirs[0].grad[index], theirs[0].grad[index])
    rate = math.log(2) if base == "2" else 1
    weights = (lse.double() * rate).softmax(dim).nan_to_num()
    terms = upstream[0].abs().unsqueeze(dim) * (values.nan_to_num().abs() + expected[0].abs().unsqueeze(dim))
    assert_gradient(
        ours[1].grad,
        theirs[1].grad[index],
        (weights * (terms.sum(-1) * rate + upstream[1].abs().unsqueeze(dim)))[index],
    )
    return results


def test_any_shape_stride_dtype_and_base(device, backend):
    draw = Draw(0, device)
    for _ in range(200):
        shape = [draw.choice([0, 1, 2, 3, 8, 8, 37]) for _ in range(draw.randint(1, 3))]
        check(draw, shape, draw.choice([1, 3, 8, 64, 65]), draw.randrange(len(shape)))
    check(draw, [1031, 2], 16, 0)


@pytest.mark.parametrize("shape", [(5, 33, 1), (101, 2, 48)], ids=["a weight each", "shared weights"])
def test_adjacent_values_get_their_own_weights(device, native_only, shape):
    draw = Draw(0, device)
    values, lse = draw.normal(*shape), draw.normal(*shape[:-1])
    expected = references.merge_states(exact(values), exact(lse), 0, "e")
    assert_value(vc.merge_states(values, lse)[0], expected[0])


@on_ranks(1, 2, 3, 4, 8)
def test_one_state_on_each_rank(device):
    draw = Draw(0, device)
    for rows, width in [((), 4), ((5, 2), 16), ((0,), 3), ((7,), 1), ((3,), 65), ((1401,), 64)]:
        for result in check(draw, (dist.get_world_size(), *rows), width, 0, across=True):
            assert_same_bits_on_all_ranks(result)


@on_ranks(3, 4, 8)
def test_traffic_for_large_states_does_not_grow_with_the_ranks(device):
    for rows, names in ((24, ["gather"]), (2400, ["scatter", "gather"])):
        values, lse = (
            torch.zeros(shape, device=device, requires_grad=True) for shape in ((rows, 62), (rows,))
        )
        with counting_collectives() as calls:
            sum(x.sum() for x in vc.all_merge_states(values, lse, dist.group.WORLD)).backward()
        assert [name for name, _ in calls] == names
    assert [received for _, received in calls] == [rows * 64 * 4] * 2


@on_ranks(2)
def test_the_maximum_and_the_sum_stay_apart(device):
    values = torch.tensor([10.0 * dist.get_rank()], device=device)
    assert vc.all_merge_states(values, torch.tensor(1e8, device=device), dist.group.WORLD)[0].item() == 5


def test_nan_in_a_state_that_counts_is_kept(device, backend):
    values = torch.tensor([[[1, NAN], [1, 1]], [[3, 3], [3, 3]]], device=device)
    merged, lse = vc.merge_states(values, torch.tensor([[0, NAN], [0, 0]], device=device))
    assert_within(merged, values.new_tensor([[2, NAN], [NAN, NAN]]), 0)
    assert_value(lse, values.new_tensor([math.log(2), NAN]))


@pytest.mark.parametrize("base", ["e", "2"])
def test_float64_is_computed_in_float64(device, base):
    draw = Draw(0, device)
    inputs = exact(draw.normal(2, 3, 4)), exact(draw.normal(2, 3))
    assert torch.autograd.gradcheck(lambda *x: vc.merge_states(*x, dim=-1, base=base), inputs)
    assert vc.merge_states(inputs[0].bfloat16(), inputs[1], base=base)[0].dtype == torch.bfloat16
