"""The catalog's operations at one small size, for the tests that have to hold for all of them.

Each takes whole tensors and returns whole results. Given a group, it splits the columns on the way.
"""

import dataclasses

import pytest
import torch
from harness import Draw

import vcollect as vc
from vcollect import _catalog
from vcollect._catalog.tensors import WHOLE, Dims, as_tuple, gradients_of
from vcollect.compat.megatron import vocab_parallel_cross_entropy

ROWS, CLASSES = 6, 20
# The tests of `kl_div_from_host`, which has no gradient and cannot be traced, are in a file of their own.
ON_THE_DEVICE = [operation for operation in _catalog.OPERATIONS if not operation.from_host]
# These finish each row in torch's own operators, and so have those operators' limits in backward.
WITH_A_TORCH_FORMULA = {"token_loss", "linear_token_loss", "topk_kl_div", "weighted_cross_entropy"}


class Operation:
    def __init__(self, description):
        self.description, self.names = description, list(description.input_dims)
        self.unsplit = description.bind()
        self.has_torch_formula = description.name in WITH_A_TORCH_FORMULA

    def inputs(self, device="cpu", seed=0):
        """Leaves, of which all that can have a gradient require one."""
        draw, states = Draw(seed, device), [2] * (self.description.across_ranks or "lse" in self.names)
        drawn = self.description.random_inputs(lambda shape: draw.normal(*shape), (*states, ROWS, CLASSES))
        named = self.description.named(drawn)
        return [x.requires_grad_(name not in self.description.constants) for name, x in named.items()]

    def __call__(self, *inputs, group=None):
        if group is None:
            return as_tuple(self.unsplit(*inputs))
        shards = [
            x if dims.columns is None else vc.shard(x, dims.columns, group)
            for x, dims in zip(inputs, self.description.input_dims.values(), strict=True)
        ]
        results = as_tuple(self.description.bind(vc.Sharding(vocab=group))(*shards))
        dim = self.description.result_dims.columns
        return results if dim is None else tuple(vc.unshard(x, dim, group) for x in results)

    def expected(self, inputs, upstream=None):
        """The results and the gradients in float64."""
        wide = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.clone()
            for x in inputs
        ]
        return with_gradients(
            as_tuple(self.description.reference(self.description.named(wide))), wide, upstream
        )


def upstream_for(results):
    return [Draw(9 + index, x.device).normal(*x.shape).to(x.dtype) for index, x in enumerate(results)]


def with_gradients(results, inputs, upstream=None):
    leaves = [x for x in inputs if x.requires_grad]
    return [*results, *gradients_of(results, leaves, upstream or upstream_for(results))]


def assert_close(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-5, atol=1e-5, check_dtype=False)


def choices(operation):
    """For each option of an operation's class, its default and the other values to try."""
    return {field.name: field.metadata["choices"] for field in dataclasses.fields(operation)}


def variants(operation):
    """The operation with all of its optional inputs and results. One with a reduction comes unreduced too."""
    options = {name: True for name in choices(operation) if name.startswith("with_")}
    others = {"chunk_size": 4, "entropy": True, "argmax": True, "log_probs": True, "z_loss": 0.1}
    options |= {name: value for name, value in others.items() if name in choices(operation)}
    yield operation.name, operation(**options)
    if "reduction" in choices(operation):
        yield f"{operation.name} unreduced", operation(reduction="none", **options)


class WithDenominator(_catalog.JSDWithLogits):
    """The mask holds floats, and the denominator is a tensor."""

    constants = ("mask", "denominator")

    @property
    def input_dims(self):
        return {**super().input_dims, "denominator": WHOLE}

    def random_inputs(self, randn, shape):
        student, teacher, mask = super().random_inputs(randn, shape)
        return student, teacher, mask.float(), student.new_tensor(3.0)


class Megatron(_catalog.CrossEntropy):
    def bind(self, sharding=None):
        return lambda logits, labels: vocab_parallel_cross_entropy(logits, labels, tp_group=sharding.vocab)


class Replicated(_catalog.LogSoftmax):
    """Each rank works on its own rows of a tensor that they share."""

    input_dims = {"x": WHOLE}  # noqa: RUF012
    result_dims = Dims(columns=0)

    def bind(self, sharding=None):
        group = sharding and sharding.vocab
        return lambda x: vc.log_softmax(vc.replicate(x, group)[slice(*vc.shard_range(ROWS, group))], 1)


_LISTED = dict(variant for operation in ON_THE_DEVICE for variant in variants(operation))
_ON_ONE_DEVICE = {
    **{name: operation for name, operation in _LISTED.items() if not operation.across_ranks},
    "logsumexp of columns": _catalog.LogSumExp(dim=0),
    "kl_div of probabilities": _catalog.KLDiv(log_input=False),
    "denominator": WithDenominator(with_mask=True),
}
_ON_RANKS_ONLY = {"megatron": Megatron(reduction="none"), "replicate": Replicated()}

OPERATIONS = {name: Operation(each) for name, each in _ON_ONE_DEVICE.items()}
ON_TWO_RANKS = {name: Operation(each) for name, each in (_LISTED | _ON_ONE_DEVICE | _ON_RANKS_ONLY).items()}

for_every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
_DIFFERENTIABLE = {
    name: each for name, each in OPERATIONS.items() if each.names[0] not in each.description.constants
}
for_every_differentiable_operation = pytest.mark.parametrize(
    "operation", _DIFFERENTIABLE.values(), ids=_DIFFERENTIABLE
)
for_every_operation_on_two_ranks = pytest.mark.parametrize(
    "operation", ON_TWO_RANKS.values(), ids=ON_TWO_RANKS
)
