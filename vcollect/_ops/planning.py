"""The one fast path: an operation checks its arguments and plans its passes once for each kind of call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from vcollect._backend import plans
from vcollect._backend.environment import switches
from vcollect._ranks import checks
from vcollect._ranks.headers import Facts, Mesh
from vcollect._tracing import is_watched

Plan = TypeVar("Plan")


def find(make: Callable[..., Plan], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Plan:
    """`make(untraced, *tensors, *options)`, which checks the arguments, or what it returned for a like call.

    `make` may depend only on the options, the grad mode, `checks.active()`, and what `plans.key_of` notes.
    `untraced` tells it that the plan will serve only calls which no tracer, mode or subclass has to see.
    Plans outlive process groups, so neither they nor the options may hold one. With a tensor among the
    options, no plan is kept.
    """
    if is_watched():
        return make(False, *tensors, *options)
    # With the types, since 1, 1.0 and True are equal, but not all are valid.
    call = make, torch.is_grad_enabled(), checks.in_checked_block(), options, *map(type, options + tensors)
    try:
        # Most calls are like an earlier one that had these options and this shape.
        guard, plan = plans.find(short_key := (call, switches(), tensors[0].shape), (None, None))
        if guard is not None and guard.addresses(tensors):
            return plan
        key = plans.key_of(call, tensors, ordinary=True)
    except (AttributeError, TypeError, RuntimeError):  # no tensor, no hash, or no strides or memory
        key = None
    if key is None or any(isinstance(option, torch.Tensor) for option in options):
        return make(False, *tensors, *options)
    if (plan := plans.find(key)) is None:
        return plans.make_and_keep(key, functools.partial(make, True, *tensors, *options))
    if guard is None or guard.is_due_for_renewal():
        plans.keep(short_key, (plans.Guard(tensors), plan))
    return plan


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
