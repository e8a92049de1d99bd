"""The one fast path: an operation checks its arguments and plans its passes once for each kind of call."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch

from vcollect import _backend as backend
from vcollect._backend import memory, plans
from vcollect._ops.autograd import types_of
from vcollect._ranks import checks
from vcollect._ranks.headers import Facts, Mesh
from vcollect._tracing import ORDINARY_TYPES, assert_layout, is_watched, saved_tensor_hooks

Plan = TypeVar("Plan")


def find(make: Callable[..., Plan], tensors: tuple[Any, ...], options: tuple[Any, ...]) -> Plan:
    """`make(untraced, *tensors, *options)`, which checks the arguments, or what it returned for a like call.

    `make` may depend only on the options, the grad mode, `checks.active()`, and what `plans.key_of` notes.
    `untraced` tells it that the plan will serve only calls which no tracer, mode or subclass has to see.
    Plans outlive process groups, so neither they nor the options may hold one.
    """
    key = plan = None
    if not is_watched():
        try:
            # With the types, since 1, 1.0 and True are equal, but not all are valid.
            key = plans.key_of(
                (make, torch.is_grad_enabled(), checks.in_checked_block(), options, *map(type, options)),
                tensors,
                ordinary=True,
            )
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


class PlannedBackward:
    """A backward of one pass, for as long as autograd gives back the very tensors that forward has saved.

    It does unless an assignment to `.data`, or the like, has come between. Telling that takes less time than
    finding a plan. Any other backward goes through `autograd.run_backward`.
    """

    def __init__(self, request: backend.Map, saved: backend.Tensors, constants: backend.Params) -> None:
        """`saved` are like the tensors that each call will save."""
        self._layouts = [(tuple(x.shape), x.stride(), x.dtype) for x in saved]
        self.saved_as = types_of(saved)
        self._plan = functools.partial(backend.plan, request, constants=constants)
        self.run: Callable[..., Any] = self._plan_and_run

    def try_save(self, ctx: Any, tensors: backend.Tensors) -> bool:
        """Saves the tensors as they are, unless a hook wants them or autograd would refuse one."""
        if saved_tensor_hooks() is not None:
            return False
        ctx.addresses = addresses = []
        for x in tensors:
            if x.is_inference():
                return False
            addresses.append(x.data_ptr())
        ctx.save_for_backward(*tensors)
        return True

    def applies(self, ctx: Any, saved: backend.Tensors, upstream: backend.Tensors) -> bool:
        """Whether `run` may be given the saved tensors, and parameters made of the upstream gradients."""
        if torch.is_grad_enabled() or is_watched():
            return False
        try:
            for x, address, (shape, strides, dtype) in zip(saved, ctx.addresses, self._layouts):  # noqa: B905
                if (
                    type(x) not in ORDINARY_TYPES
                    or x.data_ptr() != address
                    or x.dtype is not dtype
                    or x.is_neg()
                ):
                    return False
                assert_layout(x, shape, strides)
            for x in upstream:
                if type(x) is not torch.Tensor or memory.address(x) is None:
                    return False
        except (AssertionError, RuntimeError):  # another layout, or a tensor with no strides or memory
            return False
        return True

    def _plan_and_run(self, inputs: backend.Tensors, params: backend.Params) -> Any:
        """Only now, so that a loss that is never differentiated builds no kernel for that."""
        self.run = self._plan(inputs).run
        return self.run(inputs, params)
