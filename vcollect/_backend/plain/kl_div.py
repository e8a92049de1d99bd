"""The twin of kernels/states/kl_div.h."""

import math

import torch

from vcollect._backend.kernels import MASKED, Options, Tensors

from .sum import merge


def local_state(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return merge(terms(inputs, row_data, options), options)


def finish(fields: Tensors, options: Options) -> Tensors:
    return [fields[0] / options[2]]


def terms(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    input, target = inputs
    log_input, log_target = bool(options[0]), bool(options[1])
    return [_weigh(target, _log_ratio(input, target, log_input, log_target), log_target)]


def gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    return terms_gradient([*inputs, row_data[0]], (), options)


def terms_gradient(inputs: Tensors, row_data: Tensors, options: Options) -> Tensors:
    input, target, upstream = inputs
    log_input, log_target = bool(options[0]), bool(options[1])
    weight = target.exp() if log_target else target
    of_input = -weight if log_input else torch.where((input == 0) & (weight == 0), -math.inf, -weight / input)
    of_target = _log_ratio(input, target, log_input, log_target) + 1
    if log_target:
        of_target = _weigh(target, of_target, log_target)
    absent, scale = _absent(target, log_target), upstream / options[2]
    return [torch.where(absent, 0.0, slope * scale) for slope in (of_input, of_target)]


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
