"""The twin of kernels/passes/kl_div.h."""

import math

import torch

from vcollect._backend.passes import MASKED

from .fields import Fields, Named
from .sum import merge


def local_state(inputs: Fields, params: Named) -> Fields:
    return merge(terms(inputs, params), params)


def finish(state: Fields, params: Named) -> Fields:
    return [state[0] / params.term_divisor]


def terms(inputs: Fields, params: Named) -> Fields:
    input, target = inputs
    log_input, log_target = params.log_input, params.log_target
    return [_weigh(target, _log_ratio(input, target, log_input, log_target), log_target)]


def gradient(inputs: Fields, params: Named) -> Fields:
    return terms_gradient([*inputs, params.grad_loss / params.term_divisor], params)


def terms_gradient(inputs: Fields, params: Named) -> Fields:
    input, target, upstream = inputs
    log_input, log_target = params.log_input, params.log_target
    weight = target.exp() if log_target else target
    by_input = -weight if log_input else torch.where((input == 0) & (weight == 0), -math.inf, -weight / input)
    by_target = _log_ratio(input, target, log_input, log_target) + 1
    if log_target:
        by_target = _weigh(target, by_target, log_target)
    absent = _absent(target, log_target)
    return [torch.where(absent, 0.0, derivative * upstream) for derivative in (by_input, by_target)]


def _absent(target: torch.Tensor, log_target: bool) -> torch.Tensor:
    return target <= MASKED if log_target else target == 0


def _log_ratio(input: torch.Tensor, target: torch.Tensor, log_input: bool, log_target: bool) -> torch.Tensor:
    far = (target if log_target else target.log()) - (input if log_input else input.log())
    if log_input or log_target:
        return far
    # Between close probabilities, the difference of the logarithms is mostly rounding error.
    return torch.where(far.abs() < 0.5, torch.log1p((target - input) / input), far)


def _weigh(target: torch.Tensor, amount: torch.Tensor, log_target: bool) -> torch.Tensor:
    product = torch.where(amount.isfinite(), target.exp() * amount, amount) if log_target else target * amount
    return torch.where(_absent(target, log_target), 0.0, product)
