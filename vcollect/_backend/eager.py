"""Runs a pass on real tensors: natively where there is a plan for it, and otherwise in plain torch.

Calls come here straight from an operation, or by way of torch's dispatcher.
"""

from typing import Any

import torch

from vcollect._backend import memory, native, plain, plans
from vcollect._backend.passes import Params, Tensors
from vcollect._backend.requests import Map, Reduction

_NOT_TENSORS = frozenset((int, float, bool, type(None)))  # `isinstance` is slow to say no


def run(request: Reduction | Map, inputs: Tensors, params: Params, into: Tensors = ()) -> Any:
    """A native map writes its outputs `into` those, as `MapPlan.run` says."""
    # A kernel gets no strides for a parameter.
    tensors = {
        name: memory.dense(x)
        for name, x in params.items()
        if type(x) not in _NOT_TENSORS and isinstance(x, torch.Tensor)
    }
    params, call = {**params, **tensors}, (request, *tensors)
    key = plans.key_of(call, inputs)
    if key is None:
        inputs = tuple([memory.readable(x) for x in inputs])
        key = plans.key_of(call, inputs)
    plan = plans.find_or_make(key, lambda: native.plan(request, inputs, {}, tensors))
    if plan is None:
        return plain.run(request, inputs, params)
    plan.check(params)
    return plan.run(inputs, params, into) if into else plan.run(inputs, params)  # type: ignore[call-arg]
