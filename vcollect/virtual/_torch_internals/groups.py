"""The base classes of a process group and of its work that are written in Python."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from .._faults import unsupported
from .names import private


class PythonProcessGroup(dist.ProcessGroup):
    """What torch needs, besides collectives, of a group with no C++ backend, and its older method names."""

    def __init__(self, rank: int, size: int, name: str) -> None:
        super().__init__(rank, size)  # type: ignore[call-arg, arg-type, unused-ignore]
        self._name = name
        self._description = "undefined"

    def getBackendName(self) -> str:
        return "virtual"

    def getGroupName(self) -> str:
        return self._name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    @property
    def _device_types(self) -> list[torch.device]:
        # Torch puts the buffers of object collectives and barriers on this device.
        return [torch.device("cpu")]

    def _get_backend(self, device: torch.device) -> _NoBackend:  # type: ignore[override]
        return _NoBackend()

    def _start_coalescing(self: Any, device: torch.device) -> None:
        self.begin_batch()

    def _end_coalescing(self: Any, device: torch.device) -> Any:
        return self.end_batch()

    def _allgather_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single(*args, **kwargs)

    def allgather_into_tensor_coalesced(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.all_gather_single_coalesced(*args, **kwargs)

    def _reduce_scatter_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single(*args, **kwargs)

    def reduce_scatter_tensor_coalesced(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.reduce_scatter_single_coalesced(*args, **kwargs)

    def gather_into_tensor(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.gather_single(*args, **kwargs)

    def alltoall_base(self: Any, *args: Any, **kwargs: Any) -> Any:
        return self.all_to_all_single(*args, **kwargs)


class _NoBackend:
    """Answers torch's questions about a group's native backend, so that it takes its generic paths."""

    supports_coalescing = supports_splitting = False

    def __getattr__(self, name: str) -> NoReturn:
        raise unsupported(f"what needs a group's native backend, here its {name}")


class PythonWork(dist.Work):
    def _source_rank(self: Any) -> Any:
        return self.source_rank()


def unpack_reduce_op(op: Any) -> tuple[str, Any]:
    """The name of a ``ReduceOp``, and its factor if it has one."""
    name = _enum_name(getattr(op, "op", op))
    return name, op.__getstate__()[1] if name == "PREMUL_SUM" else None


# A native enum finds its name by searching all its members.
_enum_name = functools.cache(operator.attrgetter("name"))


def release_work(outputs: Sequence[torch.Tensor]) -> None:
    """Remove finished work from the registry in which functional collectives keep it until they wait."""
    for output in outputs:
        private.ops._c10d_functional.wait_tensor(output)
