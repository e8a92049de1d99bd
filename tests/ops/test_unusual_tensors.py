"""Tensors whose pointer, dtype and strides do not describe their values, wherever one can reach a kernel."""

import pytest
import torch
import torch.distributed as dist
from every_operation import (
    OPERATIONS,
    assert_close,
    for_every_operation,
    for_every_operation_on_two_ranks,
    upstream_for,
    with_gradients,
)
from harness import Draw, on_ranks
from torch.autograd.graph import save_on_cpu, saved_tensors_hooks
from torch.utils._pytree import tree_map_only

import vcollect as vc


def negated(x):
    """The memory holds -x, and a flag says so."""
    return torch._neg_view(-x) if x.dtype.is_signed else x


def reversed_strides(x):
    order = tuple(reversed(range(x.ndim)))
    return torch.empty_permuted(x.shape, order, dtype=x.dtype, device=x.device).copy_(x)


def with_gaps(x):
    return x.new_ones(*x.shape, 3)[..., 1].copy_(x)


def between_elements(x):
    """Starts at an odd address, as a tensor in a mapped file may. On a GPU, torch cannot read one itself."""
    if not x.is_cpu or not x.numel():
        return x
    memory = bytearray(x.nbytes + 1)
    return torch.frombuffer(memory, dtype=x.dtype, offset=1).view(x.shape).copy_(x)


def from_inference_mode(x):
    with torch.inference_mode():
        return x.clone()


class Tagged(torch.Tensor):
    """A subclass with memory of its own."""


class Wrapper(torch.Tensor):
    """A subclass with no memory of its own, as quantised and distributed tensors are."""

    @staticmethod
    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(
            cls, inner.shape, inner.stride(), dtype=inner.dtype, device=inner.device
        )
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda x: x.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


DISGUISES = [negated, reversed_strides, with_gaps, between_elements, lambda x: x.as_subclass(Tagged), Wrapper]


def check_inputs(operation, device, group=None):
    inputs = operation.inputs(device)
    expected = operation.expected(inputs)
    for disguise in DISGUISES:
        for index, x in enumerate(inputs):
            changed = list(inputs)
            changed[index] = disguise(x.detach()).requires_grad_(x.requires_grad)
            assert_close(with_gradients(operation(*changed, group=group), changed), expected)
            if group is None:
                with torch.no_grad():  # a small call that repeats an earlier one takes a shortcut
                    operation(*inputs)
                    results = operation(*changed)
                assert_close(results, expected[: len(results)])


def check_upstream(operation, device, group=None):
    inputs = operation.inputs(device)
    expected = operation.expected(inputs)
    sparse = [] if operation.has_torch_formula else [lambda x: x.to_sparse() if x.ndim else x]
    for disguise in [*DISGUISES, *sparse]:
        results = operation(*inputs, group=group)
        assert_close(with_gradients(results, inputs, [disguise(x) for x in upstream_for(results)]), expected)

    results = operation(*inputs, group=group)
    no_memory = [torch._efficientzerotensor(x.shape, dtype=x.dtype, device=x.device) for x in results]
    assert not any(x.any() for x in with_gradients(results, inputs, no_memory)[len(results) :])


def check_saved(operation, device, group=None):
    inputs = operation.inputs(device)
    expected = operation.expected(inputs)
    wider = [
        lambda x: x.double() if x.is_floating_point() else x.long(),
        lambda x: x.int() if x.dtype is torch.int64 else x,
    ]
    changes = [] if operation.has_torch_formula else [*wider, torch.Tensor.cpu]
    hooks = [saved_tensors_hooks(torch.Tensor.detach, unpack) for unpack in (*DISGUISES, *changes)]
    for hook in (*hooks, save_on_cpu()):
        with hook:
            results = operation(*inputs, group=group)
        assert_close(with_gradients(results, inputs), expected)


EVERYWHERE = pytest.mark.parametrize("check", [check_inputs, check_upstream, check_saved])


@EVERYWHERE
@for_every_operation
def test_the_values_count_and_not_the_memory(device, backend, operation, check):
    check(operation, device)


@pytest.mark.ranks(2)
@EVERYWHERE
@for_every_operation_on_two_ranks
def test_the_same_across_ranks(device, native_only, operation, check):
    check(operation, device, dist.group.WORLD)


@for_every_operation
def test_an_input_may_come_from_inference_mode(device, backend, operation):
    inputs = operation.inputs(device)
    for index in range(1, len(inputs)):
        changed = [*inputs[:index], from_inference_mode(inputs[index].detach()), *inputs[index + 1 :]]
        if "lse" not in operation.names:  # a constant lse has a warning of its own
            assert_close(with_gradients(operation(*changed), changed), operation.expected(changed))
    with torch.inference_mode():
        results = operation(*[x.clone() for x in inputs])
    assert_close(results, operation.expected(inputs)[: len(results)])


def test_a_negated_gradient_from_ordinary_code(device, backend):
    x = Draw(0, device).normal(4, 9).requires_grad_()

    def gradient(logsumexp):
        value = logsumexp(x, 1)
        z = torch.complex(torch.ones_like(value), value).conj()
        return torch.autograd.grad((z * (2 + 3j)).real.sum(), x)

    assert_close(gradient(vc.logsumexp), gradient(torch.logsumexp))


@on_ranks(2)
def test_a_lazily_conjugated_tensor_crosses_the_ranks(device):
    z = torch.view_as_complex(Draw(0, device).normal(4, 2))
    assert torch.equal(vc.unshard(z.conj(), 0, dist.group.WORLD), z.conj().repeat(2))


def test_a_frozen_weight_may_be_released_after_a_fused_forward(device, backend):
    operation = OPERATIONS["linear_cross_entropy"]
    inputs = operation.inputs(device)
    weight = inputs[1].requires_grad_(False)
    expected, results = operation.expected(inputs), operation(*inputs)
    weight.data = weight.new_empty(0)
    assert_close(with_gradients(results, inputs), expected)


def test_a_hook_that_changes_a_shape_raises(backend):
    x = Draw(0).normal(4, 9).requires_grad_()
    with saved_tensors_hooks(torch.Tensor.detach, torch.flatten):
        value = vc.logsumexp(x, 1)
    with pytest.raises(RuntimeError, match=r"had shape \(4, 9\), and now has \(36,\)"):
        value.sum().backward()


@pytest.mark.parametrize("start", [0, 1])
def test_freed_storage_raises(device, backend, start):
    x = Draw(0, device).normal(4, 9)[start:]
    vc.logsumexp(x, 1)
    x.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="storage has been freed"):
        vc.logsumexp(x, 1)


@pytest.mark.parametrize("disguise", DISGUISES[-2:], ids=["subclass", "wrapper"])
def test_a_bad_label_raises_for_a_subclass_too(backend, disguise):
    with pytest.raises(ValueError, match="target is 9 in row"):
        vc.cross_entropy(disguise(Draw(0).normal(2, 9)), torch.tensor([0, 9]))
