"""Records what enters and leaves each module, and the gradients of that."""

import collections
import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree
from torch.utils.module_tracker import ModuleTracker

from vcollect.testing._models.tensors import gathered, is_dtensor
from vcollect.testing._trial import is_float


class Call(NamedTuple):
    module: str  # its name in the plain model
    number: int  # of the earlier calls of this module


@dataclasses.dataclass
class Event:
    """The start of a module's call with its floating-point inputs, or the end with its outputs."""

    call: Call
    is_output: bool
    callers: tuple[Call, ...]  # the outermost first
    values: list[Tensor]
    gradients: list[Tensor | None]
    random_state: bytes
    has_dtensor_parameters: bool  # FSDP2 has gathered its own by then, so these mean tensor parallelism


class Recorder:
    """Hooks the modules for good, so they have to be those of a copy."""

    def __init__(self, modules: Mapping[str, nn.Module]) -> None:
        self._events: list[Event] = []
        self._open: list[Call] = []
        self._calls: collections.Counter[str] = collections.Counter()
        self._tracker = ModuleTracker()  # tells when a checkpoint runs a module again, during backward
        for name, module in modules.items():
            # Outside the hooks of tensor parallelism and FSDP2, which count as part of the module.
            module.register_forward_pre_hook(
                functools.partial(self._enter, name), prepend=True, with_kwargs=True
            )
            module.register_forward_hook(self._leave)

    def events(self) -> list[Event]:
        """In the order of forward. This gathers DTensors, so all ranks call it."""
        return [
            dataclasses.replace(
                event,
                values=[gathered(x) for x in event.values],
                gradients=[None if x is None else gathered(x) for x in event.gradients],
            )
            for event in self._events
        ]

    def _enter(self, name: str, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self._tracker.is_bw:
            return None
        # The module gets clones, whose gradients hold its own contribution and not that of other consumers.
        clones = {id(x): x.clone() for x in (*args, *kwargs.values()) if is_float(x) and x.requires_grad}
        args = tuple(clones.get(id(x), x) for x in args)
        kwargs = {key: clones.get(id(x), x) for key, x in kwargs.items()}
        call = Call(name, self._calls[name])
        self._calls[name] += 1
        self._record(call, False, module, [*args, *kwargs.values()])
        self._open.append(call)
        return args, kwargs

    def _leave(self, module: nn.Module, args: object, output: object) -> None:
        if not self._tracker.is_bw:
            self._record(self._open.pop(), True, module, _pytree.tree_leaves(output))

    def _record(self, call: Call, is_output: bool, module: nn.Module, items: Sequence[Any]) -> None:
        tensors = [x for x in items if is_float(x)]
        gradients: list[Tensor | None] = [None] * len(tensors)

        def keep(index: int, gradient: Tensor | None) -> None:
            gradients[index] = None if gradient is None else gradient.detach().clone()

        for index, x in enumerate(tensors):
            if x.requires_grad:
                x.register_hook(functools.partial(keep, index))
        values = [x.detach().clone() for x in tensors]
        has_dtensors = any(map(is_dtensor, module.parameters(recurse=False)))
        self._events.append(
            Event(call, is_output, tuple(self._open), values, gradients, _random_state(), has_dtensors)
        )


def first_to_draw(events: Sequence[Event]) -> Call | None:
    """The first call to end that has taken numbers from torch's default generators."""
    at_start = {event.call: event.random_state for event in events if not event.is_output}
    return next((e.call for e in events if e.is_output and e.random_state != at_start[e.call]), None)


def _random_state() -> bytes:
    states = [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if torch.cuda.is_initialized() else [])]
    return torch.cat(states).numpy().tobytes()
