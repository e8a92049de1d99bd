"""The kit passes correct parallel models, names the module of a bug, and says what it cannot compare."""

import copy
import functools
import threading

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import NAN
from parallel_models import (
    LABELS,
    TOKENS,
    WIDTH,
    AllReduce,
    LanguageModel,
    by_hand,
    check,
    cross_entropy,
    failure,
    fsdp,
    mesh_for,
    my_shard,
    on_2d_mesh,
    on_my_rows,
    sequence_parallel,
    tensor_parallel,
    world,
)
from real_ranks import ROOT
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.fsdp import MixedPrecisionPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    RowwiseParallel,
    loss_parallel,
    parallelize_module,
)
from torch.nn.parallel import DistributedDataParallel as DDP

import vcollect as vc
from vcollect.testing import assert_model_matches_single_device

X, Y = torch.randn(2, 8, WIDTH, generator=torch.Generator().manual_seed(0))


def mse(model, x, y):
    return F.mse_loss(model(x), y)


def around(make_layer):
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Linear(WIDTH, WIDTH), make_layer(), nn.ReLU(inplace=True), nn.Linear(WIDTH, WIDTH)
    )


def first(module, direction):
    return f"the first module that differs is {module}, in {direction}\n"


# Correct models


@pytest.mark.parametrize(
    ("parallelize", "dim"),
    [(DDP, 0), (fsdp, 0), (tensor_parallel, None), (sequence_parallel, None), (by_hand, None)],
)
def test_correct_models_pass(device, parallelize, dim):
    inputs = [TOKENS.to(device), LABELS.to(device)]
    check(parallelize, LanguageModel().to(device), inputs=inputs, dim=dim)


def test_fsdp_around_tensor_parallelism_passes():
    check(on_2d_mesh(tensor_parallel), loss_fn=on_my_rows, dim=None, world_sizes=[4])


def test_the_callers_model_inputs_and_generator_are_untouched():
    model, x = around(lambda: nn.BatchNorm1d(WIDTH)), X.clone().requires_grad_()
    state, random_state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    failure(DDP, model, lambda model, x, y: mse(model, x.mul_(2), y), [x, Y], dim=0)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert all(each.grad is None for each in (x, *model.parameters()))
    assert x.equal(X)
    assert torch.get_rng_state().equal(random_state)
    assert not any(module._forward_hooks for module in model.modules())


@pytest.mark.parametrize("parallelize", [functools.partial(DDP, find_unused_parameters=True), fsdp])
def test_tied_frozen_and_unused_parameters_pass(parallelize):
    model = LanguageModel(tied=True)
    model.blocks[0].up.requires_grad_(False)
    model.unused = nn.Linear(2, 2)
    check(parallelize, model, dim=0)


class FusedGate(nn.Module):
    """Two column-parallel weights in one parameter, which is transposed, padded and renamed."""

    def __init__(self, gated):
        super().__init__()
        gate, up = (my_shard(linear.weight, 0, world()) for linear in (gated.gate, gated.up))
        self.fused = nn.Parameter(F.pad(torch.cat([gate, up]).T, (0, 3)))
        self.down = my_shard(gated.down.weight, 1, world())

    def forward(self, x):
        gate, up = (x @ self.fused)[:, :-3].chunk(2, 1)
        return AllReduce.apply(F.linear(F.silu(gate) * up, self.down), world(), False)


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.gate, self.up, self.down = (nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(3))
        nn.init.constant_(self.gate.weight, 0.1)  # its values do not tell where a shard belongs

    def forward(self, x):
        return self.down(F.silu(self.gate(x)) * self.up(x))


def test_fused_transposed_and_padded_weights_are_followed():
    def halved_gradient(gated):
        fused = FusedGate(gated)
        fused.fused.register_hook(lambda gradient: torch.cat([gradient[:, :4] / 2, gradient[:, 4:]], 1))
        return fused

    check(FusedGate, Gated(), mse, [X, Y], dim=None)
    message = failure(halved_gradient, Gated(), mse, [X, Y], dim=None)
    assert first("`gate` (Linear)", "backward") in message
    assert "1/2 of the plain model's" in message


def test_loss_fn_may_call_backward_itself():
    def loss_fn(model, tokens, labels):
        with loss_parallel():
            loss = cross_entropy(model, tokens, labels)
            loss.backward()
        return loss.detach()

    def parallelize(model):
        return parallelize_module(model, mesh_for(model), {"head": ColwiseParallel(use_local_output=False)})

    check(parallelize, loss_fn=loss_fn, dim=None)


def test_a_gradient_that_is_only_rounding_noise_passes():
    class Centered(nn.Module):  # the bias before it has a gradient of 0, but for rounding
        def forward(self, x):
            return x - vc.replicate(vc.unshard(x, 0, world()).mean(0), world())

    check(DDP, around(Centered), mse, [X, Y], dim=0)
    check(DDP, around(Centered), mse, [X, Y], dim=0, rtol=1e-4)


# Planted bugs


def test_batch_norm_under_ddp(device):
    model, inputs = around(lambda: nn.BatchNorm1d(WIDTH)).to(device), [X.to(device), Y.to(device)]
    message = failure(DDP, model, mse, inputs, dim=0)
    assert first("`1` (BatchNorm1d)", "forward") in message
    assert "likely cause: batch norm takes its statistics from each rank's own rows" in message
    place, _, cause = message.splitlines()
    assert f"AssertionError: {place}\n  ...\n{cause}\n" in (ROOT / "docs" / "testing.md").read_text()
    check(DDP, model.eval(), mse, inputs, dim=0)


def test_a_norms_gradient_that_is_not_summed_under_sequence_parallelism():
    message = failure(functools.partial(sequence_parallel, norms=False), dim=None)
    assert first("`blocks.1.norm` (LayerNorm)", "backward") in message
    assert "the gradient of `blocks.1.norm.weight` differs" in message
    assert "likely cause: the gradient is not summed over the ranks" in message


@pytest.mark.parametrize(
    ("bug", "module", "direction", "cause", "on_2d"),
    [
        ("bias on every rank", "down", "forward", "the bias is added on every rank", False),
        ("no all-reduce", "down", "forward", "the all-reduce is missing", False),
        ("input gradient not summed", "up", "backward", "needs an all-reduce in backward", False),
        ("gradient summed", "down", "backward", "2× the plain model's", True),
    ],
)
def test_bugs_in_hand_written_layers(bug, module, direction, cause, on_2d):
    if on_2d:
        message = failure(on_2d_mesh(by_hand, bug=bug), loss_fn=on_my_rows, dim=None, world_sizes=[4])
    else:
        message = failure(functools.partial(by_hand, bug=bug), dim=None)
    assert first(f"`blocks.1.{module}` (Linear)", direction) in message
    assert cause in message.partition("likely cause")[2]


@pytest.mark.parametrize(
    ("bug", "module", "direction"),
    [("bias on every rank", "down", "forward"), ("input gradient not summed", "up", "backward")],
)
def test_wrappers_do_not_change_the_names(bug, module, direction):
    def parallelize(model):
        model.blocks = nn.Sequential(*map(checkpoint_wrapper, by_hand(model, bug=bug).blocks))
        return nn.Sequential(model)

    message = failure(parallelize, dim=None)
    assert first(f"`blocks.1.{module}` (Linear)", direction) in message


def test_gradients_that_are_never_averaged():
    message = failure(lambda model: model, dim=0)
    assert first("`head` (Linear)", "backward") in message
    assert "not averaged over the ranks" in message


def test_uneven_shards_need_a_loss_over_all_rows():
    def over_all_rows(model, tokens, labels):
        sharding = vc.Sharding(batch=world(), grad_sync="mean")
        return vc.cross_entropy(model(tokens).flatten(0, 1), labels.flatten(), sharding=sharding)

    inputs = [TOKENS[:3], LABELS[:3]]
    message = failure(DDP, inputs=inputs, dim=0)
    assert "no module differs in forward, so look at loss_fn" in message
    assert "a mean of means" in message
    check(DDP, loss_fn=over_all_rows, inputs=inputs, dim=0, world_sizes=[2, 4])


def test_a_summed_loss_needs_summed_gradients():
    def with_summed_gradients(model):
        for parameter in model.parameters():
            parameter.register_post_accumulate_grad_hook(lambda x: dist.all_reduce(x.grad))
        return model

    summed = functools.partial(cross_entropy, reduction="sum")
    check(with_summed_gradients, loss_fn=summed, dim=0)
    assert "the ranks' losses add up to the whole, while DDP" in failure(DDP, loss_fn=summed, dim=0)


def test_a_tie_that_parallelize_breaks():
    def parallelize(model):
        plan = {
            "embed": RowwiseParallel(input_layouts=Replicate()),
            "head": ColwiseParallel(output_layouts=Replicate()),
        }
        return parallelize_module(model, mesh_for(model), plan)

    def tied_again(model):
        parallelize(model)
        model.head.weight = model.embed.weight
        return model

    assert "unties `embed.weight` and `head.weight`" in failure(
        parallelize, LanguageModel(tied=True), dim=None
    )
    check(tied_again, LanguageModel(tied=True), dim=None)


def test_parameters_that_parallelize_changes():
    def initialised_again(model):
        model.blocks[0].up.reset_parameters()
        return model

    message = failure(initialised_again, dim=None)
    assert first("`blocks.0.up` (Linear)", "forward") in message
    assert "changes the values of `blocks.0.up.weight`" in message
    model = LanguageModel()
    model.head.requires_grad_(False)
    assert "frozen in the plain model" in failure(lambda model: DDP(model.requires_grad_()), model, dim=0)
    assert "no gradient arrives" in failure(lambda model: model.requires_grad_(False), dim=None)


def test_inputs_that_are_split_under_tensor_parallelism():
    assert "the ranks of tensor parallelism need the same ones" in failure(tensor_parallel, dim=0)


def test_a_skipped_collective():
    def loss_fn(model, *inputs):
        if dist.get_rank() == 1:
            dist.all_reduce(torch.ones(1))
        return cross_entropy(model, *inputs)

    assert "likely cause: a rank skips a collective" in failure(tensor_parallel, loss_fn=loss_fn, dim=None)


# Precision


def slightly_off(model):
    model.head.weight.register_hook(lambda gradient: gradient * 1.01)
    return DDP(model)


@pytest.mark.parametrize(("parallelize", "dim"), [(fsdp, 0), (by_hand, None)])
def test_bf16_passes(device, parallelize, dim):
    inputs = [TOKENS.to(device), LABELS.to(device)]
    check(parallelize, LanguageModel().to(device, torch.bfloat16), inputs=inputs, dim=dim)


def test_an_error_that_bf16_hides_is_found_in_fp32():
    message = failure(slightly_off, LanguageModel().bfloat16(), dim=0)
    assert first("`head` (Linear)", "backward") in message
    assert "the same values in fp32" in message


def test_mixed_precision_passes_with_a_warning():
    parallelize = functools.partial(fsdp, mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.warns(vc.ToleranceWarning, match="within the rounding of torch.bfloat16"):
        check(parallelize, dim=0)
    check(parallelize, dim=0, rtol=3e-2)


def test_a_model_that_amplifies_rounding_passes_with_a_warning():
    class Jagged(nn.Module):
        def forward(self, x):
            return (x * 3e4).sin()

    def nudged(model):
        model[0].register_forward_hook(lambda module, args, output: output * (1 + 1e-7))
        return model

    with pytest.warns(vc.ToleranceWarning, match="sensitive to rounding"):
        check(nudged, around(Jagged), mse, [X, Y], dim=None)


def test_the_callers_tolerances_hold():
    check(slightly_off, dim=0, rtol=2e-2)
    check(slightly_off, dim=0, atol=1)
    assert "rtol=0.001 and atol=0" in failure(slightly_off, dim=0, rtol=1e-3, atol=0)


def test_under_no_grad_only_the_loss_is_compared():
    with torch.no_grad():
        check(functools.partial(by_hand, bug="gradient summed"), dim=None)
        message = failure(functools.partial(by_hand, bug="bias on every rank"), dim=None)
    assert first("`blocks.1.down` (Linear)", "forward") in message


# What cannot be compared


def test_dropout_is_named(device):
    model, inputs = around(nn.Dropout).to(device), [X.to(device), Y.to(device)]
    assert "cannot compare: `1` (Dropout) draws random numbers" in failure(DDP, model, mse, inputs, dim=0)
    check(DDP, model.eval(), mse, inputs, dim=0)


def test_parameters_with_no_counterpart():
    def as_a_constant(model):
        bias = model.blocks[0].up.bias.detach()
        del model.blocks[0].up.bias
        model.blocks[0].up.bias = bias
        return model

    def with_a_scale(model):
        model.scale = nn.Parameter(torch.ones(1))
        model.register_forward_hook(lambda module, args, output: output * module.scale)
        return model

    assert "no rank has a parameter for 16 of the 16 elements of `blocks.0.up.bias`" in failure(
        as_a_constant, dim=None
    )
    assert "cannot compare: `scale` on rank 0, of shape [1], is no part" in failure(with_a_scale, dim=None)


@pytest.mark.parametrize(
    ("loss_fn", "reason"),
    [
        (lambda *args: cross_entropy(*args) * NAN, "loss is nan"),
        (lambda *args: cross_entropy(*args).detach(), "no parameter of the plain model gets a gradient"),
        (lambda *args: cross_entropy(*args) * 0, "no parameter of the plain model gets a gradient"),
        (lambda *args: (cross_entropy(*args) * 0).sqrt(), "has only NaN"),
    ],
)
def test_a_plain_run_that_any_code_would_match(loss_fn, reason):
    message = failure(DDP, loss_fn=loss_fn, dim=0)
    assert message.startswith("nothing to compare")
    assert reason in message


def test_bad_results_of_the_callers_functions():
    model = LanguageModel()
    assert "parallelize returned NoneType" in failure(lambda model: None, dim=0)
    assert "parameters of the caller's model" in failure(lambda _: model, model, dim=0)
    with pytest.raises(TypeError, match=r"loss_fn returned torch.float32 of shape \[32\]"):
        check(DDP, loss_fn=functools.partial(cross_entropy, reduction="none"), dim=0)
    with pytest.raises(TypeError, match="loss_fn returned float"):
        check(DDP, loss_fn=lambda *args: cross_entropy(*args).item(), dim=0)


def with_a_lock():
    model = nn.Linear(2, 2)
    model.lock = threading.Lock()
    return model


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"model": mse}, TypeError, "expected an nn.Module"),
        ({"model": nn.Linear(2, 2, device="meta")}, ValueError, "`weight` of model has no values"),
        ({"model": nn.LazyLinear(2)}, ValueError, "`weight` of model has no values"),
        ({"model": nn.Linear(2, 2, dtype=torch.complex64)}, TypeError, "expected a real dtype"),
        ({"model": with_a_lock()}, TypeError, "model cannot be deep-copied"),
        ({"parallelize": None}, TypeError, "parallelize is NoneType"),
        ({"loss_fn": 1}, TypeError, "loss_fn is int"),
        ({"inputs": X}, TypeError, "inputs is Tensor"),
        ({"inputs": [X, threading.Lock()], "dims": [0, None]}, TypeError, "input 1 is lock"),
        ({"dims": [0]}, ValueError, "dims has 1 entries"),
        ({"dims": [0, 2]}, ValueError, r"dims\[1\] is 2"),
        ({"world_sizes": [0]}, ValueError, "world_sizes is"),
        ({"rtol": -1}, ValueError, "rtol is -1"),
    ],
)
def test_bad_arguments_raise_before_any_rank_starts(monkeypatch, change, error, message):
    monkeypatch.setattr(vc.virtual, "run", lambda *_: pytest.fail("a rank started"))
    arguments = {
        "model": nn.Linear(2, 2),
        "parallelize": DDP,
        "loss_fn": mse,
        "inputs": [X, Y],
        "dims": [0, 0],
    }
    with pytest.raises(error, match=message):
        assert_model_matches_single_device(**{**arguments, **change})
