"""Plans and runs a pass on a GPU. Only the kernels that a plan launches are compiled."""

import ctypes
from collections.abc import Sequence
from typing import Any

import torch

from vcollect._backend import driver, selection
from vcollect._backend.native import job, torch_private
from vcollect._backend.native.cuda import kernels, planner, workspace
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
        def packer(step: planner.Step, part: Work) -> job.Packer:
            return job.Packer(part, step.kernel.plan_struct.pack(step.plan))

        self._device, self._inputs, self._workspace = device, len(work.addresses), job.workspace_slice(work)
        self._counters, self._totals_bytes = schedule.counters, schedule.totals_bytes
        self._scratch_bytes = self._totals_bytes + 4 * schedule.part_states * work.variant.spec.state_fields
        assert self._counters <= workspace.COUNTERS
        assert self._scratch_bytes or not self._counters
        # Another thread's kernel could come between two launches, and use the stream's scratch too.
        self._shares_scratch = len(launches) == 1 and self._scratch_bytes <= workspace.SCRATCH_BYTES
        self._launch, self._read_parts = launches[-1], None
        if len(launches) == 1:
            self._job = packer(schedule.steps[0], work)
        else:
            self._read_parts = launches[0], packer(schedule.steps[0], work._replace(results=("state",)))
            self._job = packer(schedule.steps[1], work._replace(addresses=(0,)))
        self.layout_and_plan = self._job.layout_and_plan

    def run(self, arguments: list[Any]) -> None:
        """The plan's device has to be the current one."""
        stream = torch_private.cuda_stream(self._device)
        if not self._scratch_bytes:  # and then no counters either
            self._launch.run(stream, self._job.pack(*arguments))
            return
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
        if not scratch:
            own_scratch = torch_private.empty_cuda((self._scratch_bytes,), (1,), torch.uint8)
            scratch = own_scratch.data_ptr()
        part_states = scratch + self._totals_bytes
        if self._read_parts is None:
            arguments[self._workspace] = part_states, scratch, counters, 0
        else:
            arguments = self._read_into(part_states, stream, arguments)
        self._launch.run(stream, self._job.pack(*arguments))

    def _read_into(self, part_states: int, stream: int, arguments: list[Any]) -> list[Any]:
        """The first of two launches, whose result is the input of the second. Returns its arguments."""
        assert self._read_parts is not None
        (launch, first), start, stop = self._read_parts, self._workspace.start, self._workspace.stop + 1
        inputs, results, params = arguments[: self._inputs], arguments[self._inputs : start], arguments[stop:]
        value_type, unused = results[-1], job.NO_WORKSPACE
        launch.run(
            stream, first.pack(*inputs, part_states, value_type, *unused, first.layout_and_plan, *params)
        )
        return [part_states, *results, *unused, self._job.layout_and_plan, *params]
