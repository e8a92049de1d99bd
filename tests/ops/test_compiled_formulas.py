"""The statistics and the losses built from them, under torch.compile, `opcheck` and CUDA graphs."""

import pytest
import torch
from harness import Draw
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import vcollect as vc


def every_statistic(x, ids, weight):
    stats = vc.logit_stats(x, ids, entropy=True, argmax=True, teacher=x.flip(0), kl_temperature=2.0)
    return stats.logprob.sum(-1) + weight * stats.entropy + stats.kl + stats.logsumexp, stats.argmax


def formula(x, ids, weight):
    return vc.token_loss(
        lambda stats, weight: (weight * stats.logprob, stats.logsumexp), x, ids[:, 0], weight
    )


def from_top_2(x, ids, weight):
    return (vc.topk_kl_div(x, -1 - torch.stack([weight, weight], -1), ids, mask=weight > 0.2),)


def weighted(x, ids, weight):
    options = {"label_smoothing": 0.1, "z_loss": 0.1, "class_weight": x[0].detach().abs()}
    return (vc.cross_entropy(x, ids[:, 0], token_weight=weight, **options),)


for_every_loss = pytest.mark.parametrize("loss", [every_statistic, formula, from_top_2, weighted])


def inputs(device, rows, classes, seed=0):
    draw, first = Draw(seed, device), (torch.arange(rows, device=device) + seed) % (classes - 1)
    ids = torch.stack([first, first + 1], -1)
    ids[1] = -100
    return draw.normal(rows, classes), ids, draw.normal(rows).sigmoid()


def with_gradients(loss, x, ids, weight):
    x, weight = x.detach().requires_grad_(), weight.detach().requires_grad_()
    results = loss(x, ids, weight)
    return *(result.detach() for result in results), *torch.autograd.grad(results[0].sum(), (x, weight))


@for_every_loss
def test_one_graph_serves_every_shape(device, native_only, loss):
    torch._dynamo.reset()
    compiled = torch.compile(loss, fullgraph=True, dynamic=True, backend="aot_eager")
    for index, shape in enumerate([(5, 33), (7, 40)]):
        arguments = inputs(device, *shape)
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            torch.testing.assert_close(with_gradients(compiled, *arguments), with_gradients(loss, *arguments))


def as_layer(x):
    return vc.LinearLogits(x, torch.eye(x.shape[-1], device=x.device), chunk_size=2)


@pytest.mark.parametrize("logits_of", [torch.clone, as_layer])
def test_a_graph_break_in_fn(device, native_only, logits_of):
    def fn(stats, weight):
        torch._dynamo.graph_break()
        return weight * stats.logprob.sum(-1)

    def loss(x, ids, weight):
        return (2 * vc.token_loss(fn, logits_of(x), ids, weight),)

    torch._dynamo.reset()
    compiled, arguments = torch.compile(loss, backend="aot_eager"), inputs(device, 5, 33)
    torch.testing.assert_close(with_gradients(compiled, *arguments), with_gradients(loss, *arguments))


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x, ids, _: vc.token_loss(lambda stats: stats.logprob, x, ids), "the loss of fn has shape"),
        (lambda x, ids, _: vc.topk_kl_div(x, x, ids), "teacher_logprobs has shape"),
        (lambda x, ids, w: vc.cross_entropy(x, ids[:, 0], token_weight=w[1:]), "token_weight has shape"),
    ],
)
def test_a_graph_break_for_a_bad_argument_still_names_it(loss, message):
    torch._dynamo.reset()
    with pytest.raises(ValueError, match=message):
        torch.compile(loss, backend="aot_eager")(*inputs("cpu", 5, 33))


@for_every_loss
def test_opcheck(device, native_only, loss):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            if operator.namespace == "vcollect":
                calls.append((operator, tree_map_only(torch.Tensor, torch.detach, args)))
            return operator(*args, **(kwargs or {}))

    with Record():
        with_gradients(loss, *inputs(device, 5, 9))
    assert len(calls) >= 2
    for operator, args in calls:
        assert set(torch.library.opcheck(operator, args).values()) == {"SUCCESS"}


@pytest.mark.gpu
@for_every_loss
@pytest.mark.parametrize("shape", [(8, 70000), (600, 8)], ids=["wide", "narrow"])
def test_a_cuda_graph_replays_on_new_data(native_only, loss, shape):
    static, fresh = (inputs("cuda", *shape, seed) for seed in (0, 1))
    expected = with_gradients(loss, *fresh)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        actual = with_gradients(loss, *static)
    for old, new in zip(static, fresh, strict=True):
        old.copy_(new)
    graph.replay()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
