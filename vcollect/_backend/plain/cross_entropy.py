"""The twin of kernels/passes/cross_entropy.h."""

import math

import torch

from . import label, loss, max_sum
from .fields import Fields, Named, Option, fetch, fetch_fields, may_be_set
from .max_sum import LOG2_E


def local_state(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    is_label = label.one_hot(params, logits)
    top, total = max_sum.merge(logits.masked_fill(is_label, -math.inf), 1.0, LOG2_E)
    logit_sum = classes = torch.zeros_like(top)
    if may_be_set(params.label_smoothing):
        logit_sum = (logits - top[:, None]).masked_fill(is_label, 0).sum(-1)
        classes = (~is_label).sum(-1).to(top.dtype)
    return top, total, logit_sum, classes, *label.fields(is_label, logits), label.active(params, logits)


def merge(states: Fields, params: Named) -> Fields:
    maxima, sums, logit_sums, classes, *rest = states
    top, total = max_sum.merge(maxima, sums, LOG2_E)
    logit_sums = logit_sums + max_sum.weigh(classes, maxima - top[:, None])
    return top, total, *[field.sum(-1) for field in (logit_sums, classes, *rest)]


def row_status(state: Fields, params: Named) -> torch.Tensor:
    *_, owners, active_ranks = state
    return loss.status_of(active_ranks, params, owners)


def finish(state: Fields, params: Named) -> Fields:
    others_max, _, logit_sum, classes, label_logit, _, _ = state
    top, excess = _softmax(state)
    smoothing, expected = params.label_smoothing, label_logit - top
    if may_be_set(smoothing):
        mean = (logit_sum + max_sum.weigh(classes, others_max - top) + expected) / (classes + 1)
        expected = (1 - smoothing) * expected + _times(smoothing, mean)
    return [excess.log1p() - expected + _times(params.z_loss, (top + excess.log1p()).square())]


def save(state: Fields, status: torch.Tensor, params: Named) -> Fields:
    top, excess = _softmax(state)
    return top, *loss.if_row_counts(status, excess)


def gradient(inputs: Fields, params: Named) -> Fields:
    (logits,), smoothing = inputs, params.label_smoothing
    top, excess = fetch_fields(params.saved)
    weights, is_label = max_sum.weights(logits, top, LOG2_E), label.one_hot(params, logits)
    grad = label.softmax_less_label(weights, excess, is_label)
    if may_be_set(smoothing) or may_be_set(params.z_loss):
        factor = (1 + _times(params.z_loss, 2 * (top + excess.log1p()))) / (1 + excess)
        full = weights * factor - (1 - smoothing) * is_label.to(logits.dtype)
        full = full - smoothing / params.classes if may_be_set(smoothing) else full
        either = smoothing + params.z_loss
        grad = grad.where(either == 0, full) if isinstance(either, torch.Tensor) else full
    return loss.if_row_counts(fetch(label.active(params, logits)), grad * loss.row_factor(params))


def _softmax(state: Fields) -> tuple[torch.Tensor, torch.Tensor]:
    top, excess, _ = label.normaliser(state[:2], state[4:6], LOG2_E)
    return top, label.checked(excess)


def _times(option: Option, amount: torch.Tensor) -> torch.Tensor | float:
    """The product, which is 0 where the option is, whatever the amount."""
    if isinstance(option, torch.Tensor):
        return max_sum.weigh(option, amount)
    return option * amount if option else 0.0
