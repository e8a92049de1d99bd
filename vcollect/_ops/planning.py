"""The one fast path: an operation checks its arguments and plans its passes once for each kind of call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from vcollect._backend import plans
from vcollect._ranks import checks
from vcollect._ranks.headers import Facts, Mesh
from vcollect._tracing import in_forward_ad, is_watched

Plan = TypeVar("Plan")


def find(make: Callable[..., Plan], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Plan:
    """`make(untraced, *tensors, *options)`, which checks the arguments, or what it returned for a like call.

    `make` may depend only on the options, on the grad mode, and on what `plans.key_of` notes of the tensors.
    `untraced` tells it that the plan will serve only calls which no tracer, mode or subclass has to see.
    Plans outlive process groups, so neither they nor the options may hold one.
    """
    key = plan = None
    if not is_watched() and not in_forward_ad():
        try:
            # With the types, since 1, 1.0 and True are equal, but not all are valid.
            key = plans.key_of((make, torch.is_grad_enabled(), options, *map(type, options)), tensors, True)
            plan = plans.find(key)
        except (TypeError, RuntimeError):  # an option with no hash, or a tensor with no strides or memory
            key = None
    if plan is not None:
        return plan
    if key is None:
        return make(False, *tensors, *options)
    return plans.remember(key, functools.partial(make, True, *tensors, *options))


def find_agreed(
    operation: str,
    mesh: Mesh,
    make: Callable[..., Plan],
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    facts: Callable[..., Sequence[Facts]],
    *more: object,
) -> Plan:
    """`find`, for a call that the ranks of `mesh` make together.

    With checks on, an error is raised on all of them, and they compare their `facts(plan, *more)`.
    """
    return checks.validate(
        operation, mesh, tensors[0], lambda: find(make, tensors, options), lambda plan: facts(plan, *more)
    )
