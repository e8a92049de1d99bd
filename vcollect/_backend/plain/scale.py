"""The twin of kernels/passes/scale.h."""

from .fields import Fields, Named


def forward(inputs: Fields, params: Named) -> Fields:
    return [inputs[0] * params.factor]
