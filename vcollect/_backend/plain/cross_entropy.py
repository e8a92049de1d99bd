"""The twin of kernels/states/cross_entropy.h."""

import torch

from vcollect._backend.kernels import Options, Tensors

from . import max_sum
from .class_loss import counted, if_counted, label_fields, one_hot, rate, scale


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    (x,) = inputs
    top, total = max_sum.merge(x, 1.0, rate(options))
    spread = (x - top[:, None]).sum(-1) if options[1] else torch.zeros_like(top)
    columns = torch.full_like(top, x.shape[1] if options[1] else 0)
    return top, total, spread, columns, *label_fields(row_data[0], x, options)


def merge(fields: Tensors, options: Options) -> Tensors:
    maxima, sums, spreads, columns, *label = fields
    top, total = max_sum.merge(maxima, sums, rate(options))
    spreads = spreads + max_sum.weigh(columns, maxima - top[:, None])
    return top, total, *[field.sum(-1) for field in (spreads, columns, *label)]


def finish(fields: Tensors, options: Options) -> Tensors:
    top, total, spread, columns, logit, owners, counts = fields
    smoothing, expected = options[1], logit - top
    if smoothing:
        expected = (1 - smoothing) * expected + smoothing * (spread / columns)
    counts = counted(counts, options, owners)
    return *if_counted(counts, max_sum.normaliser(total).log() - expected), counts


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    (x,), (labels, _, _, state, *brief), smoothing = inputs, row_data, options[1]
    if brief:
        top, total = max_sum.columns(brief[0])
        _, owners, counts = (field[:, None] for field in label_fields(labels, x, options))
        columns = torch.full_like(top, x.shape[1])
    else:
        top, total, _, columns, _, owners, counts = max_sum.columns(state)
    slope = max_sum.weights(x, top, rate(options)) / max_sum.normaliser(total)
    slope = slope - (1 - smoothing) * one_hot(labels, x, options).to(x.dtype)
    if smoothing:
        slope = slope - smoothing / columns
    return if_counted(counted(counts, options, owners), slope * scale(row_data, options).view(-1, 1))
