"""The twin of kernels/passes/logit_stats.h."""

import math

import torch

from . import argmax, label, loss, max_sum
from .fields import Fields, Named, Option, fetch, fetch_fields


def local_state(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    is_label, top = label.one_hot(params, logits), argmax.empty(logits)
    if params.wants_argmax:
        ids = torch.arange(logits.shape[1], device=logits.device) + params.vocab_start
        top = argmax.merge(logits, ids.to(logits.dtype))
    others = _merge(logits.masked_fill(is_label, -math.inf), 1.0, 0.0, params.rate)
    active = label.active(params, logits) * loss.active_by_mask(params, logits)
    return *others, *top, *label.fields(is_label, logits), active


def merge(states: Fields, params: Named) -> Fields:
    maxima, sums, moments, top_logits, top_ids, *rest = states
    others = _merge(maxima, sums, moments, params.rate)
    return *others, *argmax.merge(top_logits, top_ids), *[field.sum(-1) for field in rest]


def row_status(state: Fields, params: Named) -> torch.Tensor:
    *_, owners, active_ranks = state
    return loss.status_of(active_ranks, params, None if params.labels is None else owners)


def finish(state: Fields, params: Named) -> Fields:
    *_, top_id, label_logit, _, _ = state
    top, excess, moment = _with_label(state, params.rate)
    log_sum = label.checked(excess).log1p()
    logprob = (label_logit - top) * params.inverse_temperature - log_sum
    entropy = log_sum - math.log(2) * (moment / (1 + excess))
    return logprob, entropy, top * params.inverse_temperature + excess.log1p(), top_id + 1


def save(state: Fields, status: torch.Tensor, params: Named) -> Fields:
    top, excess, moment = _with_label(state, params.rate)
    return top, *loss.if_row_counts(status, label.checked(excess)), moment, status


def gradient(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    top, excess, moment, status = fetch_fields(params.saved)
    grad_logprob, grad_entropy, grad_logsumexp = (
        0.0 if grad is None else fetch(grad) * params.inverse_temperature
        for grad in (params.grad_logprob, params.grad_entropy, params.grad_logsumexp)
    )
    weights = max_sum.weights(logits, top, params.rate)
    log_p_plus_entropy = math.log(2) * ((logits - top) * params.rate - moment / (1 + excess))
    grad = max_sum.weigh(weights / (1 + excess), grad_logsumexp - grad_entropy * log_p_plus_entropy)
    of_label = label.softmax_less_label(weights, excess, label.one_hot(params, logits))
    return loss.if_row_counts(status, grad - grad_logprob * of_label)


def _with_label(state: Fields, rate: Option) -> Fields:
    """The maximum, the excess and the moment of the whole row."""
    others_max, others_sum, moment, *_ = state
    top, excess, log2_weight = label.normaliser(state[:2], state[5:7], rate)
    of_others = _moment_below((others_max - top) * rate, others_sum, moment)
    return top, excess, of_others + _moment_below(log2_weight, 1.0, 0.0)


def _merge(maxima: torch.Tensor, sums: Option, moments: Option, rate: Option) -> Fields:
    top, total = max_sum.merge(maxima, sums, rate)
    return top, total, _moment_below((maxima - top[:, None]) * rate, sums, moments).sum(-1)


def _moment_below(log2_decay: torch.Tensor, sums: Option, moments: Option) -> torch.Tensor:
    return max_sum.weigh(log2_decay.exp2(), sums * log2_decay + moments)
