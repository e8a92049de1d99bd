"""Cross-entropy's `z_loss`, `token_weight` and `class_weight`."""

import pickle

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import NAN, Draw, counting_collectives, exact, on_ranks
from shards import assert_close, gradient, shards
from test_bad_data import assert_fault
from test_bad_input import assert_still_usable

import vcollect as vc

X, Y = torch.linspace(0, 1, 12).view(3, 4), torch.tensor([0, -100, 3])
WEIGHT = torch.tensor([0.5, 1, 0, 2])


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_class_weight_is_torchs_weight(device, backend, reduction, smoothing):
    x, labels, weight = X.to(device, copy=True).requires_grad_(), Y.to(device), WEIGHT.to(device)
    options, wide = {"reduction": reduction, "label_smoothing": smoothing}, exact(x)
    value = vc.cross_entropy(x, labels, class_weight=weight, **options)
    expected = F.cross_entropy(wide, labels, weight.double(), **options)
    assert_close(value, expected)
    assert_close(gradient(value, x), gradient(expected, wide))


def test_with_token_weight_the_mean_still_divides_by_the_rows_that_count(device, backend):
    x, labels, weight = X.to(device), Y.to(device), torch.tensor([3, NAN, 0], device=device)
    assert_close(vc.cross_entropy(x, labels, token_weight=weight), 3 * F.cross_entropy(x[0], labels[0]) / 2)


def test_z_loss_alone(device, backend):
    x, labels = X.to(device, copy=True).requires_grad_(), Y.to(device)
    value, wide = vc.cross_entropy(x, labels, z_loss=0.1), exact(x)
    expected = F.cross_entropy(wide, labels) + 0.1 * wide.logsumexp(-1)[labels >= 0].square().mean()
    assert_close(value, expected)
    assert_close(gradient(value, x), gradient(expected, wide))


@on_ranks(1, 4)
def test_all_of_them_on_uneven_empty_and_padded_shards(device):
    draw = Draw(0, device)
    logits, token_weight, class_weight = (
        exact(draw.normal(9, 37)),
        exact(draw.normal(9)),
        draw.normal(37).abs(),
    )
    labels = torch.tensor([0, 36, -100, 5, 5, 20, -100, 31, 12], device=device)
    counts = labels >= 0
    rows = F.cross_entropy(logits, labels, class_weight.double(), reduction="none", label_smoothing=0.1)
    rows = token_weight * (rows + 0.01 * logits.logsumexp(-1).square()) * counts
    for shard in shards(draw, 9, 37):
        x = shard.leaf(logits.float().where(counts[:, None], NAN))
        my_weight = token_weight.detach().float()[shard.rows].requires_grad_()
        for options, expected in [
            ({}, rows.sum() / class_weight[labels[counts]].sum()),
            ({"denominator": 20}, rows.sum() / 20),
            ({"reduction": "none"}, rows),
        ]:
            value = vc.cross_entropy(
                *(x, labels[shard.rows]),
                label_smoothing=0.1,
                z_loss=0.01,
                token_weight=my_weight,
                class_weight=class_weight,
                sharding=shard.sharding,
                **options,
            )
            assert_close(value, expected[shard.rows] if expected.ndim else expected)
            assert_close(gradient(value, x), shard.of(gradient(expected, logits)))
            assert_close(gradient(value, my_weight), gradient(expected, token_weight)[shard.rows])


@on_ranks(2)
def test_one_collective_forward_and_none_backward(device):
    x, split = (X.to(device) + dist.get_rank()).requires_grad_(), vc.Sharding(vocab=dist.group.WORLD)
    weights = {"token_weight": X[:, 1].to(device), "class_weight": WEIGHT.repeat(2).to(device)}
    with counting_collectives() as calls:
        loss = vc.cross_entropy(x, Y.to(device), label_smoothing=0.1, z_loss=0.1, sharding=split, **weights)
        assert len(calls) == 1
        loss.backward()
        assert len(calls) == 1


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"z_loss": -1}, ValueError, "z_loss is -1"),
        ({"z_loss": NAN}, ValueError, "z_loss is nan"),
        ({"token_weight": X}, ValueError, r"token_weight has shape \(3, 4\)"),
        ({"token_weight": 2.0}, TypeError, "token_weight is float"),
        ({"token_weight": X[:, 0].to("meta")}, ValueError, "token_weight is on meta"),
        ({"class_weight": WEIGHT[:3]}, ValueError, "class_weight has"),
        ({"class_weight": X}, ValueError, r"class_weight has shape \(3, 4\)"),
        ({"class_weight": WEIGHT.clone().requires_grad_()}, ValueError, "class_weight .*gradient"),
    ],
)
def test_a_bad_argument_is_named(options, error, message):
    with pytest.raises(error, match=message):
        vc.cross_entropy(X, Y, **options)


@on_ranks(2)
def test_bad_class_weights_reach_every_rank(device):
    x, labels, split = X.to(device) + dist.get_rank(), Y.to(device), vc.Sharding(vocab=dist.group.WORLD)
    whole = WEIGHT.repeat(2).to(device)
    assert_fault(
        lambda x: vc.cross_entropy(x, labels, class_weight=-whole, sharding=split), x, "class_weight"
    )
    for weight in (whole[:4], whole + dist.get_rank()):  # only this rank's part, and not the same on all
        with vc.checked(), pytest.raises(ValueError, match="class_weight"):
            vc.cross_entropy(x, labels, class_weight=weight, sharding=split)
    assert_still_usable(device)


def test_the_module_keeps_class_weight_as_a_buffer_outside_its_state(device, backend):
    layer = vc.nn.CrossEntropyLoss(z_loss=0.1, class_weight=WEIGHT).to(device)
    x, labels, token_weight = X.to(device), Y.to(device), X[:, 1].to(device)
    weights = {"token_weight": token_weight, "class_weight": WEIGHT.to(device)}
    expected = vc.cross_entropy(x, labels, z_loss=0.1, denominator=5, **weights)
    assert layer(x, labels, 5, token_weight=token_weight) == expected
    assert (list(dict(layer.named_buffers())), layer.state_dict()) == (["class_weight"], {})


@pytest.mark.parametrize(
    "options", [{"z_loss": -1}, {"class_weight": X}, {"class_weight": torch.nn.Parameter(WEIGHT)}]
)
def test_the_module_checks_its_options(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        vc.nn.CrossEntropyLoss(**options)


def test_a_module_pickled_without_these_options_still_runs(backend):
    old = vc.nn.CrossEntropyLoss(label_smoothing=0.1)
    del old.z_loss, old.class_weight
    old._names = ("ignore_index", "label_smoothing", "reduction")
    layer = pickle.loads(pickle.dumps(old))
    assert_close(layer(X, Y), F.cross_entropy(X.double(), Y, label_smoothing=0.1))
    layer.z_loss, layer.class_weight = 0.1, WEIGHT
    assert layer(X, Y) == vc.cross_entropy(X, Y, label_smoothing=0.1, z_loss=0.1, class_weight=WEIGHT)


def test_a_scheduled_smoothing_of_0_ignores_masked_classes(device):
    logits = torch.tensor([[2.0, -torch.inf, 1, -1]], device=device)
    labels, weight = torch.tensor([2], device=device), torch.tensor([1.0, 2, 3, 4], device=device)

    def loss(smoothing):
        return vc.cross_entropy(logits, labels, class_weight=weight, label_smoothing=smoothing)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    expected = F.cross_entropy(logits.double(), labels, weight.double())
    assert_close(compiled(torch.zeros((), device=device)), expected)


def test_labels_whose_weights_are_all_0_give_0(device):
    logits = torch.tensor([[2.0, 0, 1]], device=device, requires_grad=True)
    labels, weight = torch.tensor([1], device=device), torch.tensor([1.0, 0, 3], device=device)
    loss = vc.cross_entropy(logits, labels, class_weight=weight, label_smoothing=0.1)
    loss.backward()
    assert loss == 0
    assert not logits.grad.any()
