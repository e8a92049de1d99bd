"""The one fast path: an operation checks its arguments and plans its passes once for each kind of call."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from vcollect._backend import plans
from vcollect._ranks import checks
from vcollect._ranks.headers import Facts, Mesh
from vcollect._tracing import in_forward_ad, is_watched

Plan = TypeVar("Plan")


def prepare(
    operation: str,
    mesh: Mesh,
    make: Callable[..., Plan],
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    facts: Callable[[Plan], Sequence[Facts]],
) -> Plan:
    """`make(untraced, *tensors, *options)`, which checks the arguments, or what it returned for a like call.

    `make` may depend only on the options, on the grad mode, and on what `plans.key_of` notes of the tensors.
    `untraced` tells it that the plan will serve only calls which no tracer, mode or subclass has to see.
    Plans outlive process groups, so neither they nor the options may hold one. `checks.validate` describes
    the other arguments.
    """
    key = plan = None
    if not is_watched() and not in_forward_ad():
        try:
            # With the types, since 1, 1.0 and True are equal, but not all are valid.
            key = plans.key_of(
                (make, torch.is_grad_enabled(), options, *map(type, options)), tensors, ordinary=True
            )
            plan = plans.find(key)
        except (TypeError, RuntimeError):  # an option with no hash, or a tensor with no strides or memory
            key = None
    if plan is not None and mesh[0] is None and mesh[-1] is None:
        return plan
    return _validate(operation, mesh, make, tensors, options, facts, key, plan)


def _validate(
    operation: str,
    mesh: Mesh,
    make: Callable[..., Plan],
    tensors: tuple[Any, ...],
    options: tuple[Any, ...],
    facts: Callable[[Plan], Sequence[Facts]],
    key: Any,
    known: Plan | None,
) -> Plan:
    def check() -> Plan:
        if key is None:
            return make(False, *tensors, *options)
        return plans.remember(key, lambda: make(True, *tensors, *options)) if known is None else known

    return checks.validate(operation, mesh, tensors[0], check, facts)
