"""Stands in for what a program on fake tensors cannot have, such as a GPU, where a function mode cannot."""

from __future__ import annotations

import contextlib
import functools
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

from .._slot import patched, shadowed
from . import checkpoints, safeguards, shortcuts
from .fake_copies import loaded_as_fake
from .identity import Identity, on_ranks
from .imports import when_imported
from .memory import running_meter
from .names import require
from .real_tensors import RealTensors

_Replacement = Callable[..., Any]

# What ``Module.to`` reads its arguments with.
PARSE_MODULE_TO = vars(torch._C._nn).get("_parse_to")

_CHECKPOINTS = "torch.distributed.checkpoint"
_CAPTURABLE = "_get_capturable_supported_devices"
_FSDP = "torch.distributed.fsdp._fully_shard._fully_shard"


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
    **dict.fromkeys(("set_rng_state", "set_rng_state_all"), lambda: None),
    "get_rng_state": torch.get_rng_state,
    "get_rng_state_all": lambda: [torch.get_rng_state()],
    "get_device_name": lambda: "fake GPU",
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
            bound.apply_defaults()
            for name in changes.keys() & bound.arguments.keys():
                bound.arguments[name] = changes[name](bound.arguments[name])
            return original(*bound.args, **bound.kwargs)

        return call

    def foreach_devices(identity: Identity, original: Any) -> list[str]:
        # On a GPU, optimizers update all parameters at once by default, which takes more memory.
        return [*original(), "cpu"] if gpu_was_named() else list(original())

    def autocast(
        identity: Identity,
        original: Any,
        self: Any,
        device_type: str,
        dtype: Any = None,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        if dtype is None and device_type == "cuda":
            dtype = torch.get_autocast_dtype("cuda")
        original(self, on_cpu(device_type), dtype, *args, **kwargs)

    def load(
        identity: Identity, original: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        location = "meta" if str(on_cpu(map_location)) == "meta" else "cpu"
        return loaded_as_fake(lambda: original(f, location, *args, **kwargs))

    def dropped(value: object) -> None:
        return None

    optimizer = sys.modules["torch.optim.optimizer"]
    patches: list[tuple[Any, str, _Replacement]] = [
        (DeviceMesh, "__init__", with_arguments(device_type=on_cpu)),
        (torch.autocast, "__init__", autocast),
        (torch.amp.GradScaler, "__init__", with_arguments(device=lambda device: on_cpu(device or "cuda"))),
        (torch.amp.GradScaler, "_maybe_opt_step", shortcuts.always_step),
        (_device.DeviceContext, "__init__", with_arguments(device=on_cpu)),
        (DistributedDataParallel, "__init__", with_arguments(device_ids=dropped, output_device=dropped)),
        (dist, "init_process_group", with_arguments(device_id=dropped)),
        (torch.nn.Module, "_apply", safeguards.convert_module),
        (torch.nn.Module, "register_parameter", safeguards.registering("_parameters", "param")),
        (torch.nn.Module, "register_buffer", safeguards.registering("_buffers", "tensor")),
        (torch.utils, "swap_tensors", safeguards.swap_tensors),
        *((owner, "save", checkpoints.save) for owner in (torch, torch.serialization)),
        # Only a ``save`` that was imported by name before the run gets this far.
        (torch.serialization, "_open_zipfile_writer", checkpoints.refuse_saving),
        *((owner, "load", load) for owner in (torch, torch.serialization)),
        (torch.utils.data.DataLoader, "__iter__", shortcuts.without_workers),
        (torch.nn.init, "_no_grad_trunc_normal_", shortcuts.trunc_normal),
        (torch.nn.SyncBatchNorm, "forward", shortcuts.sync_batch_norm),
        (DistributedDataParallel, "_passing_sync_batchnorm_handle", _nothing),
        (torch.Tensor, "_reduce_ex_internal", checkpoints.pickle_real),
        (torch.Tensor, "record_stream", _nothing),
        *((torch.cuda.nvtx, name, _nothing) for name in ("range_push", "range_pop", "mark")),
        *(
            (module, _CAPTURABLE, _and_the_cpu)
            for name, module in list(sys.modules.items())
            if name.startswith("torch.optim.") and hasattr(module, _CAPTURABLE)
        ),
        (optimizer, "_get_foreach_kernels_supported_devices", foreach_devices),
    ]
    # These modules are too slow to import on spec.
    later: list[tuple[str, str, _Replacement]] = [
        (f"{_CHECKPOINTS}.state_dict_saver", "_save_state_dict", checkpoints.skip_saving),
        (f"{_CHECKPOINTS}.state_dict_loader", "_load_state_dict", checkpoints.skip_loading),
        (f"{_CHECKPOINTS}.staging", "DefaultStager.stage", checkpoints.skip_staging),
        (f"{_CHECKPOINTS}.staging", "BlockingAsyncStager.stage", checkpoints.skip_staging),
        *(
            (
                f"{_CHECKPOINTS}._async_{kind.lower()}_executor",
                f"_{kind}BasedAsyncCheckpointExecutor.execute_save",
                checkpoints.skip_upload,
            )
            for kind in ("Thread", "Process")
        ),
        (_FSDP, "_validate_module", safeguards.validate_for_sharding),
    ]
    with contextlib.ExitStack() as undo:

        def patch(owner: Any, name: str, replacement: _Replacement) -> None:
            # A module that is imported during the run can keep the stand-in, and use it in a run with data.
            def call(identity: Identity, original: Any, /, *args: Any, **kwargs: Any) -> Any:
                if RealTensors.current is None:
                    return original(*args, **kwargs)
                return replacement(identity, original, *args, **kwargs)

            path, _, name = name.rpartition(".")
            owner = require(owner, path) if path else owner
            present = require(owner, name)
            stand_in = on_ranks(call, present)
            vars(stand_in)["__prepare_scriptable__"] = lambda: present  # TorchScript compiles the original
            undo.enter_context(shadowed(owner, name, stand_in))

        for each in patches:
            patch(*each)
        for module_name, name, replacement in later:
            when_imported(module_name, functools.partial(patch, name=name, replacement=replacement), undo)
        for name, answer in _ANSWERS.items():
            undo.enter_context(patched(torch.cuda, **{name: _answering(getattr(torch.cuda, name), answer)}))
        for module in (optimizer, _foreach_utils):
            types = require(module, "_foreach_supported_types")
            types.append(FakeTensor)
            undo.callback(types.remove, FakeTensor)
        yield


def _nothing(*args: Any, **kwargs: Any) -> None:
    return None


def _and_the_cpu(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> list[str]:
    return [*original(*args, **kwargs), "cpu"]


def _answering(original: Any, answer: Callable[[], Any]) -> Any:
    call = on_ranks(lambda *args, **kwargs: answer(), original)
    if not isinstance(original, type):
        return call

    # Modules that are imported during the run use a class in annotations, and derive from it.
    def new(cls: type, *args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs) if cls is stand_in else original.__new__(cls, *args, **kwargs)

    stand_in = type(original.__name__, (original,), {"__new__": new})
    return stand_in
