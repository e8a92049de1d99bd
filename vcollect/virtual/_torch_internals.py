"""Every use of torch's private API by virtual ranks. To support a new torch, start here.

Nothing private is looked up at import, so a torch that moved something fails in `self_check`, by name.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import inspect
import itertools
import operator
import sys
import threading
import urllib.parse
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.distributed import device_mesh, distributed_c10d

from ._faults import unsupported
from ._slot import Slot, attributes, patched

# Untyped, because the stubs of private names differ between versions.
_torch: Any = torch
_c10d: Any = distributed_c10d

_DYNAMO = "torch._dynamo.eval_frame"
_DTENSOR = "torch.distributed.tensor"
_C10D_TABLES = ("_pg_map", "_pg_names", "_pg_group_ranks", "_pg_backend_config", "_tags_to_pg", "_pg_to_tag")
_C10D_SCALARS = {"_group_count": 0, "_backend": None, "_default_pg_init_method": None}
_C10D_OTHERS = ("_world", "_World", "_new_process_group_helper", "_is_barrier_after_init", "rendezvous")
# The names of a getter and its setter in ``torch._C``. The priority order of attention kernels is left out:
# torch sets it for the GPU once per process, in whichever rank first runs attention.
_SWITCHES = (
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
    *(f"_C.{name}" for pair in _SWITCHES for name in pair),
    *(
        f"_C._{verb}_{name}"
        for verb in ("get", "set")
        for name in ("cudnn_allow_tf32", "deterministic_algorithms")
    ),
    *(f"_C._{verb}_fp32_precision_{verb}ter" for verb in ("get", "set")),
    *(f"autograd.profiler._{verb}_profiler" for verb in ("prepare", "enable", "disable")),
    *(f"distributed.distributed_c10d.{name}" for name in (*_C10D_TABLES, *_C10D_SCALARS, *_C10D_OTHERS)),
    "_C._DisableAutocast",
    "_C._InferenceMode",
    "_C._distributed_c10d._register_process_group",
    "_C._distributed_c10d._set_global_rank",
    "_C._distributed_c10d._set_thread_isolation_mode",
    "_C._distributed_c10d._unregister_all_process_groups",
    "_C._is_any_autocast_enabled",
    "_C._len_torch_dispatch_stack",
    "autograd._engine_run_backward",
    "cuda._is_in_bad_fork",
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
        if list(inspect.signature(_c10d._new_process_group_helper).parameters)[:6] != _HELPER_PARAMETERS:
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


def _lookup(module_name: str, path: str) -> Any:
    """A private name of a module that is too slow to import on spec, or None if it is not imported."""
    module = sys.modules.get(module_name)
    # A rank can be stopped halfway through an import.
    if module is None or getattr(module.__spec__, "_initializing", False):
        return None
    return _require(module, path)


def _require(module: ModuleType, path: str) -> Any:
    try:
        return operator.attrgetter(path)(module)
    except AttributeError:
        raise _moved(f"{module.__name__}.{path}") from None


# Process groups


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
        _torch.ops._c10d_functional.wait_tensor(output)


def versions(tensors: Sequence[torch.Tensor]) -> list[int]:
    """Counters that rise with each write in place. Inference tensors have none."""
    return [0 if tensor.is_inference() else tensor._version for tensor in tensors]


class Unobserved:
    """Hides tensor operations from autograd, autocast and dispatch modes, as a native backend's are."""

    # A class around the native guard: every call enters it twice, and ``torch.inference_mode`` in a generator
    # costs more than the copy that it guards.
    __slots__ = ("_guards",)

    def __enter__(self) -> None:
        self._guards: list[Any] = []
        self._hold(_torch._C._InferenceMode(True))
        if _torch._C._is_any_autocast_enabled():
            self._hold(_torch._C._DisableAutocast())
        if _torch._C._len_torch_dispatch_stack():
            self._hold(_torch.utils._python_dispatch._disable_current_modes())

    def _hold(self, guard: Any) -> None:
        guard.__enter__()
        self._guards.append(guard)

    def __exit__(self, *error: object) -> None:
        while self._guards:
            self._guards.pop().__exit__(None, None, None)


# The thread of a rank


@dataclass
class Identity:
    """Who the calling thread is, for the patches of `virtualized`."""

    rank: int
    world_size: int
    store: dist.Store
    # From a group's name and its global ranks to this rank's handle on it.
    make_group: Callable[[str, Sequence[int]], PythonProcessGroup]
    # Unique to the run and the rank, which a thread id is not.
    serial: int = field(default_factory=itertools.count(1).__next__)


class _ThisThread(threading.local):
    identity: Identity | None = None


_this_thread = _ThisThread()


def cuda_is_usable() -> bool:
    return torch.cuda.is_available() and not _torch.cuda._is_in_bad_fork()


@dataclass
class ThreadSettings:
    """The thread-local settings that a rank takes over from the caller."""

    num_threads: int
    stream: torch.cuda.Stream | None
    flush_denormal: bool

    @classmethod
    def of_this_thread(cls) -> ThreadSettings:
        # Asking for the stream would create a CUDA context, which a run on the CPU should not pay for.
        in_use = torch.cuda.is_initialized() and _torch._C._cuda_hasPrimaryContext(
            torch.cuda.current_device()
        )
        # Torch has no getter for this mode of the processor, but Python's floats obey it too.
        flush_denormal = sys.float_info.min / 2 == 0
        return cls(torch.get_num_threads(), torch.cuda.current_stream() if in_use else None, flush_denormal)

    def apply(self) -> None:
        torch.set_flush_denormal(self.flush_denormal)
        if torch.get_num_threads() != self.num_threads:
            torch.set_num_threads(self.num_threads)
        if self.stream is not None:
            torch.cuda.set_stream(self.stream)


@contextlib.contextmanager
def rank_thread(identity: Identity, settings: ThreadSettings) -> Iterator[None]:
    """Make a reused thread a rank, and leave nothing on it for the next one."""
    settings.apply()
    _registry.clear_this_thread()
    _this_thread.identity = identity
    autocast_dtypes = {device: torch.get_autocast_dtype(device) for device in ("cpu", "cuda")}
    try:
        # On exit this guard restores the grad mode and the dispatch keys, autocast's among them.
        with torch.inference_mode(False):
            yield
    finally:
        _this_thread.identity = None
        torch.set_default_device(None)
        for device, dtype in autocast_dtypes.items():
            torch.set_autocast_dtype(device, dtype)
        _registry.clear_this_thread()
        if _lookup(_DTENSOR, "DTensor") is not None:
            _clear_dtensor_caches()


def _clear_dtensor_caches() -> None:
    # They are unbounded and keyed by meshes, and no later rank has an equal mesh.
    _lookup(_DTENSOR, "DTensor._op_dispatcher.sharding_propagator.propagate_op_sharding").cache_clear()
    _require(torch, "_C._clear_DTensor_sharding_propagator_cache")()
    _lookup(f"{_DTENSOR}._redistribute", "_gen_transform_infos.cache_clear")()
    _lookup(f"{_DTENSOR}._redistribute", "clear_redistribute_planner_cache")()
    topology = _lookup(f"{_DTENSOR}._collective_utils", "MeshTopoInfo.build_from_mesh")
    if hasattr(topology, "cache_clear"):  # not cached in torch 2.11
        topology.cache_clear()


class _Registry:
    """The C++ table from names to groups, through which functional collectives find theirs."""

    def __init__(self) -> None:
        self._per_thread = False
        self._lock = threading.Lock()

    def set_per_thread(self, per_thread: bool) -> None:
        with self._lock:
            self._per_thread = per_thread
            _torch._C._distributed_c10d._set_thread_isolation_mode(per_thread)

    def clear_this_thread(self) -> None:
        # A rank that outlives its run would otherwise clear the table of the caller's real groups.
        with self._lock:
            if self._per_thread:
                _torch._C._distributed_c10d._unregister_all_process_groups()


_registry = _Registry()


# State of which each rank has its own


def slots() -> Iterator[Slot]:
    """Torch's private process-wide state. Ranks start without any, as a new process does."""
    yield attributes(_c10d, *_C10D_TABLES, *_C10D_SCALARS)._replace(
        initial=lambda callers, rank: {name: {} for name in _C10D_TABLES} | _C10D_SCALARS
    )
    yield attributes(_c10d._world, *vars(_c10d._World()))._replace(
        initial=lambda callers, rank: vars(_c10d._World())
    )
    yield Slot(_read_loss_handlers, _write_loss_handlers, lambda callers, rank: {}, comparable=True)
    yield Slot(_read_rng_tracker, _write_rng_tracker, lambda callers, rank: None, comparable=True)
    yield _flags()


def _flags() -> Slot:
    """The switches behind ``torch.backends``, determinism and anomaly mode. Ranks start with the caller's."""
    native = _torch._C

    def precision(backend: str, op: str) -> tuple[Callable[[], Any], Callable[..., Any]]:
        getter, setter = native._get_fp32_precision_getter, native._set_fp32_precision_setter
        return functools.partial(getter, backend, op), functools.partial(setter, backend, op)

    flags: list[tuple[Callable[[], Any], Callable[..., Any]]] = [
        *((getattr(native, getter), getattr(native, setter)) for getter, setter in _SWITCHES),
        (
            lambda: (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
            torch.set_anomaly_enabled,
        ),
        (
            lambda: (
                native._get_deterministic_algorithms(),
                torch.is_deterministic_algorithms_warn_only_enabled(),
            ),
            lambda mode, warn_only: native._set_deterministic_algorithms(mode, warn_only=warn_only),
        ),
        # From the general to the specific, since each of these changes what the later ones read.
        *(precision(backend, "all") for backend in ("generic", "cuda", "mkldnn")),
        (_unless_mixed(torch.get_float32_matmul_precision), torch.set_float32_matmul_precision),
        (_unless_mixed(native._get_cudnn_allow_tf32), native._set_cudnn_allow_tf32),
        *(precision(backend, op) for backend in ("cuda", "mkldnn") for op in ("matmul", "conv", "rnn")),
    ]
    getters = [getter for getter, _ in flags]

    def write(values: list[Any]) -> None:
        for (getter, setter), value in zip(flags, values, strict=True):
            if value is not None and getter() != value:
                setter(*value if isinstance(value, tuple) else (value,))

    return Slot(lambda: [getter() for getter in getters], write, comparable=True)


def _unless_mixed(getter: Callable[[], Any]) -> Callable[[], Any]:
    """Torch's older getters of precision raise while ``fp32_precision`` contradicts them. Give None then."""

    def read() -> Any:
        try:
            return getter()
        except RuntimeError:
            return None

    return read


def _loss_parallel_tables() -> tuple[dict[Any, Any], dict[Any, Any]]:
    """The handlers that ``loss_parallel`` installs, and the table that it installs them in."""
    handlers = _lookup(f"{_DTENSOR}.parallel.loss", "customized_loss_ops")
    if handlers is None:
        return {}, {}
    return handlers, _lookup(_DTENSOR, "DTensor._op_dispatcher._custom_op_handlers")


def _read_loss_handlers() -> dict[Any, Any]:
    handlers, table = _loss_parallel_tables()
    return {op: table[op] for op in handlers if op in table}


def _write_loss_handlers(installed: dict[Any, Any]) -> None:
    handlers, table = _loss_parallel_tables()
    for op in handlers:
        table.pop(op, None)
    table.update(installed)


def _read_rng_tracker() -> Any:
    return _lookup(f"{_DTENSOR}._random", "_rng_tracker")


def _write_rng_tracker(tracker: Any) -> None:
    vars(sys.modules[f"{_DTENSOR}._random"])["_rng_tracker"] = tracker


# Patches that last for one run


@contextlib.contextmanager
def virtualized() -> Iterator[None]:
    """Patch torch so that, on the thread of a rank, every process group that it creates is virtual."""
    profiler = _OneProfiler()
    with contextlib.ExitStack() as undo:
        for owner, name, replacement in (
            (_c10d, "rendezvous", _rendezvous),
            (_c10d, "_new_process_group_helper", _create_group),
            (_c10d, "_is_barrier_after_init", _no_store_barrier),
            (dist, "split_group", _refuse_to_split),
            (device_mesh.DeviceMesh, "__init__", _init_mesh),
            (device_mesh.DeviceMesh, "__setstate__", _init_mesh),
            (device_mesh.DeviceMesh, "__getstate__", _portable_mesh_state),
            (torch.autograd.profiler, "_prepare_profiler", profiler.claim),
            (torch.autograd.profiler, "_enable_profiler", profiler.claim),
            (torch.autograd.profiler, "_disable_profiler", profiler.release),
            (torch.autograd, "_engine_run_backward", _backward_on_this_thread),
        ):
            original = getattr(owner, name)
            undo.callback(setattr, owner, name, original)
            setattr(owner, name, _on_ranks(replacement, original))
        # C++ log lines carry this number, and ``init_process_group`` sets it.
        undo.callback(
            _torch._C._distributed_c10d._set_global_rank, dist.get_rank() if dist.is_initialized() else -1
        )
        undo.callback(_registry.set_per_thread, False)
        _registry.set_per_thread(True)
        _force_eager(undo)
        yield


def _on_ranks(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def patched(*args: Any, **kwargs: Any) -> Any:
        identity = _this_thread.identity
        if identity is None:
            return original(*args, **kwargs)
        return replacement(identity, original, *args, **kwargs)

    return patched


def _rendezvous(
    identity: Identity, original: Any, url: str, rank: int = -1, world_size: int = -1, **kwargs: Any
) -> Iterator[Any]:
    query = dict(urllib.parse.parse_qsl(urllib.parse.urlparse(url).query))
    _check_identity(identity, int(query.get("rank", -1)), int(query.get("world_size", -1)))
    _check_identity(identity, rank, world_size)
    yield identity.store, identity.rank, identity.world_size


def _check_identity(identity: Identity, rank: int | None, world_size: int) -> None:
    for name, given, own in (("rank", rank, identity.rank), ("world_size", world_size, identity.world_size)):
        if given not in (-1, own):
            raise ValueError(
                f"init_process_group got {name}={given} on virtual rank {identity.rank} of "
                f"{identity.world_size}, expected {own}. For a group of fewer ranks, use new_group"
            )


def _no_store_barrier(identity: Identity, original: Any) -> int:
    # With TORCH_DIST_INIT_BARRIER=1 torch would wait on the store, without handing over.
    return 0


def _refuse_to_split(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> NoReturn:
    raise unsupported("split_group; use new_group")


def _create_group(
    identity: Identity,
    original: Any,
    group_size: int,
    group_rank: int | None,
    global_ranks_in_group: Sequence[int],
    backend: str,
    store: dist.Store,
    group_name: str,
    *,
    pg_tag: str | None = None,
    group_desc: str | None = None,
    **native_options: Any,
) -> tuple[Any, dist.Store | None]:
    """Create a virtual group, and enter it in torch's tables under the backend name that was asked for."""
    world = _c10d._world
    if not dist.is_initialized():  # given a store, ``init_process_group`` skips the rendezvous
        _check_identity(identity, group_rank, group_size)
    members = tuple(global_ranks_in_group) or range(identity.world_size)
    if identity.rank not in members:
        return dist.GroupMember.NON_GROUP_MEMBER, None
    tag = f"user:{pg_tag}" if pg_tag else f"ptd:{group_name}"
    for existing in world.tags_to_pg.get(tag, ()):
        if tuple(world.pg_group_ranks[existing]) == members:
            return existing, world.pg_map[existing][1]

    group = identity.make_group(group_name, members)
    group.setGroupDesc(group_desc or "undefined")
    group_store = dist.PrefixStore(f"{group_name}/", store)
    world.pg_map[group] = backend, group_store
    world.pg_names[group] = group_name
    world.pg_backend_config[group] = backend if ":" in backend else f"cpu:{backend},cuda:{backend}"
    world.pg_to_tag[group] = tag
    for key in [tag] if pg_tag else [tag, ""]:
        world.tags_to_pg.setdefault(key, []).append(group)
    _torch._C._distributed_c10d._register_process_group(group_name, group)
    return group, group_store


def _init_mesh(identity: Identity, original: Any, mesh: Any, *args: Any, **kwargs: Any) -> None:
    # Meshes of different ranks compare equal otherwise, and DTensor's caches serve one rank another's sizes.
    original(mesh, *args, **kwargs)
    mesh._thread_id, mesh._hash = identity.serial, None


def _portable_mesh_state(identity: Identity, original: Any, mesh: Any) -> Any:
    # As a real process would save it, so that one can load it.
    return original(mesh) | {"_thread_id": None, "_hash": None}


class _OneProfiler:
    """The native profiler has one session per process, and crashes if a second thread opens another."""

    def __init__(self) -> None:
        self._rank: int | None = None

    def claim(self, identity: Identity, original: Any, *args: Any, **kwargs: Any) -> Any:
        if self._rank not in (None, identity.rank):
            raise unsupported(
                f"a profiler on several ranks at once, and rank {self._rank} has one open; profile one rank"
            )
        result = original(*args, **kwargs)
        self._rank = identity.rank
        return result

    def release(self, identity: Identity, original: Any) -> Any:
        if self._rank not in (None, identity.rank):
            raise unsupported(f"stopping the profiler of another rank, here rank {self._rank}")
        self._rank = None
        return original()


def _backward_on_this_thread(identity: Identity, original: Any, *args: Any, **kwargs: Any) -> Any:
    # CUDA backward otherwise runs on one thread shared by all ranks, where a collective would block them all.
    # It is set for each call, because ``inference_mode(False)`` turns multithreading back on.
    with torch.autograd.set_multithreading_enabled(False):
        return original(*args, **kwargs)


def _force_eager(undo: contextlib.ExitStack) -> None:
    """Switch ``torch.compile`` off. Ranks would share compiled code, with the first one's rank baked in."""

    def switch_off(dynamo: Any) -> None:
        undo.callback(setattr, dynamo, "_stance", _require(dynamo, "_stance"))
        eager = dynamo._stance = _require(dynamo, "DynamoStance")("force_eager")
        original = _require(dynamo, "_callback_from_stance")

        def whatever_the_stance(callback: Any) -> Any:
            dynamo._stance = eager  # a rank may have called ``set_stance``
            return original(callback)

        undo.enter_context(patched(dynamo, _callback_from_stance=whatever_the_stance))

    if _DYNAMO in sys.modules:
        switch_off(sys.modules[_DYNAMO])
    else:
        # Importing dynamo takes seconds, so that is left to a rank that needs it.
        hook = _AfterImport(_DYNAMO, switch_off)
        sys.meta_path.insert(0, hook)
        undo.callback(sys.meta_path.remove, hook)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Calls ``action`` with a submodule as soon as that has been executed."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> Any:
        spec: Any = importlib.machinery.PathFinder.find_spec(name, path) if name == self._name else None
        if spec is None:
            return None

        def execute(module: ModuleType) -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            self._action(module)

        spec.loader.exec_module = execute
        return spec


# Script mode

# Each has its own binding of the function through which its API turns a device argument into an index.
_DEVICE_INDEX_USERS = (
    "torch.accelerator",
    "torch.accelerator.memory",
    "torch.accelerator.random",
    "torch.cuda",
    "torch.cuda.memory",
    "torch.nn.parallel.distributed",
)


@contextlib.contextmanager
def device_indices_through(redirect: Callable[[int], int]) -> Iterator[None]:
    """Apply ``redirect`` to the device arguments of ``torch.cuda``, ``torch.accelerator`` and DDP."""

    def redirecting(original: Callable[..., int]) -> Callable[..., int]:
        return lambda *args, **kwargs: redirect(original(*args, **kwargs))

    with contextlib.ExitStack() as undo:
        for module in filter(None, map(sys.modules.get, _DEVICE_INDEX_USERS)):
            original = _require(module, "_get_device_index")
            undo.enter_context(patched(module, _get_device_index=redirecting(original)))
        yield


def backward_within(
    context: Callable[[], contextlib.AbstractContextManager[Any]],
) -> contextlib.AbstractContextManager[None]:
    """Run autograd's engine inside ``context()``. Torch sets function modes aside on the way there."""
    original = _require(torch.autograd, "_engine_run_backward")

    def run_backward(*args: Any, **kwargs: Any) -> Any:
        with context():
            return original(*args, **kwargs)

    return patched(torch.autograd, _engine_run_backward=run_backward)


def import_locks() -> dict[str, Any]:
    """Python's table of the locks that threads hold while they import, by module name."""
    locks: dict[str, Any] = vars(importlib)["_bootstrap"]._module_locks
    return locks
