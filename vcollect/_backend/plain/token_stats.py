"""The twin of kernels/passes/token_stats.h."""

import math

import torch

from . import loss, max_sum
from .fields import Fields, Named, fetch, fetch_fields


def local_state(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    return *_merge(logits, 1.0, 0.0, params.rate), *loss.label_fields(params, logits)


def merge(states: Fields, params: Named) -> Fields:
    maxima, sums, moments, *label = states
    return *_merge(maxima, sums, moments, params.rate), *[field.sum(-1) for field in label]


def row_status(state: Fields, params: Named) -> torch.Tensor:
    *_, owners, active_ranks = state
    return loss.status_of(active_ranks, params, owners)


def finish(state: Fields, params: Named) -> Fields:
    top, total, moment, label_logit, _, _ = state
    log_total = max_sum.normaliser(total).log()
    logprob = (label_logit - top) * params.inverse_temperature - log_total
    entropy = log_total - math.log(2) * (moment / total)
    return logprob, entropy, top * params.inverse_temperature + total.log()


def save(state: Fields, status: torch.Tensor) -> Fields:
    top, total, moment, *_ = state
    return top, *loss.if_row_counts(status, max_sum.normaliser(total)), moment


def gradient(inputs: Fields, params: Named) -> Fields:
    (logits,) = inputs
    top, total, moment = fetch_fields(params.saved)
    grad_logprob, grad_entropy, grad_logsumexp = (
        fetch(grad) * params.inverse_temperature
        for grad in (params.grad_logprob, params.grad_entropy, params.grad_logsumexp)
    )
    p = max_sum.weights(logits, top, params.rate) / total
    log_p_plus_entropy = math.log(2) * ((logits - top) * params.rate - moment / total)
    grad = max_sum.weigh(p, grad_logsumexp - grad_logprob - grad_entropy * log_p_plus_entropy)
    active = fetch(loss.active_by_label(params, logits))
    return loss.if_row_counts(active, grad + grad_logprob * loss.one_hot(params, logits))


def _merge(
    maxima: torch.Tensor, sums: torch.Tensor | float, moments: torch.Tensor | float, rate: float
) -> Fields:
    top, total = max_sum.merge(maxima, sums, rate)
    log2_decay = (maxima - top[:, None]) * rate
    return top, total, max_sum.weigh(log2_decay.exp2(), sums * log2_decay + moments).sum(-1)
