"""What a CUDA kernel takes of the GPU, as reported by ptxas, the assembler inside NVRTC."""

import re
from dataclasses import dataclass

from .errors import BuildError
from .nvrtc_search import find_nvrtc
from .sources import Unit
from .target import Target


@dataclass(frozen=True)
class ResourceUsage:
    """The registers and the local memory of one thread, and the static shared memory of one block."""

    registers: int
    stack_bytes: int
    spill_store_bytes: int
    spill_load_bytes: int
    shared_bytes: int

    @property
    def spills(self) -> bool:
        return bool(self.spill_store_bytes or self.spill_load_bytes)


def resource_usage(unit: Unit, target: Target) -> ResourceUsage:
    """Compile a CUDA unit, with no use of the cache, and return ptxas's report on it."""
    log = find_nvrtc(target).compile(unit, target, ["--ptxas-options=-v"]).log
    if not (registers := re.search(r"Used (\d+) registers", log)):
        raise BuildError(f"ptxas reported no kernel in {unit.name}:\n{log}")

    def total(what: str) -> int:
        """A function that was not inlined has a line of its own."""
        return sum(map(int, re.findall(rf"(\d+) bytes {what}", log)))

    return ResourceUsage(
        registers=int(registers[1]),
        stack_bytes=total("stack frame"),
        spill_store_bytes=total("spill stores"),
        spill_load_bytes=total("spill loads"),
        shared_bytes=total("smem"),
    )
