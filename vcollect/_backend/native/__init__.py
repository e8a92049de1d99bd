"""Plans a pass for the native kernels, once, and runs the plan.

`work` says what has to be done. `cpu` and `cuda` each turn that into an executor, which takes addresses and
parameters. The plans here add the tensors that are written.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol

import torch

from vcollect._backend import selection
from vcollect._backend.native import cpu, cuda, job, torch_private, work
from vcollect._backend.passes import Params, Tensors
from vcollect._backend.requests import Map, Reduction, Results, zero_padding


class Executor(Protocol):
    layout_and_plan: bytes

    def run(self, arguments: list[Any]) -> None:
        """Adds the workspace to a list of `job.Arguments`, and runs the work, or on CUDA queues it."""


def plan(
    request: Reduction | Map, inputs: Tensors, constants: Params, tensor_params: Collection[str] = ()
) -> "ReductionPlan | MapPlan | None":
    """The plan for readable tensors like these, with its kernels loaded. None if plain torch must serve.

    Its calls give only the parameters that are not among the `constants`. An option may be a tensor only if
    it is named in `tensor_params`.
    """
    device = inputs[0].device
    if not selection.is_native(device, selection.setting()):
        return None
    found = work.of_map(request, inputs) if isinstance(request, Map) else work.of_reduction(request, inputs)
    if found is None:
        return None
    todo, allocations = found
    if job.is_scheduled(todo.variant, tensor_params):
        todo = todo._replace(variant=todo.variant._replace(scheduled=True))
    executor = None
    if todo.layout.rows and (todo.layout.length or isinstance(request, Reduction)):
        executor = (cuda if device.type == "cuda" else cpu).executor(todo, device)
        if executor is None:
            return None
    kind = MapPlan if isinstance(request, Map) else ReductionPlan
    return kind(request, todo, constants, allocations, executor, device)


class _Plan:
    def __init__(
        self,
        request: Any,
        todo: work.Work,
        constants: Params,
        allocations: work.Allocations,
        executor: Executor | None,
        device: torch.device,
    ) -> None:
        """There is no executor for tensors that leave nothing to do."""
        self._request, self._allocations = request, allocations
        self._executor, self._inputs = executor, len(todo.variant.input_types)
        self._arguments = job.arguments_for(
            todo, constants, b"" if executor is None else executor.layout_and_plan
        )
        self._tensor_dtypes, self._device = job.tensor_dtypes(todo.variant), device
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = torch_private.empty_cpu if self._gpu is None else torch_private.empty_cuda

    def check(self, params: Params) -> None:
        """`run` trusts its caller."""
        job.check_tensors(self._tensor_dtypes, params, self._device)

    def _on_own_gpu(self, method: Callable[..., Any], *arguments: Any) -> Any:
        """Torch's allocator and streams go by the current device."""
        with torch.cuda.device(self._gpu):
            return method(*arguments)


class ReductionPlan(_Plan):
    def run(self, inputs: Tensors, params: Params) -> Results:
        if self._gpu is not None and self._gpu != torch_private.cuda_device():
            return self._on_own_gpu(self.run, inputs, params)
        results, arguments, index = {}, self._arguments.new(params), 0
        for x in inputs:
            arguments[index] = x.data_ptr()
            index += 1
        for name, allocation in self._allocations:
            results[name] = x = self._empty(*allocation)
            arguments[index] = x.data_ptr()
            index += 1
        if self._executor is None:  # no rows
            return {name: x.fill_(name == "divisor") for name, x in results.items()}
        self._executor.run(arguments)
        return results


class MapPlan(_Plan):
    def run(self, inputs: Tensors, params: Params, into: Tensors = ()) -> list[torch.Tensor | None]:
        """It writes the outputs `into` tensors that lie in memory as new ones would, if it is given such."""
        arguments = self._arguments.new(params)
        arguments[: self._inputs] = [x.data_ptr() for x in inputs]
        return self._write_outputs(arguments, inputs if self._request.overwrite else into)

    def by_address(self, params: Params) -> Callable[[Sequence[int]], list[torch.Tensor | None]]:
        """`run`, from the addresses of the inputs and then of tensors like the `params`, in their order."""
        assert not self._request.overwrite, "that needs the inputs themselves"
        template = self._arguments.new(params)
        places = list(enumerate([*range(self._inputs), *map(self._arguments.index_of, params)]))

        def run(addresses: Sequence[int]) -> list[torch.Tensor | None]:
            arguments = template.copy()
            for given, index in places:
                arguments[index] = addresses[given]
            return self._write_outputs(arguments, ())

        return run

    def _write_outputs(self, arguments: list[Any], into: Tensors) -> list[torch.Tensor | None]:
        if self._gpu is not None and self._gpu != torch_private.cuda_device():
            return self._on_own_gpu(self._write_outputs, arguments, into)
        request, index = self._request, self._inputs
        outputs: list[torch.Tensor | None] = [None] * len(request.dtypes)
        for position, allocation in self._allocations:
            outputs[position] = x = into[position].view(allocation[2]) if into else self._empty(*allocation)
            arguments[index] = x.data_ptr()
            index += 1
        if request.width is not None:
            zero_padding(request, outputs)
        if self._executor is not None:
            self._executor.run(arguments)
        return outputs
