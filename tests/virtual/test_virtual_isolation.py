"""Ranks are isolated from each other, from the caller, and from later runs."""

import builtins
import contextlib
import contextvars
import gc
import io
import os
import random
import subprocess
import sys
import threading
import warnings
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from vcollect.virtual import Deadlock, run


def test_each_rank_has_its_own_arguments_with_their_aliasing():
    def fn(x, *, same):
        x += dist.get_rank()
        dist.barrier()
        return same.item()

    x = torch.zeros(1)
    assert run(fn, 3, (x,), {"same": x}) == [0.0, 1.0, 2.0]
    assert x.item() == 0.0


def test_each_rank_has_a_copy_of_the_callers_context():
    variable = contextvars.ContextVar("variable")
    variable.set("caller")

    def fn():
        inherited = variable.get()
        variable.set(dist.get_rank())
        dist.barrier()
        return inherited, variable.get()

    assert run(fn, 2) == [("caller", 0), ("caller", 1)]
    assert variable.get() == "caller"


@pytest.fixture(params=["torch", pytest.param("cuda", marks=pytest.mark.gpu), "python", "numpy"])
def generator(request):
    """A function that seeds a global generator, and one that draws from it."""
    if request.param == "python":
        return random.seed, lambda: random.gauss(0, 1)
    if request.param == "numpy":
        numpy = pytest.importorskip("numpy")
        return numpy.random.seed, numpy.random.randn
    return torch.manual_seed, lambda: torch.randn(
        (), device="cuda" if request.param == "cuda" else "cpu"
    ).item()


def test_each_rank_has_its_own_generators_which_start_as_the_callers(generator):
    seed, draw = generator

    def draws(rank, between):
        values = [draw()]
        seed(rank)
        for _ in range(3):
            between()
            values.append(draw())
        return values

    seed(7)
    results = run(lambda: draws(dist.get_rank(), dist.barrier), 2)
    assert draw() == results[0][0]
    for rank in range(2):
        seed(7)
        assert results[rank] == draws(rank, lambda: None)


@pytest.mark.parametrize("kind", ["MT19937", "Philox"])
def test_hand_overs_keep_numpys_stream_whatever_its_bit_generator(kind):
    generators = pytest.importorskip("numpy.random")

    def draws(between):
        values = [generators.randn()]
        with_a_spare = generators.get_state(legacy=False)
        for step in (generators.randn, lambda: generators.set_state(with_a_spare), generators.randn):
            values.append(step())
            between()
        return [*values, *generators.rand(700), between(), generators.randn()]

    original = generators.get_bit_generator()
    generators.set_bit_generator(getattr(generators, kind)(0))
    try:
        results = run(lambda: draws(dist.barrier), 2)
        assert results == [draws(lambda: None)] * 2
    finally:
        generators.set_bit_generator(original)


def test_each_rank_has_its_own_environment(monkeypatch):
    monkeypatch.setenv("INHERITED", "yes")

    def fn():
        if dist.get_rank() == 0:
            os.environ["ADDED"] = "added"
            del os.environ["INHERITED"]
        dist.barrier()
        in_child = subprocess.check_output("echo $RANK $LOCAL_RANK $WORLD_SIZE $ADDED $INHERITED", shell=True)
        return os.environ["RANK"], in_child.decode().strip()

    assert run(fn, 2) == [("0", "0 0 2 added"), ("1", "1 1 2 yes")]


def test_each_rank_has_its_own_default_dtype_output_and_caught_warnings():
    def fn():
        rank = dist.get_rank()
        torch.set_default_dtype([torch.float64, torch.float16][rank])
        with (
            contextlib.redirect_stdout(io.StringIO()) as output,
            warnings.catch_warnings(record=True) as caught,
        ):
            warnings.simplefilter("always")
            dist.barrier()
            print(rank, end="")
            warnings.warn(str(rank), stacklevel=1)
        return torch.ones(1).dtype, output.getvalue(), [str(warning.message) for warning in caught]

    assert run(fn, 2) == [(torch.float64, "0", ["0"]), (torch.float16, "1", ["1"])]


def test_ranks_start_with_the_callers_settings_but_not_its_modes():
    def fn():
        x = torch.ones(1)
        inherited = x.dtype, torch.is_anomaly_enabled(), os.environ["LOCAL_WORLD_SIZE"]
        return inherited, (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), x.device.type)

    torch.set_default_dtype(torch.float64)
    try:
        with (
            torch.autograd.set_detect_anomaly(True),
            torch.no_grad(),
            torch.autocast("cpu"),
            torch.device("meta"),
        ):
            results = run(fn, 2)
    finally:
        torch.set_default_dtype(torch.float32)
    assert results == [((torch.float64, True, "2"), (True, False, "cpu"))] * 2


def test_thread_settings_do_not_reach_the_next_run():
    def settings():
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), autocast, torch.ones(1).device, torch.get_num_threads()

    def change():
        torch.set_grad_enabled(False)
        torch.set_autocast_enabled("cpu", True)
        torch.set_autocast_dtype("cpu", torch.float16)
        torch.set_default_device("meta")
        torch.set_num_threads(torch.get_num_threads() + 1)

    before = settings()
    run(change, 1)
    assert [settings(), *run(settings, 1)] == [before] * 2


@pytest.mark.gpu
def test_ranks_start_on_the_callers_stream():
    torch.zeros(1, device="cuda")
    with torch.cuda.stream(side := torch.cuda.Stream()):
        assert run(torch.cuda.current_stream, 2) == [side] * 2
    assert run(torch.cuda.current_stream, 2) == [torch.cuda.current_stream()] * 2


def process_state():
    return (
        dict(os.environ),
        random.getstate(),
        torch.get_rng_state().tolist(),
        torch.get_default_dtype(),
        (sys.excepthook, sys.stdout, list(sys.meta_path)),
        (dist.is_initialized(), dist.get_pg_count(), list(dist.Backend.backend_list)),
        {name: id(value) for name, value in vars(dist.distributed_c10d).items() if name.startswith("_pg")},
        (dist.distributed_c10d._new_process_group_helper, DeviceMesh.__init__),
    )


def disturb(ending):
    os.environ["DISTURBED"] = "1"
    random.random()
    torch.manual_seed(dist.get_rank())
    torch.set_default_dtype(torch.float64)
    funcol.all_reduce(torch.ones(1), "sum", dist.new_group()).wait()
    if dist.get_rank() == 0 and ending is Deadlock:
        dist.barrier()
    if dist.get_rank() == 1 and ending is ValueError:
        raise ValueError


@pytest.mark.parametrize("ending", [None, Deadlock, ValueError])
def test_the_process_is_as_it_was(ending):
    before = process_state()
    with pytest.raises(ending) if ending else contextlib.nullcontext():
        run(disturb, 2, (ending,))
    assert process_state() == before


@pytest.mark.skipif(sys.platform != "linux", reason="names the loopback interface as Linux does")
@pytest.mark.parametrize("ending", [None, Deadlock])
def test_a_real_process_group_still_works(ending, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.excepthook)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        real = dist.group.WORLD
        with pytest.raises(ending) if ending else contextlib.nullcontext():
            run(disturb, 2, (ending,))
        assert dist.group.WORLD is real
        assert funcol.all_reduce(torch.ones(1), "sum", real).tolist() == [1.0]
        assert dist.new_group().size() == 1
    finally:
        dist.destroy_process_group()


@pytest.mark.parametrize("fails", [False, True])
def test_runs_leave_no_threads_groups_or_tensors(fails):
    references = []

    def fn(x):
        mesh = init_device_mesh("cpu", (3,))
        (distribute_tensor(x, mesh, [Shard(0)]) * 2).full_tensor()
        never_waited_for = funcol.all_reduce(x, "sum", mesh)
        references.extend(map(weakref.ref, (x, mesh, dist.group.WORLD, never_waited_for.elem)))
        if not (fails and dist.get_rank() == 0):
            dist.barrier()

    def once():
        with pytest.raises(Deadlock) if fails else contextlib.nullcontext():
            run(fn, 3, (torch.ones(3),))

    threads = threading.active_count()
    for _ in range(4):
        once()
    gc.collect()
    assert threading.active_count() == threads
    assert [reference() for reference in references] == [None] * 48


def flags():
    backends = torch.backends
    return (
        (backends.cuda.flash_sdp_enabled(), backends.cuda.math_sdp_enabled()),
        (torch.is_anomaly_enabled(), torch.is_anomaly_check_nan_enabled()),
        (torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()),
        (backends.cudnn.enabled, backends.cudnn.benchmark, backends.cudnn.conv.fp32_precision),
        (backends.fp32_precision, backends.cuda.matmul.fp32_precision, backends.mkldnn.matmul.fp32_precision),
        (backends.cudnn.deterministic, backends.cuda.matmul.allow_bf16_reduced_precision_reduction),
        (Path.cwd(), list(warnings.filters), print, (torch.tensor(1e-30) * 1e-10).item()),
    )


CHANGES = {
    "attention": lambda: torch.backends.cuda.enable_flash_sdp(False),
    "anomaly": lambda: torch.autograd.set_detect_anomaly(True, check_nan=False),
    "deterministic": lambda: torch.set_deterministic_debug_mode("warn"),
    "matmul precision": lambda: torch.set_float32_matmul_precision("medium"),
    "cublas tf32": lambda: setattr(torch.backends.cuda.matmul, "allow_tf32", True),
    "cublas reduction": lambda: setattr(
        torch.backends.cuda.matmul, "allow_bf16_reduced_precision_reduction", False
    ),
    "fp32 precision": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "conv precision": lambda: setattr(torch.backends.cudnn.conv, "fp32_precision", "ieee"),
    "cudnn tf32": lambda: setattr(torch.backends.cudnn, "allow_tf32", False),
    "cudnn benchmark": lambda: setattr(torch.backends.cudnn, "benchmark", True),
    "cudnn enabled": lambda: setattr(torch.backends.cudnn, "enabled", False),
    "cudnn deterministic": lambda: setattr(torch.backends.cudnn, "deterministic", True),
    "directory": lambda: os.chdir(Path(torch.__file__).parent),
    "filters": lambda: warnings.filterwarnings("ignore", "one rank's"),
    "print": lambda: setattr(builtins, "print", lambda *args: None),
    "denormals": lambda: torch.set_flush_denormal(True),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_global_flag_stays_with_the_rank_that_set_it(change):
    def fn():
        if dist.get_rank() == 1:
            CHANGES[change]()
        own = flags()
        dist.barrier()
        assert flags() == own
        return own

    def older_getters():
        return torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32

    before, older = flags(), older_getters()
    assert [own == before for own in run(fn, 3)] == [True, False, True]
    assert [flags(), *run(flags, 3)] == [before] * 4
    assert older_getters() == older


def test_a_rank_may_remove_its_working_directory(tmp_path):
    def fn():
        (folder := tmp_path / str(dist.get_rank())).mkdir()
        os.chdir(folder)
        folder.rmdir()
        dist.barrier()

    before = Path.cwd()
    run(fn, 2)
    assert Path.cwd() == before


def test_the_threads_of_a_rank_are_not_daemons():
    assert run(lambda: threading.Thread().daemon, 2) == [False, False]


def test_one_rank_at_a_time_may_profile():
    def fn(ranks):
        with (
            torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU])
            if dist.get_rank() in ranks
            else contextlib.nullcontext()
        ):
            dist.barrier()

    with pytest.raises(NotImplementedError, match="a profiler on several ranks at once"):
        run(fn, 2, ([0, 1],))
    run(lambda: (fn([0]), dist.barrier(), fn([1])), 2)


def test_thread_locals_are_a_ranks_own_and_end_with_the_run():
    local = threading.local()

    def fn():
        found, local.rank = hasattr(local, "rank"), dist.get_rank()
        dist.barrier()
        return found, local.rank

    assert run(fn, 2) == run(fn, 2) == [(False, 0), (False, 1)]
