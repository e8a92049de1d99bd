"""Every operation beside its form in plain torch, for the tests that have to hold for all of them.

Each takes whole tensors and returns whole results. Given a group, it splits the work on the way.
"""

from collections.abc import Callable
from typing import NamedTuple

import pytest
import references
import torch
import torch.nn.functional as F
from harness import Draw

import vcollect as vc
from vcollect.compat.megatron import vocab_parallel_cross_entropy

ROWS, CLASSES, HIDDEN = 6, 20, 8


def tensors(seed, device):
    draw = Draw(seed, device)
    labels = (torch.arange(ROWS, device=device) * 7 + seed) % CLASSES
    return {
        **{name: draw.normal(ROWS, CLASSES) for name in ("x", "teacher")},
        **{name: draw.normal(ROWS, CLASSES).softmax(-1) for name in ("p", "q")},
        **{name: draw.normal(ROWS, HIDDEN) for name in ("hidden", "teacher_hidden")},
        **{name: draw.normal(CLASSES, HIDDEN) for name in ("weight", "teacher_weight")},
        "bias": draw.normal(CLASSES),
        "values": draw.normal(2, ROWS, HIDDEN),
        "lse": draw.normal(2, ROWS),
        "labels": labels,
        "mask": labels % 3 != 0,
        "weights_as_mask": (labels % 3 != 0).float(),
        "count": torch.tensor(3.0, device=device),
    }


class Operation(NamedTuple):
    names: str
    ours: Callable
    reference: Callable
    constants: str = ""

    def inputs(self, device="cpu", seed=0):
        """Leaves, of which all that can have a gradient require one."""
        drawn, constants = tensors(seed, device), self.constants.split()
        return [
            drawn[name].requires_grad_(drawn[name].is_floating_point() and name not in constants)
            for name in self.names.split()
        ]

    def __call__(self, *inputs, group=None):
        return as_tuple(self.ours(group, *inputs))

    def expected(self, inputs, upstream=None):
        """The results and the gradients in float64."""
        wide = [
            x.detach().double().requires_grad_(x.requires_grad) if x.is_floating_point() else x.clone()
            for x in inputs
        ]
        return with_gradients(as_tuple(self.reference(*wide)), wide, upstream)


def as_tuple(result):
    return tuple(result) if isinstance(result, tuple) else (result,)


def upstream_for(results):
    return [Draw(9 + index, x.device).normal(*x.shape).to(x.dtype) for index, x in enumerate(results)]


def with_gradients(results, inputs, upstream=None):
    leaves = [x for x in inputs if x.requires_grad]
    return [*results, *torch.autograd.grad(results, leaves, upstream or upstream_for(results))]


def assert_close(actual, expected):
    torch.testing.assert_close(list(actual), list(expected), rtol=1e-5, atol=1e-5, check_dtype=False)


def split(x, dim, group):
    return x if group is None else vc.shard(x, dim, group)


def whole(x, dim, group):
    return x if group is None else vc.unshard(x, dim, group)


def of_logits(loss, logits=1, keywords=(), **options):
    """Splits the classes of the first tensors, and passes the last ones by `keywords`."""

    def call(group, *inputs):
        named = dict(zip(keywords, inputs[len(inputs) - len(keywords) :], strict=True))
        shards = [split(x, -1, group) for x in inputs[:logits]]
        rest = inputs[logits : len(inputs) - len(keywords)]
        return loss(*shards, *rest, sharding=vc.Sharding(vocab=group), **named, **options)

    return call


def linear_cross_entropy(**options):
    def call(group, hidden, weight, bias, labels):
        weight, bias, sharding = split(weight, 0, group), split(bias, 0, group), vc.Sharding(vocab=group)
        return vc.linear_cross_entropy(
            hidden, weight, labels, bias=bias, sharding=sharding, chunk_size=4, **options
        )

    return call


def linear_kl_div(**options):
    def call(group, hidden, weight, teacher_hidden, teacher_weight, mask):
        layers = hidden, split(weight, 0, group), teacher_hidden, split(teacher_weight, 0, group)
        return vc.linear_kl_div(
            *layers, mask=mask, sharding=vc.Sharding(vocab=group), chunk_size=4, **options
        )

    return call


def linear_kl_rows(hidden, weight, teacher_hidden, teacher_weight, mask):
    return references.kl(hidden @ weight.T, teacher_hidden @ teacher_weight.T) * mask


def merge_states(group, values, lse):
    if group is None:
        return vc.merge_states(values, lse)
    return vc.all_merge_states(split(values, 0, group)[0], split(lse, 0, group)[0], group)


def logsumexp_of_pair(group, lse):
    return vc.logsumexp(lse, 0) if group is None else vc.all_logsumexp(split(lse, 0, group)[0], group)


def megatron(group, x, labels):
    if group is None:
        return vc.cross_entropy(x, labels, reduction="none")
    return vocab_parallel_cross_entropy(split(x, -1, group), labels, tp_group=group)


def replicated(group, x):
    """Each of two ranks works on its own rows of a tensor that they share."""
    if group is None:
        return vc.log_softmax(x, 1)
    start, stop = vc.shard_range(ROWS, group)
    return whole(vc.log_softmax(vc.replicate(x, group)[start:stop], 1), 0, group)


LINEAR_KL = "hidden weight teacher_hidden teacher_weight mask"
OPERATIONS = {
    "logsumexp": Operation(
        "x", lambda group, x: vc.logsumexp(split(x, 1, group), 1, group=group), lambda x: x.logsumexp(1)
    ),
    "all_logsumexp": Operation("lse", logsumexp_of_pair, lambda lse: lse.logsumexp(0)),
    "log_softmax": Operation(
        "x",
        lambda group, x: whole(vc.log_softmax(split(x, 1, group), 1, group=group), 1, group),
        lambda x: x.log_softmax(1),
    ),
    "replicate": Operation("x", replicated, lambda x: x.log_softmax(1)),
    "merge_states": Operation("values lse", merge_states, references.merge_states),
    "kl_div": Operation(
        "q p",
        of_logits(vc.kl_div, 2, log_input=False),
        lambda q, p: F.kl_div(q.log(), p, reduction="batchmean"),
    ),
    "kl_div terms": Operation(
        "x p",
        lambda group, x, p: whole(of_logits(vc.kl_div, 2, reduction="none")(group, x, p), 1, group),
        lambda x, p: F.kl_div(x, p, reduction="none"),
    ),
    "kl_div_with_logits": Operation(
        "x teacher mask",
        of_logits(vc.kl_div_with_logits, 2, ["mask"], reduction="none"),
        lambda x, teacher, mask: references.kl(x, teacher) * mask,
    ),
    "jsd_with_logits": Operation(
        "x teacher weights_as_mask count",
        of_logits(vc.jsd_with_logits, 2, ["mask", "denominator"]),
        lambda x, teacher, mask, count: (references.jsd(x, teacher) * mask).sum() / count,
        constants="weights_as_mask count",
    ),
    "cross_entropy": Operation("x labels", of_logits(vc.cross_entropy), F.cross_entropy),
    "megatron": Operation("x labels", megatron, references.cross_entropy),
    "token_stats": Operation(
        "x labels", of_logits(vc.token_stats), lambda x, labels: references.token_stats(x, labels).unbind()
    ),
    "linear_cross_entropy": Operation(
        "hidden weight bias labels",
        linear_cross_entropy(),
        lambda hidden, weight, bias, labels: F.cross_entropy(F.linear(hidden, weight, bias), labels),
    ),
    "linear_cross_entropy rows": Operation(
        "hidden weight bias labels",
        linear_cross_entropy(reduction="none"),
        lambda hidden, weight, bias, labels: references.cross_entropy(F.linear(hidden, weight, bias), labels),
    ),
    "linear_kl_div": Operation(
        LINEAR_KL,
        linear_kl_div(reduction="sum"),
        lambda *inputs: linear_kl_rows(*inputs).sum(),
        constants="teacher_hidden teacher_weight",
    ),
    "linear_kl_div rows": Operation(
        LINEAR_KL, linear_kl_div(reduction="none"), linear_kl_rows, constants="teacher_hidden teacher_weight"
    ),
}

for_every_operation = pytest.mark.parametrize("operation", OPERATIONS.values(), ids=OPERATIONS)
