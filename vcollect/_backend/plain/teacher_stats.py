"""The twin of kernels/passes/teacher_stats.h."""

import torch

from vcollect._backend.passes import PASSES

from . import kl_logits, logit_stats
from .fields import Fields, Named

_STATE, _SAVED = PASSES["logit_stats"].state_fields, PASSES["logit_stats"].saved_fields


def local_state(inputs: Fields, params: Named) -> Fields:
    student, teacher = inputs
    *of_kl, _ = kl_logits.local_state((teacher, student), _of_kl(params))
    return *logit_stats.local_state((student,), params), *of_kl, torch.zeros_like(of_kl[0])


def merge(states: Fields, params: Named) -> Fields:
    return *logit_stats.merge(states[:_STATE], params), *kl_logits.merge(states[_STATE:], _of_kl(params))


def row_status(state: Fields, params: Named) -> torch.Tensor:
    return logit_stats.row_status(state[:_STATE], params)


def finish(state: Fields, params: Named) -> Fields:
    return *logit_stats.finish(state[:_STATE], params), *kl_logits.finish(state[_STATE:], _of_kl(params))


def save(state: Fields, status: torch.Tensor, params: Named) -> Fields:
    return *logit_stats.save(state[:_STATE], status, params), *kl_logits.save(state[_STATE:], status, params)


def gradient(inputs: Fields, params: Named) -> Fields:
    student, teacher = inputs
    (of_stats,) = logit_stats.gradient((student,), _with(params, saved=params.saved[..., :_SAVED]))
    of_kl = _with(_of_kl(params), saved=params.saved[..., _SAVED:], grad_loss=params.grad_kl, divisor=None)
    grad_teacher, grad_student = kl_logits.gradient((teacher, student), of_kl)
    return of_stats + grad_student, grad_teacher


def _of_kl(params: Named) -> Named:
    return _with(params, rate=params.kl_rate, inverse_temperature=params.kl_inverse_temperature)


def _with(params: Named, **changes: object) -> Named:
    return Named(**{**vars(params), **changes})
