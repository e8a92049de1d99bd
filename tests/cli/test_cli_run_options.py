"""`vcollect run` with torchrun's command line."""

import argparse
import json
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import torch
from cli_calls import assert_refused, vcollect
from real_ranks import free_port, run_launcher
from torch.distributed.run import determine_local_world_size, get_args_parser

from vcollect._cli.run.torchrun_options import add_torchrun_options

REPORT = """
import json, os, pathlib, sys
rank = os.environ["RANK"]
pathlib.Path(f"{rank}.json").write_text(json.dumps([sys.argv[1:], dict(os.environ)]))
print("out", rank)
print("err", rank, file=sys.stderr)
"""


@pytest.fixture(autouse=True)
def _in_a_folder_with_a_job(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir=tmp_path))
    Path("job.py").write_text(REPORT)


def reports():
    """The arguments and the environment of each rank that has run."""
    return [json.loads(path.read_text()) for path in sorted(Path().glob("*.json"))]


def environments(*options):
    finished = vcollect("run", *options, "job.py")
    assert finished.code == 0, finished.stderr
    return [environment for _, environment in reports()]


def logs(folder):
    return {"/".join(path.parts[-3:]): path.read_text() for path in Path(folder).rglob("*.log")}


def test_every_option_of_torchrun_is_known():
    ours = argparse.ArgumentParser()
    add_torchrun_options(ours)
    assert get_args_parser()._option_string_actions.keys() - ours._option_string_actions.keys() == set()


def test_ranks_get_what_the_workers_of_torchrun_get():
    options = [
        *("--nnodes=1", "--node_rank=0", "--nproc_per_node=3", "--master_addr=127.0.0.1"),
        *(f"--master_port={free_port()}", "--rdzv_id=seven", "--role=trainer", "--max_restarts=2"),
        *("--tee=0:3,1:1", "--redirects=2:2", "--local_ranks_filter=0,2", "--signals_to_handle=SIGUSR1"),
    ]

    def launch(*launcher):
        command = [sys.executable, "-m", *launcher, *options, f"--log_dir={launcher[0]}"]
        finished = run_launcher(["env", "-u", "OMP_NUM_THREADS", *command, "job.py", "shard${local_rank}"])
        assert finished.returncode == 0, finished.stderr
        errors = [line for line in finished.stderr.splitlines() if line.endswith(("err 0", "err 1", "err 2"))]
        ranks, agent_stores = reports(), set()
        for rank, (_, environment) in enumerate(ranks):
            error_file = Path(environment.pop("TORCHELASTIC_ERROR_FILE"))
            assert error_file.parent.is_dir()
            assert error_file.parts[-3:] == ("attempt_0", str(rank), "error.json")
            agent_stores.add(environment.pop("TORCHELASTIC_USE_AGENT_STORE"))
        return agent_stores, (ranks, sorted(finished.stdout.splitlines()), errors, logs(launcher[0]))

    (real_store, real), (virtual_store, virtual) = launch("torch.distributed.run"), launch("vcollect", "run")
    assert virtual == real
    assert (real_store, virtual_store) == ({"True"}, {"False"})
    ranks, *output = virtual
    assert [arguments for arguments, _ in ranks] == [["shard0"], ["shard1"], ["shard2"]]
    assert output[:2] == [["[trainer0]:out 0", "out 2"], ["[trainer0]:err 0"]]
    assert output[2]["attempt_0/1/stdout.log"] == "out 1\n"


@pytest.mark.parametrize(
    ("options", "master"),
    [
        ("", "127.0.0.1:29500"),
        ("--master-addr localhost --master-port 1234", "localhost:1234"),
        ("--master-addr [::1] --master-port 1234", "::1:1234"),
        ("--rdzv-endpoint localhost:4321 --master-port 1234", "localhost:4321"),
        ("--standalone --rdzv-endpoint localhost:4321", "127.0.0.1:29500"),
        ("--rdzv-backend c10d --rdzv-endpoint localhost:0 --local-addr 127.0.0.2", "127.0.0.2:29500"),
        ("--nnodes 1:1 --node-rank 0 --rdzv-conf timeout=9 --monitor-interval 5", "127.0.0.1:29500"),
        ("--start-method fork --numa-binding node --event-log-handler null", "127.0.0.1:29500"),
        ("--run-path -m --logs-specs default --tee 0 -r 0 --local-ranks-filter=", "127.0.0.1:29500"),
    ],
)
def test_the_options_of_one_node_are_accepted(options, master):
    ranks = environments("-n", 2, *options.split())
    assert [f"{rank['MASTER_ADDR']}:{rank['MASTER_PORT']}" for rank in ranks] == [master] * 2
    assert list(Path(tempfile.gettempdir()).iterdir()) == []


@pytest.mark.parametrize("options", [[], ["--standalone", "--rdzv-id=seven"]])
def test_the_ranks_of_a_job_share_an_id_of_its_own(options):
    first, second = ({rank["TORCHELASTIC_RUN_ID"] for rank in environments("-n", 2, *options)} for _ in "12")
    assert (len(first), len(second), len(first | second)) == (1, 1, 2)


def test_the_callers_settings_are_kept_and_torchruns_defaults_are_not_read(monkeypatch):
    settings = {"OMP_NUM_THREADS": "3", "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0", "PET_NNODES": "2"}
    for name, value in settings.items():
        monkeypatch.setenv(name, value)
    assert [settings.items() <= rank.items() for rank in environments("-n", 2)] == [True, True]


def test_torch_keeps_its_threads(monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    Path("job.py").write_text(
        "import os, torch; print(os.getenv('OMP_NUM_THREADS'), torch.get_num_threads())"
    )
    assert vcollect("run", "-n", 2, "job.py").stdout == f"1 {torch.get_num_threads()}\n" * 2
    assert vcollect("run", "job.py").stdout == f"None {torch.get_num_threads()}\n"


@pytest.mark.parametrize("word", ["cpu", "auto", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_word_gives_as_many_ranks_as_under_torchrun(word):
    assert len(environments("--nproc-per-node", word)) == determine_local_world_size(word)


def test_a_rank_for_each_gpu_needs_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert_refused(vcollect("run", "--nproc-per-node=gpu", "job.py"), "not available", "whole number")


@pytest.mark.parametrize(
    ("option", "cause"),
    [
        ("--nnodes=2", "all on one node"),
        ("--nnodes=1:4", "all on one node"),
        ("--node_rank=1", "all on one node"),
        ("--no-python", "has to be Python"),
        ("--virtual_local_rank", "cannot see different GPUs"),
        ("--event-log-handler=console", "agent"),
        ("--logs-specs=mine", "plugins"),
        ("--duplicate-stdout-filters=loss", "--tee"),
        ("--duplicate_stderr_filters=loss", "--tee"),
        ("--nproc-per-node=many", "whole number"),
        ("--max-restarts=-1", "0 or more"),
        ("--master-port=65536", "65536"),
        ("--rdzv-endpoint=localhost:port", "integer"),
        ("--tee=4", "0 to 3"),
        ("--local-ranks-filter=0-2", "whole number"),
        ("--log-dir=job.py", "is a file"),
        ("--signals-to-handle=SIGTERM,SIGKILL", "'SIGKILL' is not a signal that can be handled"),
        ("--nproc=2", "unrecognized"),
    ],
)
def test_what_cannot_be_honoured_gets_one_line_with_the_reason(option, cause):
    assert_refused(vcollect("run", option, "job.py"), option.partition("=")[0], cause)
    assert reports() == []


def test_a_failed_job_says_that_it_is_not_restarted():
    Path("job.py").write_text("print('attempt'); raise SystemExit(3)")
    finished = vcollect("run", "--max-restarts=2", "job.py")
    assert (finished.code, finished.stdout) == (1, "attempt\n")
    assert "not restarted, despite --max-restarts" in finished.stderr.splitlines()[-1]


def test_logs_stay_in_a_temporary_folder_and_have_no_prefix(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE", "${role_name} ${local_rank}| ")
    assert vcollect("run", "--tee=1", "job.py") == (0, "default 0| out 0\n", "err 0\n")
    assert vcollect("run", "--tee=1", "--prefix", "job.py") == (0, "[rank0]: out 0\n", "[rank0]: err 0\n")
    assert [path.read_text() for path in Path(tempfile.gettempdir()).rglob("*.log")] == ["out 0\n"] * 2


@pytest.mark.filterwarnings("ignore:Unable to enable fault handler")
def test_the_failure_of_a_hidden_rank_is_shown_and_recorded():
    Path("job.py").write_text(
        "import os; from torch.distributed.elastic.multiprocessing.errors import record\n"
        "record(lambda: 1 / (1 - int(os.environ['RANK'])))()"
    )
    finished = vcollect("run", "-n", 2, "-r", 3, "--local-ranks-filter=0", "--log-dir=logs", "job.py")
    assert (finished.code, "ZeroDivisionError" in finished.stderr) == (1, True)
    (error_file,) = Path("logs").rglob("error.json")
    assert (error_file.parent.name, "ZeroDivisionError" in error_file.read_text()) == ("1", True)


@pytest.mark.parametrize(("option", "shown"), [("--prefix", "[rank0]: thread\n"), ("--redirects=3", "")])
def test_a_threads_output_is_its_ranks_and_native_output_goes_straight_to_the_console(option, shown, capfd):
    Path("job.py").write_text(
        "import os, threading; os.write(1, b'native\\n'); os.system('echo child')\n"
        "threading.Thread(target=print, args=['thread']).start()"
    )
    assert vcollect("run", option, "job.py") == (0, shown, "")
    assert capfd.readouterr().out == "native\nchild\n"


@pytest.mark.parametrize(
    ("options", "name", "second_signal"),
    [
        (["--signals-to-handle=SIGUSR1", "--shutdown-timeout=0"], "SIGUSR1", False),
        (["--shutdown_timeout=0"], "SIGHUP", False),
        ([], "SIGQUIT", True),
    ],
)
def test_ranks_that_go_on_after_a_signal_are_stopped(options, name, second_signal):
    Path("job.py").write_text(
        f"import os, signal, time; seen = []; number = signal.{name}\n"
        "signal.signal(number, lambda *_: seen.append(1)); os.kill(os.getpid(), number)\n"
        "while not seen: time.sleep(0.001)\n"
        f"if {second_signal}: os.kill(os.getpid(), number)\n"
        "while True: time.sleep(0.001)"
    )
    # A shell starts its background jobs with some signals ignored, and those are not passed on.
    previous = signal.signal(signal.Signals[name], signal.SIG_DFL)
    try:
        finished = vcollect("run", *options, "--timeout=20", "job.py")
    finally:
        signal.signal(signal.Signals[name], previous)
    assert finished.code == 1
    assert finished.stderr.startswith(f"vcollect run: stopped by {name}\n")
    assert "job.py:" in finished.stderr
