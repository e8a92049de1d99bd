"""The recipe of docs/attention.md on torch's fused kernels, against attention over all keys in float64."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import INF, Draw, assert_value, exact, mine, on_ranks
from manual import code_of

import vcollect as vc

aten = torch.ops.aten
BATCH, HEADS, QUERIES, WIDTH, SCALE = 2, 3, 40, 64, 0.2
PARTS = (slice(0, 16), slice(16, 48))


def page():
    return code_of("attention.md")


def causal_mask(keys):
    """FlashAttention's mask, in which the last query sees the last key. The first queries see none."""
    length = keys.shape[2]
    return torch.ones(QUERIES, length, dtype=torch.bool, device=keys.device).tril(length - QUERIES)


def causal_bias(keys):
    return torch.where(causal_mask(keys), 0.0, -INF).to(keys.dtype).expand(BATCH, HEADS, -1, -1)


def cpu(query, keys, values, scale):
    operator = aten._scaled_dot_product_flash_attention_for_cpu
    return operator(query, keys, values, attn_mask=causal_bias(keys), scale=scale)


def efficient(query, keys, values, scale):
    bias = causal_bias(keys).contiguous()
    return aten._scaled_dot_product_efficient_attention(query, keys, values, bias, True, scale=scale)


def flash(query, keys, values, scale):
    return aten._scaled_dot_product_flash_attention(query, keys, values, is_causal=True, scale=scale)


def flash_2(query, keys, values, scale):
    inputs = (x.transpose(1, 2) for x in (query, keys, values))
    lengths = query.shape[2], keys.shape[2]
    output, lse, *_ = aten._flash_attention_forward(
        *inputs, None, None, *lengths, 0.0, True, False, scale=scale
    )
    return output.transpose(1, 2), lse


def cudnn(query, keys, values, scale):
    return aten._scaled_dot_product_cudnn_attention(query, keys, values, None, True, scale=scale)


def mask_of(kernel, keys):
    return torch.ones_like(causal_mask(keys)) if kernel is cudnn else causal_mask(keys)


def case(kernel, dtype, *rest):
    marks = () if kernel is cpu else pytest.mark.gpu
    return pytest.param(kernel, dtype, *rest, marks=marks, id=f"{kernel.__name__}-{str(dtype)[6:]}")


CASES = [
    *(case(cpu, dtype) for dtype in (torch.float64, torch.float32, torch.bfloat16, torch.float16)),
    case(efficient, torch.float32),
    *(case(kernel, torch.bfloat16) for kernel in (efficient, flash, flash_2, cudnn)),
    case(flash, torch.float16),
]


def draw_inputs(kernel, dtype):
    """The query, keys and values as leaves, and an upstream gradient."""
    draw = Draw(0, "cpu" if kernel is cpu else "cuda")
    *inputs, upstream = (draw.normal(BATCH, HEADS, n, WIDTH).to(dtype) for n in (QUERIES, 48, 48, QUERIES))
    return [x.requires_grad_() for x in inputs], upstream


def split(query, keys, values):
    return [(query, keys[:, :, part].contiguous(), values[:, :, part].contiguous()) for part in PARTS]


def merge(states):
    return vc.merge_states(*(torch.stack(tensors) for tensors in zip(*states, strict=True)))


def recipe(kernel, inputs):
    return merge(
        page().attention_state(kernel, query, keys, values, scale=SCALE, empty=~mask_of(kernel, keys).any(-1))
        for query, keys, values in split(*inputs)
    )


def in_float64(kernel, inputs, upstream):
    """The output over all keys, then the gradients of the query, keys and values."""
    leaves = [exact(x) for x in inputs]
    mask = torch.cat([mask_of(kernel, inputs[1][:, :, part]) for part in PARTS], -1)
    output = F.scaled_dot_product_attention(*leaves, mask, scale=SCALE)
    return output, *torch.autograd.grad(output, leaves, upstream.double())


def error(actual, expected):
    return ((actual.double() - expected).norm() / expected.norm()).item()


def assert_close(actuals, expecteds):
    """A 16-bit kernel rounds its weights and its results, so the error as a whole is a good part of `eps`."""
    for actual, expected in zip(actuals, expecteds, strict=True):
        eps = torch.finfo(actual.dtype).eps
        assert actual.shape == expected.shape
        assert error(actual, expected) < {2: eps, 4: 1e-5, 8: 1e-12}[actual.dtype.itemsize]


@pytest.mark.parametrize(
    ("kernel", "dtype", "rows", "empty_lse"),
    [
        case(cpu, torch.float32, (QUERIES,), 0),
        case(efficient, torch.bfloat16, (64,), 0),
        case(flash, torch.bfloat16, (QUERIES,), INF),
        case(flash_2, torch.bfloat16, (QUERIES,), INF),
        case(cudnn, torch.bfloat16, (QUERIES, 1), None),
    ],
)
def test_the_kernels_return_what_the_table_says(kernel, dtype, rows, empty_lse):
    query, keys, values = split(*draw_inputs(kernel, dtype)[0])[0]
    output, lse, *_ = kernel(query, keys, values, SCALE)
    assert (output.shape, lse.shape) == (query.shape, (BATCH, HEADS, *rows))
    assert (output.requires_grad, lse.requires_grad) == (True, False)
    if empty_lse is not None:
        assert lse[..., : QUERIES - keys.shape[2]].unique().tolist() == [empty_lse]


@pytest.mark.parametrize(("kernel", "dtype"), CASES)
def test_training_gets_the_output_and_every_gradient(kernel, dtype):
    inputs, upstream = draw_inputs(kernel, dtype)
    output, lse = recipe(kernel, inputs)
    gradients = torch.autograd.grad(output, inputs, upstream)
    assert_close((output, *gradients), in_float64(kernel, inputs, upstream))

    empty = ~mask_of(kernel, inputs[1][:, :, PARTS[1]]).any(-1)
    assert torch.equal(lse.isneginf(), empty.expand_as(lse))
    assert not output[:, :, empty].any()
    assert not gradients[0][:, :, empty].any()


@pytest.mark.parametrize(("kernel", "dtype"), CASES)
def test_inference_gets_the_output(kernel, dtype):
    inputs, upstream = draw_inputs(kernel, dtype)
    with torch.no_grad():
        output, _ = recipe(kernel, inputs)
    assert_close([output], in_float64(kernel, inputs, upstream)[:1])


def test_only_training_calls_the_kernel_twice():
    inputs, _ = draw_inputs(cpu, torch.float32)
    for training, calls in ((False, 1), (True, 2)):
        kernel = mock.Mock(wraps=cpu)
        with torch.set_grad_enabled(training):
            page().attention_state(kernel, *inputs, scale=SCALE)
        assert kernel.call_count == calls


@pytest.mark.parametrize("trained", range(3), ids=["query", "keys", "values"])
def test_one_input_may_be_trained_alone(trained):
    inputs, upstream = draw_inputs(cpu, torch.float32)
    output, _ = recipe(cpu, [x if i == trained else x.detach() for i, x in enumerate(inputs)])
    output.backward(upstream)
    assert_close([inputs[trained].grad], [in_float64(cpu, inputs, upstream)[1 + trained]])


def test_the_kernels_own_lse_spoils_the_gradients_of_the_query_and_keys():
    inputs, upstream = draw_inputs(cpu, torch.float32)
    states = []
    for query, keys, values in split(*inputs):
        output, lse = cpu(query, keys, values, SCALE)
        # As a leaf, lse passes no gradient on and causes no warning.
        states.append((output, lse.masked_fill(~causal_mask(keys).any(-1), -INF).requires_grad_()))
    output, _ = merge(states)
    actual, expected = (
        (output, *torch.autograd.grad(output, inputs, upstream)),
        in_float64(cpu, inputs, upstream),
    )
    assert_close(actual[::3], expected[::3])
    assert min(map(error, actual[1:3], expected[1:3])) > 0.1


@torch.no_grad()
def test_an_empty_row_that_is_not_marked_spoils_the_output():
    inputs, _ = draw_inputs(cpu, torch.float32)
    states = [cpu(*part, SCALE) for part in split(*inputs)]
    assert error(merge(states)[0], recipe(cpu, inputs)[0]) > 0.1
    as_flash = [(output, lse.masked_fill(lse == 0, INF)) for output, lse in states]
    assert merge(as_flash)[0][:, :, : QUERIES - PARTS[0].stop].isnan().all()


def test_the_pages_example_is_causal_attention():
    inputs = page().query, page().keys, page().values
    assert_value(page().output, F.scaled_dot_product_attention(*map(exact, inputs), is_causal=True))


@on_ranks(2, 3)
def test_each_rank_may_hold_one_part_or_no_keys(device):
    kernel, world = cpu if device == "cpu" else efficient, dist.group.WORLD
    inputs, upstream = draw_inputs(kernel, torch.float32)
    part = mine([(0, 16), (16, 48), (48, 48)], world)
    query, keys, values = (
        inputs[0],
        *(x[:, :, part].detach().contiguous().requires_grad_() for x in inputs[1:]),
    )
    empty = ~causal_mask(keys).any(-1)
    output = page().attention_over_ranks(kernel, query, keys, values, world, scale=SCALE, empty=empty)
    output.backward(upstream)

    expected = in_float64(kernel, inputs, upstream)
    assert_close((output, query.grad), expected[:2])
    assert_close([vc.unshard(x.grad, 2, world) for x in (keys, values)], expected[2:])


@pytest.mark.gpu
def test_flex_attentions_results_merge_as_they_are():
    from torch.nn.attention.flex_attention import AuxRequest, flex_attention

    def causal(length):
        return lambda score, batch, head, query, key: torch.where(
            key <= query + length - QUERIES, score, -INF
        )

    inputs, upstream = draw_inputs(flash, torch.bfloat16)
    attend, states = torch.compile(flex_attention, dynamic=False), []
    for query, keys, values in split(*inputs):
        masked = causal(keys.shape[2])
        output, aux = attend(query, keys, values, masked, scale=SCALE, return_aux=AuxRequest(lse=True))
        assert torch.equal(aux.lse.isneginf(), ~causal_mask(keys).any(-1).expand(BATCH, HEADS, -1))
        states.append((output, aux.lse))
    output, _ = merge(states)
    assert_close(
        (output, *torch.autograd.grad(output, inputs, upstream)), in_float64(flash, inputs, upstream)
    )
