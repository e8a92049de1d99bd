"""Every function that takes logits, beside its formula in plain torch, for the tests of `LinearLogits`."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import references
import torch
import torch.nn.functional as F
from harness import exact

import vcollect as vc

K = 3


class Rows(NamedTuple):
    """The per-row arguments of every function. They agree on which rows count."""

    mask: Any
    labels: Any
    ids: Any
    teacher_logprobs: Any
    advantage: Any


def draw_rows(draw, shape, classes):
    mask = draw.normal(*shape) < 0.6
    logprobs, ids = draw.normal(*shape, classes).log_softmax(-1).topk(K)
    labels = (draw.normal(*shape).abs() * 99).long() % classes
    return Rows(
        mask, labels.where(mask, -100), ids.where(mask[..., None], -100), logprobs, draw.normal(*shape)
    )


def draw_layer(draw, shape, classes, size=8, *, bias=True, **options):
    """An fp32 layer whose tensors all need gradients."""
    tensors = [draw.normal(*shape, size), draw.normal(classes, size) / 2, *[draw.normal(classes)] * bias]
    return vc.LinearLogits(*[x.requires_grad_() for x in tensors], **options)


def tensors_of(logits):
    if isinstance(logits, vc.LinearLogits):
        return [x for x in (logits.hidden, logits.weight, logits.bias) if x is not None]
    return [logits]


def map_tensors(function, logits):
    if not isinstance(logits, vc.LinearLogits):
        return function(logits)
    names = ("hidden", "weight", "bias")
    return dataclasses.replace(logits, **dict(zip(names, map(function, tensors_of(logits)), strict=False)))


def dense(logits):
    """The tensor that a `LinearLogits` stands for, by plain torch."""
    if not isinstance(logits, vc.LinearLogits):
        return logits
    x = logits.scale * F.linear(logits.hidden, logits.weight, logits.bias)
    return x if logits.softcap is None else logits.softcap * torch.tanh(x / logits.softcap)


class Function(NamedTuple):
    ours: Callable[..., Any]
    """(student, teacher, rows, **options) to a result or a list of them."""
    per_row: Callable[..., Any]
    """(student, teacher, rows), on float64 logits, to the results with no reduction."""
    reduces: bool = True
    has_teacher: bool = False
    divisor: Callable[..., Any] = lambda student, rows: rows.mask.sum().clamp(min=1)


def picked(logits, ids):
    """Log-probabilities [..., K], with 0 for an ignored id."""
    return logits.log_softmax(-1).gather(-1, ids.clamp(min=0)) * (ids >= 0)


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1)


def class_weights(like):
    """One for each of the 13 classes that the tests use."""
    return torch.linspace(0.5, 2, 13, device=like.device)


def weighted_cross_entropy(s, t, rows):
    weight = class_weights(s).double()
    flat = s.reshape(-1, s.shape[-1]), rows.labels.reshape(-1)
    return F.cross_entropy(*flat, weight, reduction="none", label_smoothing=0.1).view(rows.labels.shape)


def all_stats(s, t, rows, **options):
    stats = vc.logit_stats(
        s, rows.ids, entropy=True, argmax=True, teacher=t, temperature=0.7, kl_temperature=2.0, **options
    )
    return [stats.logsumexp, stats.logprob, stats.entropy, stats.kl, stats.argmax]


def plain_stats(s, t, rows):
    return [
        (s / 0.7).logsumexp(-1) * rows.mask,
        picked(s / 0.7, rows.ids),
        entropy(s / 0.7) * rows.mask,
        references.kl(s, t, 2.0) * rows.mask,
        s.argmax(-1).where(rows.mask, -1),
    ]


def policy_loss(stats, advantage):
    return -stats.logprob.exp() * advantage - 0.1 * stats.entropy


def plain_policy_loss(s, t, rows):
    logprob = picked(s, rows.labels[..., None])[..., 0]
    return (-logprob.exp() * rows.advantage - 0.1 * entropy(s)) * rows.mask


def plain_topk(s, t, rows):
    return list((s.detach() / 2).log_softmax(-1).topk(K))


def plain_bucket_kl(s, t, rows):
    top = [x.exp() * rows.mask[..., None] for x in (rows.teacher_logprobs.double(), picked(s, rows.ids))]
    p, q = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1).clamp(min=1e-30) for x in top)
    return (p * (p / q).log()).sum(-1) * rows.mask


FUNCTIONS = {
    "cross_entropy": Function(
        lambda s, t, rows, **options: vc.cross_entropy(s, rows.labels, **options),
        lambda s, t, rows: references.cross_entropy(s, rows.labels),
    ),
    "z_loss_and_token_weight": Function(
        lambda s, t, rows, **options: vc.cross_entropy(
            s, rows.labels, z_loss=0.1, token_weight=rows.advantage, **options
        ),
        lambda s, t, rows: (
            (references.cross_entropy(s, rows.labels) + 0.1 * s.logsumexp(-1) ** 2)
            * rows.advantage
            * rows.mask
        ),
    ),
    "class_weight": Function(
        lambda s, t, rows, **options: vc.cross_entropy(
            s, rows.labels, class_weight=class_weights(rows.labels), label_smoothing=0.1, **options
        ),
        weighted_cross_entropy,
        divisor=lambda s, rows: class_weights(s)[rows.labels[rows.mask]].sum().clamp(min=1e-30),
    ),
    "kl": Function(
        lambda s, t, rows, **options: vc.kl_div_with_logits(s, t, temperature=2.0, mask=rows.mask, **options),
        lambda s, t, rows: references.kl(s, t, 2.0) * rows.mask,
        has_teacher=True,
    ),
    "reverse_kl": Function(
        lambda s, t, rows, **options: vc.kl_div_with_logits(s, t, reverse=True, mask=rows.mask, **options),
        lambda s, t, rows: references.kl(s, t, reverse=True) * rows.mask,
        has_teacher=True,
    ),
    "jsd": Function(
        lambda s, t, rows, **options: vc.jsd_with_logits(s, t, beta=0.3, mask=rows.mask, **options),
        lambda s, t, rows: references.jsd(s, t, beta=0.3) * rows.mask,
        has_teacher=True,
    ),
    "token_stats": Function(
        lambda s, t, rows, **options: list(vc.token_stats(s, rows.labels, temperature=2.0, **options)),
        lambda s, t, rows: list(references.token_stats(s, rows.labels, 2.0)),
        reduces=False,
    ),
    "logit_stats": Function(all_stats, plain_stats, reduces=False, has_teacher=True),
    "token_loss": Function(
        lambda s, t, rows, **options: vc.token_loss(
            policy_loss, s, rows.labels, rows.advantage, entropy=True, **options
        ),
        plain_policy_loss,
    ),
    "topk": Function(
        lambda s, t, rows, **options: list(vc.topk(s, K, log_probs=True, temperature=2.0, **options)),
        plain_topk,
        reduces=False,
    ),
    "topk_kl_div": Function(
        lambda s, t, rows, **options: vc.topk_kl_div(
            s, rows.teacher_logprobs, rows.ids, mask=rows.mask, **options
        ),
        plain_bucket_kl,
    ),
}
CALLS = [
    (name, reduction)
    for name, function in FUNCTIONS.items()
    for reduction in (("mean", "none") if function.reduces else ("none",))
]
"""Each function's name, with each reduction that takes a path of its own."""


def run(name, reduction, student, teacher, rows, **options):
    """The results of our function, as a list."""
    function = FUNCTIONS[name]
    if function.reduces:
        options["reduction"] = reduction
    results = function.ours(student, teacher, rows, **options)
    return results if isinstance(results, list) else [results]


def objective(results):
    """A scalar whose upstream gradients differ from row to row, or None if no result has a gradient."""
    terms = [(x + 1).sin().sum() for x in results if x.requires_grad]
    return sum(terms) if terms else None


def gradients(results, leaves):
    """Those of the `objective`, with None for a leaf that gets none."""
    total, wanted = objective(results), [x for x in leaves if x.requires_grad]
    found = iter(() if total is None else torch.autograd.grad(total, wanted, allow_unused=True))
    return [next(found, None) if x.requires_grad else None for x in leaves]


def expected(name, reduction, student, teacher, rows):
    """The results in float64, and the gradients of the student's tensors and then the teacher's."""
    function = FUNCTIONS[name]
    s, t = (map_tensors(lambda x: exact(x).requires_grad_(x.requires_grad), x) for x in (student, teacher))
    results = function.per_row(dense(s), dense(t).detach() if isinstance(t, vc.LinearLogits) else t, rows)
    results = results if isinstance(results, list) else [results]
    if reduction != "none":
        results = [results[0].sum() / (function.divisor(dense(s), rows) if reduction == "mean" else 1)]
    return results, gradients(results, tensors_of(s) + tensors_of(t))


def assert_close(actual, wanted, what=""):
    """fp32 results against float64 ones, for a few rows of logits whose size is about 1."""
    torch.testing.assert_close(
        actual, wanted, rtol=1e-5, atol=1e-5, check_dtype=False, msg=lambda text: f"{what}: {text}"
    )
