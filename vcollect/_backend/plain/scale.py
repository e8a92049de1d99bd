"""The twin of kernels/passes/scale.h."""

from .fields import Fields, Named, fetch


def forward(inputs: Fields, params: Named) -> Fields:
    return [inputs[0] * fetch(params.factor)]
