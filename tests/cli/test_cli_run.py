"""`vcollect run` on programs written for torchrun."""

import builtins
import importlib
import logging
import os
import signal
import subprocess
import sys
import textwrap
import zipfile
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
from cli_calls import assert_refused, vcollect
from real_ranks import run_launcher

from vcollect.virtual import _script, _threads
from vcollect.virtual._one_gpu import OneGpu
from vcollect.virtual._packages import Copies, PackageRule, Script

PREAMBLE = (
    "import os, signal, sys, torch, torch.distributed as dist; "
    "dist.init_process_group('gloo'); rank = dist.get_rank()\n"
)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(name, text=""):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(textwrap.dedent(text).lstrip("\n"))
    return path.absolute()


def job(body, *options, ranks=2):
    """Run ``body`` from line 2 of job.py, after the default group is initialised."""
    return vcollect("run", "-n", ranks, *options, write("job.py", PREAMBLE + textwrap.dedent(body).strip()))


def printed(finished):
    assert finished.code == 0, finished.stderr
    return finished.stdout.splitlines()


@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_a_script_gets_its_arguments_its_environment_and_its_backend(backend):
    write(
        "job.py",
        """
        import os, sys, torch, torch.distributed as dist
        if __name__ == "__main__":
            assert not dist.is_initialized() and dist.is_torchelastic_launched()
            dist.init_process_group(sys.argv.pop(1))
            x = torch.tensor(int(os.environ["LOCAL_RANK"]) + 1)
            dist.all_reduce(x)
            print(os.environ["RANK"], os.environ["WORLD_SIZE"], dist.get_backend(), x.item(), *sys.argv[1:])
            dist.destroy_process_group()
        """,
    )
    finished = vcollect("run", "--nproc-per-node=3", "job.py", backend, "-n", "9", "--t", "--", "--help")
    assert printed(finished) == [f"{rank} 3 {backend} 6 -n 9 --t -- --help" for rank in range(3)]


def test_each_rank_has_its_own_copy_of_the_scripts_modules(monkeypatch):
    write("package/__init__.py")
    for module in ("beside", "package/inner", "namespace/inner", "src/on_path", "target/installed"):
        write(f"{module}.py", "ranks = []")
    write(".venv/site-packages/in_venv.py", "ranks = []")
    write("target/installed-1.0.dist-info/METADATA")
    for folder in ("src", "target", ".venv/site-packages"):
        monkeypatch.syspath_prepend(Path(folder).absolute())
    finished = job("""
        import beside, package.inner, namespace.inner, on_path, installed, in_venv
        modules = beside, package.inner, namespace.inner, on_path, installed, in_venv
        for module in modules:
            module.ranks.append(rank)
        dist.barrier()
        import beside as again, __main__
        print(*(module.ranks for module in modules), again is beside, __main__.rank)
    """)
    del sys.modules["installed"], sys.modules["in_venv"]
    assert printed(finished) == [f"{f'[{rank}] ' * 4}[0, 1] [0, 1] True {rank}" for rank in range(2)]


def test_ranks_share_a_process_with_its_libraries_and_their_loggers():
    library = logging.getLogger("library")
    finished = job("""
        import logging, vcollect
        dist.barrier()
        print(os.getpid(), id(torch), id(vcollect), id(logging.getLogger("library")))
    """)
    shared = [sys.modules["torch"], sys.modules["vcollect"], library]
    line = " ".join(map(str, [os.getpid(), *map(id, shared)]))
    assert printed(finished) == [line] * 2


def test_a_program_that_starts_its_own_workers_is_refused():
    finished = job("""
        def work(index):
            open(f"{os.getpid()}.worker", "w").close()
        torch.multiprocessing.start_processes(work, nprocs=2, start_method="fork")
    """)
    assert (finished.code, len(list(Path().glob("*.worker")))) == (1, 0)
    assert "Call work(int(os.environ['RANK']), *args) in its place" in finished.stderr


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_cuda_fails_as_in_any_process():
    with pytest.raises((AssertionError, RuntimeError)) as outside:
        torch.ones(1, device="cuda:1")
    finished = job("torch.ones(1, device='cuda:1')")
    assert (finished.code, str(outside.value) in finished.stderr) == (1, True)


def test_the_import_hook_imports_nothing_itself(monkeypatch):
    """An import from inside the hook would enter the hook again."""
    monkeypatch.syspath_prepend(write("src/on_path.py").parent)
    modules, imported, real_import = Copies(PackageRule(), Script(Path.cwd(), None)), [], builtins.__import__
    monkeypatch.setattr(sys, "meta_path", [importlib.machinery.PathFinder])
    with modules.watching(), monkeypatch.context() as patch:
        patch.setattr(builtins, "__import__", lambda *a, **k: imported.append(a[0]) or real_import(*a, **k))
        found = [modules.find_spec(name, None) for name in ("on_path", "tabnanny")]
    assert (found, imported) == ([None, None], [])


@pytest.mark.filterwarnings("ignore::ImportWarning")
def test_a_module_is_found_in_a_zip_file_and_past_a_finder_of_the_old_kind(monkeypatch):
    with zipfile.ZipFile("code.zip", "w") as archive:
        archive.writestr("zipped.py", "ranks = []")
    monkeypatch.syspath_prepend(Path("code.zip").absolute())
    monkeypatch.setattr(sys, "meta_path", [SimpleNamespace(find_module=lambda *_: None), *sys.meta_path])
    finished = job("import zipped; zipped.ranks.append(rank); dist.barrier(); print(zipped.ranks)")
    assert printed(finished) == ["[0]", "[1]"]


def test_a_module_can_hand_over_while_it_is_imported():
    write("syncs.py", "import torch.distributed as dist; dist.barrier(); rank = dist.get_rank()")
    assert printed(job("import syncs; print(syncs.rank)", "--timeout=30")) == ["0", "1"]


def test_a_module_runs_with_its_package_and_pickles_its_classes():
    write("package/__init__.py", "import os; RANK = os.environ['RANK']")
    write(
        "package/train.py",
        """
        import sys, torch.distributed as dist
        from . import RANK
        class Note:
            pass
        dist.init_process_group("gloo")
        notes = [None, None]
        dist.all_gather_object(notes, Note())
        print(RANK, [type(note) is Note for note in notes], sys.argv[1:])
        """,
    )
    finished = vcollect("run", "-n", 2, "-m", "package.train", "-m")
    assert printed(finished) == [f"{rank} [True, True] ['-m']" for rank in range(2)]


def test_each_rank_has_its_own_logging_folder_and_exit_handlers():
    write("out/file")
    finished = job("""
        import atexit, logging
        logging.root.setLevel(logging.WARNING if rank else logging.INFO)
        logging.root.addHandler(logging.StreamHandler(sys.stdout))
        log = logging.getLogger(__name__)
        log.addHandler(logging.StreamHandler(sys.stderr))
        os.chdir("out")
        atexit.register(lambda: print("exit", dist.get_rank(), os.listdir()))
        atexit.unregister(atexit.register(print, "withdrawn"))
        dist.barrier()
        log.info(f"info {rank}")
        log.warning(f"warning {rank}")
    """)
    assert printed(finished) == ["info 0", "warning 0", "exit 0 ['file']", "warning 1", "exit 1 ['file']"]
    assert finished.stderr.splitlines() == ["info 0", "warning 0", "warning 1"]


def test_each_rank_has_its_own_named_loggers():
    finished = job("""
        import logging
        log, child = logging.getLogger("train"), logging.getLogger("train.step")
        log.setLevel(logging.ERROR if rank else logging.INFO)
        log.addHandler(logging.FileHandler(f"{rank}.log", "w"))
        for step in range(2):
            dist.barrier()
            child.info(f"info {rank}")
            child.error(f"error {rank}")
            if rank:
                logging.disable()
        logging.shutdown()
    """)
    assert printed(finished) == []
    assert [Path(f"{rank}.log").read_text() for rank in range(2)] == ["info 0\nerror 0\n" * 2, "error 1\n"]
    assert logging.root.manager.disable == logging.NOTSET


def test_a_ranks_logging_configuration_leaves_the_other_ranks_files_open():
    finished = job("""
        import logging.config
        file = {"class": "logging.FileHandler", "filename": f"{rank}.log", "mode": "w"}
        logging.config.dictConfig({
            "version": 1, "disable_existing_loggers": False,
            "handlers": {"file": file}, "loggers": {"train": {"handlers": ["file"]}},
        })
        dist.barrier()
        logging.getLogger("train").error(rank)
        logging.shutdown()
    """)
    assert printed(finished) == []
    assert [Path(f"{rank}.log").read_text() for rank in range(2)] == ["0\n", "1\n"]


@pytest.mark.parametrize("before", ["pass", "logging.getLogger('once')"])
def test_each_rank_has_its_own_path_and_what_a_shared_import_sets_up(before):
    write(
        "once.py",
        """
        import logging, sys
        sys.path.append("vendored")
        log = logging.getLogger("once")
        log.setLevel(logging.INFO)
        log.addHandler(logging.StreamHandler(sys.stdout))
        """,
    )
    body = f"""
        import logging; {before}
        sys.path.insert(0, f"of {{rank}}")
        import once
        dist.barrier()
        once.log.info([entry for entry in sys.path if entry.startswith(("of ", "vendored"))])
    """
    finished = job(body, "--share", "once")
    del sys.modules["once"], logging.root.manager.loggerDict["once"]
    assert printed(finished) == [f"['of {rank}', 'vendored']" for rank in range(2)]


def test_an_exit_handler_can_pickle_a_class_of_the_script():
    finished = job("""
        import atexit, pickle
        class Config: pass
        atexit.register(lambda: print(type(pickle.loads(pickle.dumps(Config()))) is Config))
        dist.barrier()
    """)
    assert printed(finished) == ["True"] * 2


@pytest.mark.parametrize("ending", ["pass", "raise ValueError"])
def test_the_process_is_as_it_was(ending):
    def state():
        interpreter = (
            sys.modules["__main__"],
            sys.modules.get("helper"),
            [*sys.argv, *sys.path, *sys.meta_path],
        )
        handlers = signal.signal, signal.getsignal(signal.SIGTERM), list(logging.root.handlers)
        return interpreter, handlers, dict(os.environ), Path.cwd()

    write("helper.py", "import logging, os, sys; sys.path.append('x'); logging.basicConfig(force=True)")
    before = state()
    finished = job(f"import helper; os.chdir('/'); dist.barrier(); {ending}")
    assert (finished.code, state()) == (int(ending != "pass"), before)


def test_prefix_marks_every_line_with_its_rank():
    finished = job(
        """
        print("a\\nb", end="")
        dist.barrier()
        print("c", rank)
        print("d", file=sys.stderr)
        """,
        "--prefix",
    )
    lines = ["0]: a", "0]: b", "1]: a", "1]: b", "0]: c 0", "1]: c 1"]
    assert printed(finished) == [f"[rank{line}" for line in lines]
    assert finished.stderr == "[rank0]: d\n[rank1]: d\n"


def test_trace_lists_the_collectives_even_of_a_failed_run():
    finished = job("dist.all_reduce(torch.ones(5))\nsys.exit(rank)", "--trace")
    assert (finished.code, finished.stdout) == (1, "")
    assert any("all_reduce" in line and "job.py:2" in line for line in finished.stderr.splitlines())


def test_a_rank_that_exits_with_success_ends_alone():
    assert printed(job("if rank < 2: sys.exit([0, None][rank])\nprint(rank)", ranks=3)) == ["2"]


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("sys.exit(3 * rank)", "vcollect run: rank 1 exited with code 3\n"),
        ("sys.exit('no data')", "vcollect run: rank 0 exited with: no data\n"),
        ("rank or dist.barrier()", "vcollect.virtual.Deadlock: no rank can continue:\n"),
        ("dist.all_reduce(torch.ones(rank + 1))", "vcollect.virtual.CollectiveMismatch: "),
    ],
)
def test_any_failure_gives_1_and_a_report_without_a_traceback(body, report):
    finished = job(body)
    assert finished.code == 1
    assert finished.stderr.startswith(report)


def test_an_exception_shows_the_scripts_frames_and_the_rank():
    finished = job("1 / (1 - rank)")
    assert finished.code == 1
    assert finished.stderr.splitlines()[1] == f'  File "{Path("job.py").absolute()}", line 2, in <module>'
    assert finished.stderr.endswith("ZeroDivisionError: division by zero\nraised on virtual rank 1 of 2\n")


def test_timeout_names_the_line_of_a_rank_that_does_not_hand_over():
    finished = job("import time\nwhile rank: time.sleep(0.01)", "--timeout", 0.5)
    assert finished.code == 1
    assert f"rank 1: is at {Path('job.py').absolute()}:3" in finished.stderr


def test_ctrl_c_reaches_every_rank_and_says_where_they_were():
    write(
        "job.py",
        PREAMBLE
        + textwrap.dedent("""\
        try:
            if rank == 0: dist.barrier()
            os.kill(os.getpid(), signal.SIGINT)
            while True: os.sched_yield()
        except KeyboardInterrupt:
            print("saved", dist.get_rank())
        """),
    )
    # A shell starts its background jobs with SIGINT ignored, and children inherit that.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        finished = run_launcher([sys.executable, "-m", "vcollect", "run", "-n", 2, "job.py"])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert (finished.returncode, finished.stdout) == (1, "saved 1\nsaved 0\n")
    assert "stopped by SIGINT" in finished.stderr
    assert "rank 0: waits in barrier()" in finished.stderr


def test_ranks_that_handle_a_signal_finish_together():
    finished = job(
        """
        stop = torch.zeros(())
        signal.signal(signal.SIGTERM, lambda number, frame: stop.fill_(1))
        dist.barrier()
        if rank == 1: os.kill(os.getpid(), signal.SIGTERM)
        stopped = 0
        while stopped < 2:
            dist.all_reduce(stopped := stop.clone())
        print("checkpoint", rank)
        """,
        "--timeout=30",
    )
    assert finished == (1, "checkpoint 0\ncheckpoint 1\n", "vcollect run: stopped by SIGTERM\n")


def test_a_signal_that_only_some_ranks_handle_stops_the_job_at_once():
    finished = job(
        """
        if rank == 0: signal.signal(signal.SIGTERM, lambda *_: print("handled", dist.get_rank()))
        if rank == 0: dist.barrier()
        os.kill(os.getpid(), signal.SIGTERM)
        while True: os.sched_yield()
        """,
        "--timeout=30",
    )
    assert (finished.code, finished.stdout) == (1, "handled 0\n")
    assert finished.stderr.startswith("vcollect run: stopped by SIGTERM\n")
    assert "rank 0: waits in barrier()" in finished.stderr


def test_a_handler_of_a_signal_that_is_not_passed_on_gets_a_warning():
    with pytest.warns(UserWarning, match="do not call handlers of signal"):
        assert job("signal.signal(signal.SIGUSR1, print)").code == 0


def test_breakpoint_stops_in_any_rank_and_steps_over_a_collective(monkeypatch):
    monkeypatch.delenv("PYTHONBREAKPOINT", raising=False)
    write(
        "job.py",
        PREAMBLE + "x = torch.tensor(rank + 1)\nif rank == 1: breakpoint()\ndist.all_reduce(x)\nprint('end')",
    )
    Path("keys").write_text("p ('before', x)\nnext\np ('after', x)\ncontinue\n")
    finished = run_launcher(
        ["bash", "-c", '"$0" -m vcollect run -n 3 --prefix job.py < keys', sys.executable]
    )
    assert finished.returncode == 0, finished.stderr
    assert "[rank1]: (Pdb) ('before', tensor(2))" in finished.stdout
    assert "[rank1]: (Pdb) ('after', tensor(6))" in finished.stdout
    assert finished.stdout.count("end\n") == 3


def test_time_in_a_debugger_counts_towards_the_timeout():
    finished = job(
        """
        import bdb, time
        class Idle(bdb.Bdb):
            def user_line(self, frame):
                while True: time.sleep(0.01)
        Idle().set_trace()
        print("not reached")
        """,
        "--timeout=0.2",
    )
    assert (finished.code, finished.stdout, "more than 0.2 s" in finished.stderr) == (1, "", True)


def test_a_debugger_does_not_stay_on_the_thread_of_a_rank():
    before = printed(job("print(sys.gettrace() is None)"))
    printed(job("sys.settrace(lambda *event: None)"))
    assert printed(job("print(sys.gettrace() is None)")) == before


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["-n", "2"], "name a script"),
        (["missing.py"], "missing.py: no such file"),
        (["-n", "0", "job.py"], "1 or more"),
        (["--timeout", "nan", "job.py"], "positive number of seconds"),
        (["--nnodes=2", "job.py"], "--nnodes"),
    ],
)
def test_bad_usage(argv, cause):
    write("job.py")
    assert_refused(vcollect("run", *argv), cause)


TRAINING = """
    import copy, os, sys, torch, torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.nn.parallel import DistributedDataParallel

    kind, wrapper = sys.argv[1:]
    local_rank, on_gpu = int(os.environ["LOCAL_RANK"]), kind == "cuda"
    device = f"cuda:{local_rank}" if on_gpu else "cpu"
    if on_gpu:
        torch.cuda.set_device(local_rank)
        dist.init_process_group("nccl", device_id=torch.device(device))
    else:
        dist.init_process_group("gloo")

    torch.manual_seed(0)
    whole = torch.nn.Linear(4, 6).to(device)
    batches = torch.randn(dist.get_world_size(), 5, 4, device=device)
    model = copy.deepcopy(whole)
    if wrapper == "ddp":
        model = DistributedDataParallel(model, device_ids=[local_rank] if on_gpu else None)
    else:
        fully_shard(model, mesh=init_device_mesh(kind, (dist.get_world_size(),)))
    model(batches[local_rank]).square().mean().backward()
    whole(batches).square().mean().backward()
    for mine, expected in zip(model.parameters(), whole.parameters()):
        torch.testing.assert_close(mine.grad if wrapper == "ddp" else mine.grad.full_tensor(), expected.grad)
    dist.barrier(device_ids=[local_rank] if on_gpu else None)
    print(local_rank, batches.device.type)
    dist.destroy_process_group()
"""


@pytest.mark.parametrize("wrapper", ["ddp", "fsdp"])
def test_a_training_script_gets_the_gradients_of_one_device(device, wrapper, monkeypatch):
    """On the GPU it asks for NCCL. On the CPU it runs under the mapping of devices all the same."""
    if device == "cpu":
        monkeypatch.setattr(_script, "_one_gpu", lambda: OneGpu(0))
    finished = vcollect("run", "-n", 3, write("train.py", TRAINING), device, wrapper)
    assert printed(finished) == [f"{rank} {device}" for rank in range(3)]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "spelling",
    [
        "x.to(rank)",
        "x.to(name)",
        "x.cuda(rank)",
        "torch.ones(1, device=rank)",
        "torch.randn(1, device=name, generator=torch.Generator(torch.device(name)))",
        "torch.nn.Linear(1, 1).to(rank).weight",
        "torch.nn.Linear(1, 1).cuda(rank).weight",
        "torch.nn.Linear(1, 1, device=name).weight",
        "torch.save(x, f'{rank}.pt') or torch.load(f'{rank}.pt', map_location=name)",
        "torch.set_default_device(name) or torch.ones(1)",
        "torch.cuda.set_device(name) or x.cuda()",
        "torch.accelerator.set_device_index(rank) or x.cuda()",
        "torch.cuda.synchronize(rank) or torch.cuda.Stream(rank)",
        "torch.cuda.reset_peak_memory_stats(rank) or torch.cuda.current_stream(rank)",
        "dist.destroy_process_group() or dist.init_process_group('nccl', device_id=rank) or x.cuda()",
    ],
)
def test_every_spelling_of_a_ranks_gpu_is_the_one_gpu(spelling):
    finished = job(f"x, name = torch.ones(1), f'cuda:{{rank}}'\nprint(({spelling}).device)", ranks=3)
    assert printed(finished) == ["cuda:0"] * 3


@pytest.mark.parametrize("ending", ["", "sys.exit(0)"])
def test_a_rank_waits_for_its_threads_before_its_exit_handlers(ending):
    finished = job(
        f"""
        import atexit, concurrent.futures, pickle, threading, time
        class State: pass
        def later(action):
            thread = threading.Thread(target=lambda: (time.sleep(0.05), action()))
            thread.start()
            assert not thread.daemon
        atexit.register(print, "exit")
        idle = concurrent.futures.ThreadPoolExecutor(1)
        idle.submit(int).result()
        later(lambda: later(lambda: pickle.dumps(State()) and print("saved", dist.get_rank())))
        {ending}
    """,
        "--timeout",
        30,
    )
    assert printed(finished) == ["saved 0", "exit", "saved 1", "exit"]


def test_a_thread_may_wait_for_a_later_rank(monkeypatch):
    monkeypatch.setattr(_threads, "PATIENCE", 0.01)
    finished = job(
        """
        import threading, time
        def watch():
            while not os.path.exists("done"):
                time.sleep(0.01)
            print("seen")
        threading.Thread(target=watch).start() if rank == 0 else open("done", "w").close()
    """,
        "--timeout",
        30,
    )
    assert printed(finished) == ["seen"]


def test_a_thread_that_waits_for_the_main_thread_keeps_the_job_from_ending(monkeypatch):
    monkeypatch.setattr(_threads, "PATIENCE", 0.01)
    running = write("running")
    finished = job(
        f"""
        import threading, time
        def watch():
            while threading.main_thread().is_alive() and os.path.exists({str(running)!r}):
                time.sleep(0.01)
        threading.Thread(target=watch).start()
        """,
        "--timeout=0.5",
    )
    running.unlink()
    assert (finished.code, "more than 0.5 s" in finished.stderr) == (1, True)


def test_a_thread_does_not_keep_a_failed_job_alive():
    script = write(
        "job.py", "import threading; threading.Thread(target=threading.Event().wait).start(); 1 / 0"
    )
    environment = os.environ | {"PYTHONPATH": str(Path(_script.__file__).parents[2])}
    command = [sys.executable, "-m", "vcollect", "run", script]
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120, check=False)
    assert done.returncode == 1
    assert "ZeroDivisionError" in done.stderr


def test_a_rank_that_replaces_print_silences_only_itself():
    finished = job("""
        import builtins
        if rank:
            builtins.print = lambda *args: None
        dist.barrier()
        print(rank)
    """)
    assert printed(finished) == ["0"]
