import subprocess
import sys
import types
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import DTYPES, NAN, Draw, assert_gradient, assert_value, counting_collectives, exact, on_ranks

import vcollect as vc
from vcollect.compat.megatron import patch, unpatch, vocab_parallel_cross_entropy

STATE = "megatron.core.parallel_state"


def check_against_float64(whole, target, alpha, group, **options):
    """The label keeps 1 - α of the target distribution, and the other classes share α."""
    size, upstream = whole.shape[-1], Draw(1, whole.device).normal(*target.shape)
    x, leaf = vc.shard(whole, -1, group).clone().requires_grad_(), exact(whole)
    loss = vocab_parallel_cross_entropy(x, target, alpha, **options)
    loss.backward(upstream)

    wanted = torch.full_like(leaf, alpha / max(size - 1, 1)).scatter(-1, target[..., None], 1 - alpha)
    expected = -(wanted * leaf.log_softmax(-1)).sum(-1)
    expected.backward(upstream.double())
    assert loss.dtype == torch.float32
    assert torch.equal(x, vc.shard(whole, -1, group))
    assert_value(loss, expected)
    scale = upstream[..., None] * (leaf.softmax(-1) + wanted)
    assert_gradient(x.grad, vc.shard(leaf.grad, -1, group), vc.shard(scale, -1, group))


def use_megatron(monkeypatch, find_group):
    """Stands in for an imported Megatron, whose getter asserts unless it is told not to."""

    def getter(check_initialized=True):
        assert find_group() is not None or not check_initialized
        return find_group()

    monkeypatch.setitem(sys.modules, STATE, types.SimpleNamespace(get_tensor_model_parallel_group=getter))


@on_ranks(1, 2, 3)
def test_smoothing_is_shared_by_the_other_classes_of_the_whole_vocabulary(device):
    draw, world = Draw(0, device), dist.group.WORLD
    target = torch.arange(12, device=device).view(4, 3)
    for dtype in DTYPES:
        for alpha in (0.0, 0.1, 0.99):  # the last is 1.08 to torch
            check_against_float64(draw.logits(4, 3, 12).to(dtype), target, alpha, world, tp_group=world)


@on_ranks(1, 2)
def test_each_rank_may_hold_a_single_class(device):
    world = dist.group.WORLD
    target = torch.arange(3, device=device) % world.size()
    check_against_float64(Draw(0, device).normal(3, world.size()), target, 0.3, world, tp_group=world)


@on_ranks(1, 2)
def test_a_row_labelled_minus_100_is_not_read(device):
    x = torch.full((2, 4), NAN, device=device, requires_grad=True)
    loss = vocab_parallel_cross_entropy(x, torch.full((2,), -100, device=device), 0.1, dist.group.WORLD)
    loss.sum().backward()
    assert not loss.any()
    assert not x.grad.any()


@on_ranks(2)
def test_it_makes_one_collective(device):
    x, target = torch.zeros(2, 4, device=device, requires_grad=True), torch.arange(2, device=device)
    with counting_collectives() as calls:
        vocab_parallel_cross_entropy(x, target, 0.1, dist.group.WORLD).sum().backward()
    assert len(calls) == 1


@on_ranks(2)
def test_the_loss_can_be_masked_in_place(device):
    x, target = torch.zeros(2, 4, device=device, requires_grad=True), torch.arange(2, device=device)
    loss = vocab_parallel_cross_entropy(x, target, tp_group=dist.group.WORLD)
    loss *= target
    loss.sum().backward()
    assert x.grad.any(-1).tolist() == [False, True]


@on_ranks(2)
def test_unequal_shards_are_a_fault(device):
    x, target = torch.zeros(2, 4 - dist.get_rank(), device=device), torch.arange(2, device=device)
    if device == "cpu":
        with pytest.raises(ValueError, match="do not tile"):
            vocab_parallel_cross_entropy(x, target, 0.1, dist.group.WORLD)
    else:
        assert vocab_parallel_cross_entropy(x, target, 0.1, dist.group.WORLD).isnan().all()


@on_ranks(2)
def test_one_ranks_bad_smoothing_raises_on_every_rank_when_checked(device):
    x, target = torch.zeros(2, 4, device=device), torch.arange(2, device=device)
    for bad in (1.0, -0.1, NAN):
        with vc.checked(), pytest.raises(ValueError, match=r"label_smoothing is .*\[0, 1\)"):
            vocab_parallel_cross_entropy(x, target, bad if dist.get_rank() else 0.1, dist.group.WORLD)


@on_ranks(1)
def test_bad_arguments_are_named(device):
    x, target = torch.zeros(2, 4, device=device), torch.arange(2, device=device)
    for bad in (x[0, 0], x[:, :0], x.long(), None):
        with pytest.raises((TypeError, ValueError), match="vocab_parallel_logits"):
            vocab_parallel_cross_entropy(bad, target, tp_group=dist.group.WORLD)
    with pytest.raises(TypeError, match="tp_group is str"):
        vocab_parallel_cross_entropy(x, target, tp_group="tp")


def test_the_group_is_megatrons_unless_one_is_given(device, monkeypatch):
    pairs = {}
    use_megatron(monkeypatch, lambda: pairs[dist.get_rank()])

    def body():
        pair = pairs[dist.get_rank()] = dist.new_subgroups(2)[0]
        target, world = torch.tensor([0, 3, 7], device=device), dist.group.WORLD
        check_against_float64(Draw(dist.get_rank() // 2, device).normal(3, 8), target, 0.1, pair)
        check_against_float64(Draw(0, device).normal(3, 8), target, 0.1, world, tp_group=world)

    vc.virtual.run(body, 4)


def test_it_says_so_if_megatron_is_not_initialised(monkeypatch):
    use_megatron(monkeypatch, lambda: None)
    with pytest.raises(ValueError, match=r"tp_group is None.*not initialised"):
        vocab_parallel_cross_entropy(torch.zeros(2, 4), torch.arange(2))


@pytest.mark.parametrize("function", [patch, unpatch])
def test_what_is_not_megatrons_model_is_named(function):
    for model in (torch.nn.Linear(1, 1), [torch.nn.Linear(1, 1)]):
        with pytest.raises(ValueError, match="Linear, which holds no GPTModel"):
            function(model)
    for model in (None, [], ["gpt"]):
        with pytest.raises(TypeError, match="expected a module, or a list"):
            function(model)


def test_it_does_not_import_an_installed_megatron(tmp_path):
    (tmp_path / "megatron.py").write_text("raise SystemExit('imported')")
    code = (
        f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import torch, vcollect.compat as compat\n"
        "compat.megatron.vocab_parallel_cross_entropy(torch.zeros(2, 4), torch.arange(2))"
    )
    root = Path(__file__).parents[2]
    result = subprocess.run([sys.executable, "-c", code], cwd=root, capture_output=True, text=True)
    assert "ValueError: tp_group is None" in result.stderr
