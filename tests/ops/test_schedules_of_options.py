"""Temperatures, `beta` and smoothing that change at every step: as floats and as 0-d tensors."""

import pytest
import torch
import torch.distributed as dist
from harness import NAN, Draw, on_ranks
from shards import assert_close, gradient
from test_bad_data import assert_fault
from torch._dynamo.testing import CompileCounterWithBackend

import vcollect as vc

TEMPERATURES, FRACTIONS = (2.0, 1.5, 1.0, 0.7, 4.0), (0.1, 0.5, 0.0, 1.0, 0.9)


def labels(x):
    return torch.arange(len(x), device=x.device)


def distillation(x, **options):
    return vc.token_loss(lambda stats: stats.kl - stats.logprob, x, labels(x), teacher=x.flip(0), **options)


def from_top_2(x, temperature):
    ids = torch.stack([labels(x), labels(x) + 1], -1)
    return vc.topk_kl_div(x, x.new_full(ids.shape, -1.5), ids, temperature=temperature)


# Each takes the logits and the option's value. The last word of its name is the option.
LOSSES = {
    "kl temperature": lambda x, value: vc.kl_div_with_logits(x, x.flip(0), temperature=value),
    "jsd temperature": lambda x, value: vc.jsd_with_logits(x, x.flip(0), temperature=value),
    "jsd beta": lambda x, value: vc.jsd_with_logits(x, x.flip(0), beta=value),
    "cross_entropy label_smoothing": lambda x, value: vc.cross_entropy(x, labels(x), label_smoothing=value),
    "token_stats temperature": lambda x, value: sum(vc.token_stats(x, labels(x), temperature=value)),
    "token_loss temperature": lambda x, value: distillation(x, temperature=value),
    "token_loss kl_temperature": lambda x, value: distillation(x, kl_temperature=value),
    "topk_kl_div temperature": from_top_2,
}
for_every_option = pytest.mark.parametrize("name", LOSSES)


def schedule(name):
    return TEMPERATURES if name.endswith("temperature") else FRACTIONS


def with_gradient(loss, x, value):
    x = x.detach().requires_grad_()
    result = loss(x, value)
    return result.detach(), gradient(result, x)


def assert_as_with_a_float(actual, name, x, value):
    for found, expected in zip(actual, with_gradient(LOSSES[name], x, value), strict=True):
        assert_close(found, expected)


@for_every_option
def test_a_tensor_gives_what_its_number_gives(device, backend, name):
    x = Draw(0, device).normal(4, 9)
    for value in schedule(name):
        for place in {"cpu", device}:
            actual = with_gradient(LOSSES[name], x, torch.tensor(value, device=place))
            assert_as_with_a_float(actual, name, x, value)


@for_every_option
def test_backward_uses_the_value_that_forward_saw(device, native_only, name):
    x, (first, second, *_) = Draw(0, device).normal(4, 9).requires_grad_(), schedule(name)
    option = torch.tensor(first, dtype=torch.float64, device=device)
    value = LOSSES[name](x, option)
    option.fill_(second)
    assert_as_with_a_float((value, gradient(value, x)), name, x, first)


@for_every_option
@pytest.mark.parametrize("kind", ["floats", "tensors"])
def test_a_schedule_compiles_at_most_two_graphs(device, native_only, name, kind):
    torch._dynamo.reset()
    x, counter = Draw(0, device).normal(4, 9), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(LOSSES[name], fullgraph=True, backend=counter)
    for value in schedule(name):
        option = value if kind == "floats" else torch.tensor(value, device=device)
        assert_as_with_a_float(with_gradient(compiled, x, option), name, x, value)
    assert counter.frame_count <= 2


@pytest.mark.gpu
@for_every_option
def test_a_cuda_graph_follows_a_tensor_between_replays(native_only, name):
    x, option = Draw(0, "cuda").normal(4, 9), torch.tensor(schedule(name)[0], device="cuda")
    with_gradient(LOSSES[name], x, option)  # compiles the kernels
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = with_gradient(LOSSES[name], x, option)
    for value in schedule(name):
        option.fill_(value)
        graph.replay()
        assert_as_with_a_float(actual, name, x, value)


@for_every_option
def test_a_tensor_that_cannot_be_an_option_is_named(name):
    x, option = Draw(0).normal(4, 9), name.split()[-1]
    with pytest.raises(ValueError, match=f"{option} is a tensor that requires a gradient"):
        LOSSES[name](x, torch.tensor(0.5, requires_grad=True))
    with pytest.raises(TypeError, match=rf"{option} is a Tensor of shape \(2,\)"):
        LOSSES[name](x, torch.ones(2))


@for_every_option
def test_a_tensor_out_of_range_is_a_fault(device, native_only, name):
    for value in (-1.0, NAN):
        option = torch.tensor(value, device=device)
        assert_fault(
            lambda x: LOSSES[name](x, option), Draw(0, device).normal(4, 9), f"{name.split()[-1]} is {value}"
        )


@on_ranks(2)
def test_checked_compares_the_ranks_tensors(device):
    x, split = Draw(dist.get_rank(), device).normal(4, 9), vc.Sharding(vocab=dist.group.WORLD)
    temperature = torch.tensor(1.0 + dist.get_rank(), device=device)
    with vc.checked(), pytest.raises(ValueError, match="disagree on temperature"):
        vc.kl_div_with_logits(x, -x, temperature=temperature, sharding=split)


@pytest.mark.parametrize(
    ("module", "option"),
    [
        (vc.nn.KLDivWithLogitsLoss, "temperature"),
        (vc.nn.JSDWithLogitsLoss, "beta"),
        (vc.nn.CrossEntropyLoss, "label_smoothing"),
    ],
)
def test_a_module_follows_the_tensor_that_it_was_given(device, native_only, module, option):
    x, value = Draw(0, device).normal(4, 9), torch.tensor(0.5, device=device)
    layer, other = module(**{option: value}), labels(x) if option == "label_smoothing" else -x
    value.fill_(0.25)
    assert_close(layer(x, other), module(**{option: 0.25})(x, other))
    with pytest.raises(ValueError, match=f"{option} is a tensor that requires a gradient"):
        module(**{option: torch.nn.Parameter(value)})
