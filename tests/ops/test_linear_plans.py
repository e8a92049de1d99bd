"""The ways in which a loss over `LinearLogits` cuts up its work, and what each keeps in memory."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, exact, on_ranks
from logit_functions import draw_layer, draw_rows, map_tensors, tensors_of
from test_linear_logits import Work, cast, check, inputs, products, trained

import vcollect as vc
from vcollect import _backend
from vcollect._ops.linear import blocks, chunks, gradients, totals
from vcollect._ops.linear.plan import ChunkPlan


@pytest.fixture
def cuts(monkeypatch):
    """The classes of each block of the vocabulary."""
    seen, cut = [], blocks.blocks
    monkeypatch.setattr(blocks, "blocks", lambda *x: (seen.append(each[0]) or each for each in cut(*x)))
    return seen


@pytest.mark.parametrize("name", ["cross_entropy", "token_stats", "token_loss", "kl", "reverse_kl", "jsd"])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_backward_by_blocks_of_the_vocabulary(device, backend, cuts, name, skip_ignored):
    check((name, "none"), *inputs(device, classes=41, chunk_size=2, skip_ignored=skip_ignored))
    assert len(cuts) > 2
    assert [index for cut in cuts for index in range(cut.start, cut.stop)] == list(range(41))


@pytest.mark.parametrize(
    ("reduction", "rows", "chunk_size"), [("none", 16, 4), ("mean", 16, 16), ("mean", 40, None)]
)
def test_blocks_and_whole_logits_need_no_fp32_gradient_of_the_weight(
    device, native_only, reduction, rows, chunk_size
):
    layer = cast(
        draw_layer(Draw(0, device), (rows,), 9000, 64, bias=False, chunk_size=chunk_size), torch.bfloat16
    )
    with Work() as work:
        vc.cross_entropy(layer, torch.arange(rows, device=device), reduction=reduction).sum().backward()
    assert work.largest_fp32 < layer.weight.numel() / 2


def test_logits_are_kept_whole_by_the_number_of_rows_that_count(device, native_only):
    layer = cast(
        draw_layer(Draw(0, device), (64,), 9000, 64, bias=False, chunk_size=16, skip_ignored=True),
        torch.bfloat16,
    )
    labels = torch.arange(64, device=device)
    labels[16:] = -100
    assert products(lambda: vc.cross_entropy(layer, labels), layer) == 3 / 4
    with Work() as work:
        vc.cross_entropy(layer, labels).backward()
    assert work.largest_fp32 < layer.weight.numel() / 2


@pytest.mark.parametrize("size", [1e-20, 1, 1e20])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_the_hidden_gradient_has_no_fp32_copy_and_is_as_good_as_rounded_once(
    device, backend, size, skip_ignored
):
    draw = Draw(0, device)
    layer = cast(
        draw_layer(draw, (300,), 16, 64, bias=False, chunk_size=20, skip_ignored=skip_ignored), torch.bfloat16
    )
    layer = dataclasses.replace(
        layer, weight=torch.zeros_like(layer.weight).copy_(layer.weight.detach() * size)
    )
    layer.hidden.detach().zero_()  # so that the gradient of the logits is exact in bf16
    labels, wide = draw_rows(draw, (300,), 16).labels, exact(layer.hidden)
    with Work() as work:
        (found,) = torch.autograd.grad(vc.cross_entropy(layer, labels) * 0.7, layer.hidden)
    (wanted,) = torch.autograd.grad(
        F.cross_entropy(F.linear(wide, layer.weight.double()), labels) * 0.7, wide
    )
    assert (found - wanted).norm() < 1.02 * (wanted.bfloat16() - wanted).norm()
    assert backend == "torch" or work.largest_fp32 < layer.hidden.numel() / 4


@pytest.mark.parametrize(("classes", "vocab_size"), [(700, None), (1100, 1001), (1100, 300), (200, None)])
def test_a_weights_gradient_from_two_halves_has_the_same_bits(
    device, backend, monkeypatch, classes, vocab_size
):
    layer = cast(draw_layer(Draw(0, device), (12,), classes, 24, chunk_size=5), torch.bfloat16)
    labels = torch.arange(12, device=device) * ((vocab_size or classes) // 12)
    found = []
    for fewest in (1 << 40, 0):
        monkeypatch.setattr(totals, "_FEWEST_TO_HALVE", fewest)
        loss = vc.cross_entropy(layer, labels, sharding=vc.Sharding(vocab_size=vocab_size)) * 3
        found += [torch.autograd.grad(loss, tensors_of(layer), retain_graph=keep) for keep in (True, False)]
    assert all(all(map(torch.equal, each, found[0])) for each in found)
    if classes > 256:  # the last lies where the first half of the sums was
        assert found[0][1].nbytes < found[-1][1].untyped_storage().nbytes() < 2 * found[0][1].nbytes


@pytest.mark.parametrize(
    ("rows", "sizes"), [(2048, [2048]), (2500, [2500]), (6560, [2304, 2304, 1952]), (16384, [2048] * 8)]
)
def test_default_chunks_leave_no_small_last_one(rows, sizes):
    plan = ChunkPlan((), (), None, 2048, False, torch.float32, True, evens_chunks=True)
    assert [len(x) for x in torch.arange(rows).split(chunks.chunk_size(plan, rows))] == sizes
    assert chunks.chunk_size(plan._replace(evens_chunks=False), rows) == 2048


@on_ranks(2)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_the_weights_product_runs_during_the_hidden_gradients_sum(device, monkeypatch, reduction):
    student, _, rows = inputs(device, (4,), 32, chunk_size=2)
    world, events, all_reduce, add_product = dist.group.WORLD, [], dist.all_reduce, gradients.add_product

    class Started:
        def __init__(self, x, **options):
            events.append("start")
            self.work = all_reduce(x, **options)

        def wait(self):
            events.append("wait")
            self.work.wait()

    def noted(total, *operands, first):
        events.append("hidden" if len(total) <= 4 else "weight")
        add_product(total, *operands, first=first)

    monkeypatch.setattr(dist, "all_reduce", Started)
    monkeypatch.setattr(gradients, "add_product", noted)
    own = trained(map_tensors(lambda x: x if x is student.hidden else vc.shard(x, 0, world), student), 1, 1)
    vc.cross_entropy(
        own, rows.labels, reduction=reduction, sharding=vc.Sharding(vocab=world, vocab_size=32)
    ).sum().backward()
    assert events[-4:] == ["hidden", "start", "weight", "wait"]
    assert events.count("start") == (2 if reduction == "mean" else 1)


def simple(device, chunk_size, dtype=torch.bfloat16):
    layer = cast(draw_layer(Draw(0, device), (12,), 70, bias=False, chunk_size=chunk_size), dtype)
    return layer, torch.arange(12, device=device)


@pytest.mark.parametrize("chunk_size", [4, None])
def test_a_backward_that_failed_halfway_does_not_run_on_what_it_overwrote(device, chunk_size):
    loss = vc.cross_entropy(*simple(device, chunk_size), reduction="mean" if chunk_size else "none")
    run, upstream = _backend.run, torch.ones_like(loss)

    def failing(*arguments):
        run(*arguments)
        raise torch.OutOfMemoryError

    with mock.patch.object(_backend, "run", failing), pytest.raises(torch.OutOfMemoryError):
        loss.backward(upstream)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward(upstream)


@pytest.mark.parametrize("chunk_size", [4, None])
def test_what_a_saved_tensors_hook_hands_back_is_left_as_it_is(device, chunk_size):
    (layer, labels), handed = simple(device, chunk_size, torch.float32), []
    with torch.autograd.graph.saved_tensors_hooks(
        torch.Tensor.detach, lambda x: handed.append((x, x.clone())) or x
    ):
        loss = vc.cross_entropy(layer, labels)
    loss.backward()
    assert handed
    assert all(torch.equal(*each) for each in handed)


@pytest.mark.parametrize("chunk_size", [4, None])
def test_a_reduced_loss_needs_its_labels_no_more_and_gives_an_unused_argument_zeros(device, chunk_size):
    layer, labels = simple(device, chunk_size)
    wanted = torch.autograd.grad(vc.cross_entropy(layer, labels), tensors_of(layer))
    loss, unused = vc.cross_entropy(layer, labels), torch.ones(12, device=device, requires_grad=True)
    labels.zero_()
    assert all(map(torch.equal, torch.autograd.grad(loss, tensors_of(layer)), wanted))
    vc.token_loss(lambda stats, _: stats.logprob, layer, labels, unused).backward()
    assert not unused.grad.any()


@on_ranks(2)
@pytest.mark.parametrize("classes", [8, 40])
def test_only_one_ranks_shard_is_trained(device, classes):
    student, _, rows = inputs(device, classes=classes, chunk_size=3)
    world = dist.group.WORLD
    own = trained(
        map_tensors(lambda x: x if x is student.hidden else vc.shard(x, 0, world), student), 1, world.rank()
    )
    found = [
        torch.autograd.grad(vc.token_stats(x, rows.labels, sharding=sharding).logprob.sum(), x.hidden)
        for x, sharding in ((own, vc.Sharding(vocab=world, vocab_size=classes)), (student, None))
    ]
    torch.testing.assert_close(*found)


def test_the_default_chunks_compile_whole_for_any_shape(device, native_only):
    layer, labels = simple(device, None)

    def loss(hidden, weight):
        return vc.cross_entropy(vc.LinearLogits(hidden, weight), labels)

    torch._dynamo.reset()
    compiled = torch.compile(loss, backend="eager", fullgraph=True, dynamic=True)
    torch.testing.assert_close(compiled(*tensors_of(layer)), loss(*tensors_of(layer)))
