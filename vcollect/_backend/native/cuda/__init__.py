"""Plans and runs a pass on a GPU. Only the kernels that a plan launches are compiled."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from vcollect._backend import driver, selection
from vcollect._backend.native import torch_private
from vcollect._backend.native.cuda import kernels, planner, workspace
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
        # Another thread's kernel could come between two launches, and use the stream's scratch too.
        self._shares_scratch = len(launches) == 1 and self._scratch_bytes <= workspace.SCRATCH_BYTES
        self._launch, self._read_parts = launches[-1], None
        if len(launches) == 1:
            self._job = packer(schedule.steps[0], work.present, work.results)
        else:
            self._read_parts = launches[0], packer(schedule.steps[0], work.present, ["state"])
            self._job = packer(schedule.steps[1], [True], work.results)

    def run(self, addresses: list[int], param_values: Sequence[Any]) -> None:
        """The plan's device has to be the current one."""
        stream, job = torch_private.cuda_stream(self._device), self._job
        counters = scratch = 0
        # Tensors may go once the kernel is queued: the allocator reuses their memory only on this stream.
        if self._counters:
            counters = workspace.of_stream(self._device, stream)
            if not counters:
                own_counters = torch.zeros(
                    self._counters, dtype=torch.int32, device=torch.device("cuda", self._device)
                )
                counters = own_counters.data_ptr()
            elif self._shares_scratch:
                scratch = counters + workspace.SCRATCH_OFFSET
        if self._scratch_bytes and not scratch:
            own_scratch = torch_private.empty_cuda((self._scratch_bytes,), (1,), torch.uint8)
            scratch = own_scratch.data_ptr()
        part_states = scratch + self._totals_bytes
        rest = part_states, scratch, counters, 0
        if self._read_parts is not None:
            launch, first = self._read_parts
            inputs, addresses = addresses[: self._inputs], [part_states, *addresses[self._inputs :]]
            launch.run(
                stream,
                first.pack(*inputs, part_states, first.value_type, *rest, first.constants, *param_values),
            )
        self._launch.run(stream, job.pack(*addresses, job.value_type, *rest, job.constants, *param_values))
