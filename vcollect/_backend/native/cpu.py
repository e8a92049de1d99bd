"""Plans and runs a pass on the CPU, where each variant of a pass is a small shared library."""

import ctypes
import functools
from typing import Any, NamedTuple

import torch

from vcollect._backend import selection
from vcollect._backend.native import job, structs, torch_private
from vcollect._backend.native.source import source_of
from vcollect._backend.native.variants import Variant
from vcollect._backend.native.work import Work
from vcollect._build import Unit

EXPORT = 'extern "C" __attribute__((visibility("default")))'

_HEADER = "cpu/run.h"
_ROW_SPLIT = 32768  # elements of one task


class CpuPlan(NamedTuple):
    splits: int
    split_length: int


def plan_splits(work: Work) -> CpuPlan:
    """The cuts depend on the sizes alone, so the number of threads changes no bit."""
    length = _ROW_SPLIT
    if work.layout.columns > 1:  # one accumulator takes a whole split
        length = structs.constant(_HEADER, "kColumnBatch") * structs.constant(_HEADER, "kMaxSteps")
    return CpuPlan(1 if work.merges else max(1, -(-work.layout.length // length)), length)


@functools.cache
def unit(variant: Variant, merges: bool = False) -> Unit:
    columns = str(variant.spec.columns).lower()
    call = "run_merge" if merges else f"run_{'map' if variant.spec.outputs else 'reduction'}<{columns}>"
    name = variant.merge_label if merges else variant.label
    function = f"{EXPORT} void {selection.function_name(name)}(const KernelJob* job) {{ {call}(*job); }}"
    return Unit(name, source_of(variant, _HEADER, "CpuPlan", [function]))


def load(built: Unit, device: torch.device) -> Any:
    """The function of a unit, or None if it cannot be built."""
    library = selection.load(built, device, selection.setting())
    if not isinstance(library, ctypes.CDLL):
        return None
    function = library[selection.function_name(built.name)]
    function.restype = None
    return function


def executor(work: Work, device: torch.device) -> "_Executor | None":
    function = load(unit(work.variant, work.merges), device)
    return None if function is None else _Executor(work, function)


class _Executor:
    def __init__(self, work: Work, function: Any) -> None:
        plan, layout = plan_splits(work), work.layout
        states = plan.splits * layout.lines * layout.columns
        self._state_floats = states * work.variant.spec.state_fields if states > layout.rows else 0
        self._scratch_floats = self._state_floats + (2 * layout.rows if work.wants_totals else 0)
        self._job = job.Packer(work, structs.read(_HEADER, "CpuPlan").pack(plan))
        self._function, self._workspace = function, job.workspace_slice(work)
        self.layout_and_plan = self._job.layout_and_plan

    def run(self, arguments: list[Any]) -> None:
        part_states = 0
        if self._scratch_floats:
            scratch = torch_private.empty_cpu((self._scratch_floats,), (1,), torch.float32)
            part_states = scratch.data_ptr()
        totals, threads = part_states + 4 * self._state_floats, torch.get_num_threads()
        arguments[self._workspace] = part_states, totals, 0, threads
        self._function(self._job.pack(*arguments))
