"""The twin of kernels/passes/cross_entropy.h."""

import torch

from . import loss, max_sum
from .fields import Fields, Named, fetch, fetch_fields
from .max_sum import LOG2_E


def local_state(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    top, total = max_sum.merge(logits, 1.0, LOG2_E)
    logit_sum = (logits - top[:, None]).sum(-1) if params.label_smoothing else torch.zeros_like(top)
    classes = torch.full_like(top, logits.shape[1] if params.label_smoothing else 0)
    return top, total, logit_sum, classes, *loss.label_fields(params, logits)


def merge(states: Fields, params: Named) -> Fields:
    maxima, sums, logit_sums, classes, *label = states
    top, total = max_sum.merge(maxima, sums, LOG2_E)
    logit_sums = logit_sums + max_sum.weigh(classes, maxima - top[:, None])
    return top, total, *[field.sum(-1) for field in (logit_sums, classes, *label)]


def row_status(state: Fields, params: Named) -> torch.Tensor:
    *_, owners, active_ranks = state
    return loss.status_of(active_ranks, params, owners)


def finish(state: Fields, params: Named) -> Fields:
    top, total, logit_sum, classes, label_logit, _, _ = state
    smoothing, expected = params.label_smoothing, label_logit - top
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * (logit_sum / classes)
    return [max_sum.normaliser(total).log() - expected]


def save(state: Fields, status: torch.Tensor) -> Fields:
    top, total, *_ = state
    return top, *loss.if_row_counts(status, max_sum.normaliser(total))


def gradient(inputs: Fields, params: Named) -> Fields:
    (logits,), smoothing = inputs, params.label_smoothing
    top, total = fetch_fields(params.saved)
    grad = max_sum.weights(logits, top, LOG2_E) / total
    grad = grad - (1 - smoothing) * loss.one_hot(params, logits).to(logits.dtype)
    if smoothing:
        grad = grad - smoothing / params.classes
    return loss.if_row_counts(fetch(loss.active_by_label(params, logits)), grad * loss.row_factor(params))
