"""The private names that virtual ranks rely on, and the check that this torch has them."""

from __future__ import annotations

import functools
import inspect
import operator
import sys
from typing import Any

import torch
from torch.distributed import device_mesh, distributed_c10d

# Untyped, because the stubs of private names differ between versions.
private: Any = torch
c10d: Any = distributed_c10d

DTENSOR = "torch.distributed.tensor"
C10D_TABLES = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")
C10D_SCALARS = {"_group_count": 0, "_backend": None, "_default_pg_init_method": None}
_C10D_OTHERS = ("_world", "_World", "_new_process_group_helper", "_is_barrier_after_init", "rendezvous")
# The names of a getter and its setter in ``torch._C``.
SWITCHES = (
    *(
        (f"_get_{kernel}_sdp_enabled", f"_set_sdp_use_{kernel}")
        for kernel in ("flash", "mem_efficient", "math", "cudnn", "overrideable")
    ),
    *(
        (f"_get_{name}", f"_set_{name}")
        for name in (
            "cublas_allow_bf16_reduced_precision_reduction",
            "cublas_allow_fp16_accumulation",
            "cublas_allow_fp16_reduced_precision_reduction",
            "cudnn_benchmark",
            "cudnn_deterministic",
            "cudnn_enabled",
            "deterministic_fill_uninitialized_memory",
            "math_sdp_allow_fp16_bf16_reduction",
            "mkldnn_deterministic",
            "mkldnn_enabled",
        )
    ),
)
_REQUIRED = (
    *(f"_C.{name}" for pair in SWITCHES for name in pair),
    *(
        f"_C._{verb}_{name}"
        for verb in ("get", "set")
        for name in ("cudnn_allow_tf32", "deterministic_algorithms", "sdp_priority_order")
    ),
    *(f"_C._{verb}_fp32_precision_{verb}ter" for verb in ("get", "set")),
    *(f"autograd.profiler._{verb}_profiler" for verb in ("prepare", "enable", "disable")),
    *(f"distributed.distributed_c10d.{name}" for name in (*C10D_TABLES, *C10D_SCALARS, *_C10D_OTHERS)),
    "_C._DisableAutocast",
    "_C._InferenceMode",
    "_C._distributed_c10d._register_process_group",
    "_C._distributed_c10d._set_global_rank",
    "_C._distributed_c10d._unregister_process_group",
    "_C._is_any_autocast_enabled",
    "_C._len_torch_dispatch_stack",
    "_C._dispatch_find_schema_or_throw",
    "_library.custom_ops.OPDEFS",
    "_library.custom_ops.OPDEF_TO_LIB",
    "_library.utils.RegistrationHandle",
    "autograd._engine_run_backward",
    "cuda._is_in_bad_fork",
    "nn.modules.module._global_forward_hooks",
    "nn.modules.module._global_is_full_backward_hook",
    "ops._c10d_functional.wait_tensor",
    "utils._python_dispatch._disable_current_modes",
)
_HELPER_PARAMETERS = ["group_size", "group_rank", "global_ranks_in_group", "backend", "store", "group_name"]


@functools.cache
def self_check() -> None:
    """Raise if this torch lacks something that virtual ranks rely on."""
    missing = []
    for path in _REQUIRED:
        try:
            operator.attrgetter(path)(torch)
        except AttributeError:
            missing.append(f"torch.{path}")
    if not missing:
        if list(inspect.signature(c10d._new_process_group_helper).parameters)[:6] != _HELPER_PARAMETERS:
            missing.append("the parameters of _new_process_group_helper")
        if "_thread_id" not in device_mesh.DeviceMesh.__eq__.__code__.co_names:
            missing.append("DeviceMesh._thread_id")
    if missing:
        raise _moved(", ".join(missing))


def _moved(what: str) -> RuntimeError:
    return RuntimeError(
        f"virtual ranks do not work with torch {torch.__version__}, which moved or changed {what}. "
        "They are tested with torch 2.11, 2.13 and 2.16."
    )


def lookup(module_name: str, path: str) -> Any:
    """A private name of a module that is too slow to import on spec, or None if it is not imported."""
    module = sys.modules.get(module_name)
    # A rank can be stopped halfway through an import.
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return require(module, path)


def require(module: Any, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        raise _moved(f"{module.__name__}.{path}") from None
