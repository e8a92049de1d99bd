"""Stands in for what a program on fake tensors cannot have, such as a GPU, where a function mode cannot."""

from __future__ import annotations

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._subclasses.fake_tensor import FakeTensor
from torch.distributed.device_mesh import DeviceMesh
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _device, _foreach_utils

from vcollect._warnings import VirtualRankWarning, warn_once

from .._slot import patched
from .identity import Identity, on_ranks
from .imports import when_imported
from .memory import running_meter
from .names import require

_Replacement = Callable[..., Any]

# What ``Module.to`` reads its arguments with.
PARSE_MODULE_TO = vars(torch._C._nn).get("_parse_to")

_CHECKPOINTS = "torch.distributed.checkpoint.state_dict_saver"


class _Stream(torch.cpu.Stream):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def synchronize(self) -> None:
        """There is nothing to wait for."""


class _Event(torch.cpu.Event):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def elapsed_time(self, end_event: object) -> float:
        return float("nan")  # a fake run has no times


# What ``torch.cuda`` answers on a rank, whatever the arguments.
_ANSWERS: dict[str, Callable[[], Any]] = {
    **dict.fromkeys(("set_device", "synchronize", "empty_cache", "set_stream"), lambda: None),
    **dict.fromkeys(("device", "stream"), contextlib.nullcontext),
    **dict.fromkeys(("Stream", "current_stream", "default_stream"), _Stream),
    **dict.fromkeys(("memory_allocated", "memory_reserved"), lambda: running_meter().level().now),
    **dict.fromkeys(
        ("max_memory_allocated", "max_memory_reserved"), lambda: running_meter().level().recent_peak
    ),
    "reset_peak_memory_stats": lambda: running_meter().level().reset_recent_peak(),
    "Event": _Event,
    "current_device": lambda: 0,
    "device_count": lambda: 1,
    "is_bf16_supported": lambda: True,
}


@contextlib.contextmanager
def gpu_stand_ins(on_cpu: Callable[[Any], Any], gpu_was_named: Callable[[], bool]) -> Iterator[None]:
    """Patch torch for one run. ``on_cpu`` turns a device argument that names a GPU into the CPU."""

    def with_arguments(**changes: Callable[[Any], Any]) -> _Replacement:
        def call(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> Any:
            bound = inspect.signature(original).bind(*args, **kwargs)
            for name in changes.keys() & bound.arguments.keys():
                bound.arguments[name] = changes[name](bound.arguments[name])
            return original(*bound.args, **bound.kwargs)

        return call

    def foreach_devices(identity: Identity, original: Any) -> list[str]:
        # On a GPU, optimizers update all parameters at once by default, which takes more memory.
        return [*original(), "cpu"] if gpu_was_named() else list(original())

    def dropped(value: object) -> None:
        return None

    optimizer = sys.modules["torch.optim.optimizer"]
    patches: list[tuple[Any, str, _Replacement]] = [
        (DeviceMesh, "__init__", with_arguments(device_type=on_cpu)),
        (torch.autocast, "__init__", with_arguments(device_type=on_cpu)),
        (_device.DeviceContext, "__init__", with_arguments(device=on_cpu)),
        (DistributedDataParallel, "__init__", with_arguments(device_ids=dropped, output_device=dropped)),
        (dist, "init_process_group", with_arguments(device_id=dropped)),
        (torch.utils, "swap_tensors", _swap_tensors),
        (torch, "save", _skip_saving),
        (torch.serialization, "save", _skip_saving),
        (optimizer, "_get_foreach_kernels_supported_devices", foreach_devices),
    ]
    with contextlib.ExitStack() as undo:

        def patch(owner: Any, name: str, replacement: _Replacement) -> None:
            undo.enter_context(patched(owner, **{name: on_ranks(replacement, require(owner, name))}))

        for each in patches:
            patch(*each)
        when_imported(_CHECKPOINTS, lambda saver: patch(saver, "_save_state_dict", _skip_saving), undo)
        for name, answer in _ANSWERS.items():
            undo.enter_context(patched(torch.cuda, **{name: _answering(getattr(torch.cuda, name), answer)}))
        for module in (optimizer, _foreach_utils):
            types = require(module, "_foreach_supported_types")
            types.append(FakeTensor)
            undo.callback(types.remove, FakeTensor)
        yield


def _skip_saving(*args: Any, **kwargs: Any) -> None:
    # Even an attempt that failed would already have emptied the checkpoint of a real run.
    warn_once("fake tensors have no data, so nothing is saved", VirtualRankWarning)


def _swap_tensors(identity: Identity, original: Any, *tensors: Any) -> None:
    # ``Module.to`` swaps fake parameters, which the weak references in torch's memo of them would forbid.
    for tensor in tensors:
        if isinstance(tensor, FakeTensor):
            tensor.fake_mode.fake_tensor_converter.tensor_memo.clear()
    original(*tensors)


def _answering(original: Any, answer: Callable[[], Any]) -> Any:
    call = on_ranks(lambda *args, **kwargs: answer(), original)
    if not isinstance(original, type):
        return call

    # Modules that are imported during the run use a class in annotations, and derive from it.
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if cls is stand_in else original.__new__(cls, *args, **kwargs)

    stand_in = type(original.__name__, (original,), {"__new__": new})
    return stand_in
