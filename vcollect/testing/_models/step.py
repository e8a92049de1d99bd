"""Runs one forward and backward pass: of the plain model, or of the parallel one on each rank."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from vcollect import virtual
from vcollect.testing._models.names import Names
from vcollect.testing._models.recording import Event, Recorder
from vcollect.testing._models.tensors import gathered
from vcollect.testing._splits import Split
from vcollect.testing._trial import is_float, own_copies

__tracebackhide__ = True


class Held(NamedTuple):
    """One parameter of a rank's model."""

    plain_name: str | None  # of the plain model's parameter in the same place, if there is one
    value: Tensor
    gradient: Tensor | None


class Step(NamedTuple):
    """What one rank computed. Its tensors are on the CPU, and DTensors have become full tensors."""

    loss: Tensor
    parameters: dict[str, Held]  # by the name that the rank's own model gives them
    events: list[Event]  # empty unless the step was recorded


@dataclasses.dataclass(frozen=True)
class Job:
    """What the caller asked to compare. Every run works on copies of `model` and `inputs`."""

    model: nn.Module
    parallelize: Callable[[Any], nn.Module]
    loss_fn: Callable[..., Tensor]
    inputs: Sequence[Any]
    grad_mode: bool

    @property
    def dtypes(self) -> set[torch.dtype]:
        return {x.dtype for x in (*self.model.parameters(), *self.inputs) if is_float(x)}

    def run_plain(self, record: bool = False) -> Step:
        def program() -> Step:
            model = copy.deepcopy(self.model)
            return self._step(model, Names(model), self.inputs, record)

        return virtual.run(program, 1)[0]

    def run_parallel(
        self, split: Split, record: bool = False, on_rank_0: AbstractContextManager[object] | None = None
    ) -> list[Step]:
        """Each rank's step. That of rank 0 runs inside the context `on_rank_0`."""

        def program() -> Step:
            rank, model = dist.get_rank(), copy.deepcopy(self.model)
            names = Names(model)
            parallel = self.parallelized(model)
            with on_rank_0 if on_rank_0 is not None and rank == 0 else contextlib.nullcontext():
                return self._step(parallel, names, split.shards(self.inputs, rank), record)

        return virtual.run(program, split.ranks)

    def parallelized(self, model: nn.Module) -> nn.Module:
        parallel = self.parallelize(model)
        if not isinstance(parallel, nn.Module):
            raise TypeError(f"parallelize returned {type(parallel).__name__}; expected the parallel module")
        if not set(parallel.parameters()).isdisjoint(self.model.parameters()):
            raise ValueError(
                "parallelize returned parameters of the caller's model; use its argument instead"
            )
        return parallel

    def _step(self, model: nn.Module, names: Names, inputs: Sequence[Any], record: bool) -> Step:
        # Taken now, since FSDP2 puts other parameters in their place while the model runs.
        parameters, plain_names = dict(model.named_parameters()), names.parameters(model)
        values = {name: gathered(parameter) for name, parameter in parameters.items()}
        recorder = Recorder(names.modules(model) if record else {})
        _, arguments = own_copies(
            inputs, [i for i, x in enumerate(inputs) if is_float(x) and x.requires_grad]
        )
        with torch.set_grad_enabled(self.grad_mode):
            loss = _checked_loss(self.loss_fn(model, *arguments))
            if loss.requires_grad:  # otherwise `loss_fn` may have called backward itself
                loss.backward()
        # Gathering a DTensor must not pair up with a collective in which another rank's step still waits.
        dist.barrier()
        held = {
            name: Held(plain_names.get(x), values[name], None if x.grad is None else gathered(x.grad))
            for name, x in parameters.items()
        }
        return Step(gathered(loss).reshape(()), held, recorder.events())


def _checked_loss(loss: object) -> Tensor:
    if not isinstance(loss, Tensor):
        raise TypeError(f"loss_fn returned {type(loss).__name__}; expected a tensor with one element")
    if not loss.is_floating_point() or loss.numel() != 1:
        raise TypeError(
            f"loss_fn returned {loss.dtype} of shape {[*loss.shape]}; expected one floating-point element"
        )
    return loss
