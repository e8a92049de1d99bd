"""Plans and runs a pass on a GPU. Only the kernels that a plan launches are compiled."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from vcollect._backend import driver, selection
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda import counters, kernels, planner
from vcollect._backend.native.job import JobPacker
from vcollect._backend.native.work import Work


def executor(work: Work, device: torch.device) -> "_Executor | None":
    """None if a kernel cannot be built."""
    properties = torch.cuda.get_device_properties(device)
    capacity = properties.multi_processor_count * properties.max_threads_per_multi_processor
    schedule, launches = planner.schedule(work, capacity), []
    for step in schedule.steps:
        function = selection.load(kernels.unit(step.kernel), device, selection.setting())
        if not isinstance(function, ctypes.c_void_p):
            return None
        launches.append(driver.Launch(function, device.index, step.blocks, step.threads, step.shared_bytes))
    return _Executor(work, schedule, launches, device.index)


class _Executor:
    def __init__(
        self, work: Work, schedule: planner.Schedule, launches: Sequence[driver.Launch], device: int
    ) -> None:
        def packer(step: planner.Step, present: Sequence[bool], results: Sequence[str]) -> JobPacker:
            plan = step.kernel.plan_struct.pack(step.plan)
            return JobPacker(work.variant, present, results, work.value_dtype, work.layout, plan)

        self._device, self._inputs = device, len(work.addresses)
        self._counters, self._totals_bytes = schedule.counters, schedule.totals_bytes
        self._scratch_bytes = self._totals_bytes + 4 * schedule.part_states * work.variant.spec.state_fields
        self._launch, self._read_parts = launches[-1], None
        if len(launches) == 1:
            self._job = packer(schedule.steps[0], work.present, work.results)
        else:
            self._read_parts = launches[0], packer(schedule.steps[0], work.present, ["state"])
            self._job = packer(schedule.steps[1], [True], work.results)

    def run(self, addresses: list[int], param_values: Sequence[Any]) -> None:
        """The plan's device has to be the current one."""
        stream = torch_private.cuda_stream(self._device)
        count, _holder = (
            counters.zeroed(self._counters, self._device, stream) if self._counters else (0, None)
        )
        scratch = torch_private.cuda_allocate(self._scratch_bytes, stream) if self._scratch_bytes else 0
        try:
            part_states = scratch + self._totals_bytes
            workspace = part_states, scratch, count, 0
            if self._read_parts is not None:
                launch, job = self._read_parts
                inputs, addresses = addresses[: self._inputs], [part_states, *addresses[self._inputs :]]
                launch.run(
                    stream,
                    job.pack(*inputs, part_states, job.value_type, *workspace, job.constants, *param_values),
                )
            job = self._job
            self._launch.run(
                stream, job.pack(*addresses, job.value_type, *workspace, job.constants, *param_values)
            )
        finally:
            if scratch:  # safe already: the allocator reuses it only on this stream
                torch_private.cuda_free(scratch)
