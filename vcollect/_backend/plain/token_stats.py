"""The twin of kernels/states/token_stats.h."""

import math

import torch

from vcollect._backend.kernels import Options, Tensors

from . import max_sum
from .class_loss import counted, if_counted, label_fields, one_hot, rate, scale


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    (x,) = inputs
    return *_merge(x, 1.0, 0.0, options), *label_fields(row_data[0], x, options)


def merge(fields: Tensors, options: Options) -> Tensors:
    maxima, sums, moments, *label = fields
    return *_merge(maxima, sums, moments, options), *[field.sum(-1) for field in label]


def finish(fields: Tensors, options: Options) -> Tensors:
    top, total, moment, logit, owners, counts = fields
    log_total, counts = max_sum.normaliser(total).log(), counted(counts, options, owners)
    logprob = (logit - top) / options[0] - log_total
    entropy = log_total - math.log(2) * (moment / total)
    return *if_counted(counts, logprob, entropy, top / options[0] + total.log()), counts


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    (x,), (labels, _, _, state) = inputs, row_data
    top, total, moment, _, owners, counts = max_sum.columns(state)
    of_logprob, of_entropy, of_logsumexp = max_sum.columns(scale(row_data, options))
    p = max_sum.weights(x, top, rate(options)) / max_sum.normaliser(total)
    surprise = math.log(2) * ((x - top) * rate(options) - moment / total)
    slope = max_sum.weigh(p, of_logsumexp - of_logprob - of_entropy * surprise)
    return if_counted(counted(counts, options, owners), slope + of_logprob * one_hot(labels, x, options))


def _merge(
    maxima: torch.Tensor, sums: torch.Tensor | float, moments: torch.Tensor | float, options: Options
) -> Tensors:
    top, total = max_sum.merge(maxima, sums, rate(options))
    log2_decay = (maxima - top[:, None]) * rate(options)
    return top, total, max_sum.weigh(log2_decay.exp2(), sums * log2_decay + moments).sum(-1)
