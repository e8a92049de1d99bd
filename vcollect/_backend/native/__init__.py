"""Plans a pass for the native kernels, once, and runs the plan.

`work` says what has to be done. `cpu` and `cuda` each turn that into an executor, which takes addresses and
parameters. The plans here add the tensors that are written.
"""

from collections.abc import Sequence
from typing import Any, Protocol

import torch

from vcollect._backend import selection
from vcollect._backend.native import cpu, cuda, job, torch_private, work
from vcollect._backend.native.work import Work
from vcollect._backend.passes import Params, Tensors
from vcollect._backend.requests import Map, Reduction, Results, zero_padding

_address = torch.Tensor.data_ptr


class Executor(Protocol):
    def run(self, addresses: list[int], param_values: Sequence[Any]) -> None:
        """Runs the work, or on CUDA queues it. The addresses are of its tensors and then of its results."""


def plan(request: Reduction | Map, inputs: Tensors) -> "ReductionPlan | MapPlan | None":
    """The plan for readable tensors like these, with its kernels loaded. None if plain torch must serve."""
    device = inputs[0].device
    if not selection.is_native(device, selection.setting()):
        return None
    found = work.of_map(request, inputs) if isinstance(request, Map) else work.of_reduction(request, inputs)
    if found is None:
        return None
    todo, allocations = found
    executor = None
    if todo.layout.rows and (todo.layout.length or isinstance(request, Reduction)):
        executor = (cuda if device.type == "cuda" else cpu).executor(todo, device)
        if executor is None:
            return None
    kind = MapPlan if isinstance(request, Map) else ReductionPlan
    return kind(request, todo, allocations, executor, device)


class _Plan:
    def __init__(
        self,
        request: Any,
        todo: Work,
        allocations: work.Allocations,
        executor: Executor | None,
        device: torch.device,
    ) -> None:
        """There is no executor for tensors that leave nothing to do."""
        self._request, self._allocations = request, allocations
        self._executor, self._param_values = executor, job.param_packer(todo.variant).values
        self._gpu = device.index if device.type == "cuda" else None
        self._empty = torch_private.empty_cpu if self._gpu is None else torch_private.empty_cuda

    def run(self, inputs: Tensors, params: Params) -> Any:
        raise NotImplementedError

    def _run_on_own_gpu(self, inputs: Tensors, params: Params) -> Any:
        """Torch's allocator and streams go by the current device."""
        with torch.cuda.device(self._gpu):
            return self.run(inputs, params)


class ReductionPlan(_Plan):
    def run(self, inputs: Tensors, params: Params) -> Results:
        if self._gpu is not None and self._gpu != torch_private.cuda_device():
            return self._run_on_own_gpu(inputs, params)
        results, addresses = {}, [*map(_address, inputs)]
        for name, allocation in self._allocations:
            results[name] = result = self._empty(*allocation)
            addresses.append(result.data_ptr())
        if self._executor is None:  # no rows
            return {name: x.fill_(name == "divisor") for name, x in results.items()}
        self._executor.run(addresses, self._param_values(params))
        return results


class MapPlan(_Plan):
    def run(self, inputs: Tensors, params: Params) -> list[torch.Tensor | None]:
        if self._gpu is not None and self._gpu != torch_private.cuda_device():
            return self._run_on_own_gpu(inputs, params)
        outputs: list[torch.Tensor | None] = [None] * len(self._request.dtypes)
        addresses = [*map(_address, inputs)]
        for index, allocation in self._allocations:
            outputs[index] = output = inputs[index] if self._request.overwrite else self._empty(*allocation)
            addresses.append(output.data_ptr())
        if self._request.width is not None:
            zero_padding(self._request, outputs)
        if self._executor is not None:
            self._executor.run(addresses, self._param_values(params))
        return outputs
