"""The losses from logits in plain torch, for whole float64 tensors. Each gives one result for each row."""

import math

import torch
import torch.nn.functional as F


def _expect(log_p, amount):
    """The mean of `amount` under p, with 0 * anything = 0, in the gradient too."""
    p = log_p.exp()
    return (p * torch.where(p == 0, 0, amount)).sum(-1)


def kl(student, teacher, temperature=1.0, reverse=False):
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    return _expect(log_q, log_q - log_p) if reverse else _expect(log_p, log_p - log_q)


def jsd(student, teacher, temperature=1.0, beta=0.5):
    if beta in (0, 1):
        return kl(student, teacher, temperature, reverse=beta == 1)
    log_q, log_p = ((x / temperature).log_softmax(-1).clamp(min=-1e5) for x in (student, teacher))
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * _expect(log_p, log_p - log_m) + (1 - beta) * _expect(log_q, log_q - log_m)


def cross_entropy(logits, target, ignore_index=-100, label_smoothing=0.0):
    flat = logits.reshape(-1, logits.shape[-1])
    options = {"ignore_index": ignore_index, "label_smoothing": label_smoothing}
    return F.cross_entropy(flat, target.reshape(-1), reduction="none", **options).view(target.shape)


def token_stats(logits, target, temperature=1.0, ignore_index=-100):
    counts, scaled = target != ignore_index, logits / temperature
    log_p = scaled.log_softmax(-1)
    logprob = log_p.gather(-1, (target * counts)[..., None])[..., 0]
    # Detached, the maximum stays out of the gradient, where `exp(x - lse)` would round it in.
    top = scaled.detach().amax(-1)
    lse = top + (scaled - top[..., None]).logsumexp(-1)
    return torch.where(counts, torch.stack([logprob, -_expect(log_p, log_p), lse]), 0)


def merge_states(values, lse, dim=0, base="e"):
    unit = math.log(2) if base == "2" else 1
    empty = lse == -math.inf
    nothing = empty.all(dim, keepdim=True)
    natural = torch.where(nothing, 0, lse * unit)
    weights = torch.where(empty, 0, natural.softmax(dim))
    merged = (weights[..., None] * torch.where(empty[..., None], 0, values)).sum(dim)
    return merged, torch.where(nothing.squeeze(dim), -math.inf, natural.logsumexp(dim) / unit)
