"""Runs a program from programs/ on two ranks, in each of the ways to start one.

Every job is a new process, since the libraries keep global state. To save the seconds that torch takes to
import, it is a fork of a server that has imported torch, but none of the libraries under test.
"""

import gc
import importlib
import multiprocessing
import os
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from real_ranks import _FORK, _RENDEZVOUS, _kill_tree

import vcollect as vc
from vcollect._cli import main

PROGRAMS = Path(__file__).with_name("programs")
ENVIRONMENT = {
    "CUDA_VISIBLE_DEVICES": "",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TORCHDYNAMO_DISABLE": "1",  # Megatron would spend most of the test compiling
}
TIMEOUT = 300
_MARKED_TEST = """
import pathlib, pytest, torch
from {program} import train

@pytest.mark.ranks(2)
def test_program(tmp_path):
    torch.save(train(tmp_path), pathlib.Path(__file__).with_name(f"{{torch.distributed.get_rank()}}.pt"))
"""

# None of these keeps a rank. One that is not installed is passed over.
_PRELOADED = [
    *("torch._dynamo", "torch.distributed.run", "torch.distributed.tensor", "torch.distributed.checkpoint"),
    *("huggingface_hub.hf_api", "jinja2", "matplotlib.pyplot", "pandas", "pytest", "rich.console", "yaml"),
]
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload([__name__, *_PRELOADED])


def torchrun(program, folder):
    importlib.import_module("torch.distributed.run").main(
        ["--nproc-per-node=2", *_RENDEZVOUS, *_FORK, str(PROGRAMS / f"{program}.py"), str(folder)]
    )


def vcollect_run(program, folder):
    sys.exit(main(["run", "-n", "2", str(PROGRAMS / f"{program}.py"), str(folder)]))


def virtual_run(program, folder):
    """The library is imported before the run, as at the top of a file of tests."""
    train = importlib.import_module(program).train
    for rank, observed in enumerate(vc.virtual.run(train, 2, args=(folder / "out",))):
        torch.save(observed, folder / f"{rank}.pt")


def importing_on_each_rank(program, folder):
    def train():
        observed = importlib.import_module(program).train(folder / "out")
        torch.save(observed, folder / f"{os.environ['RANK']}.pt")

    vc.virtual.run(train, 2)


def marked_test(program, folder):
    (folder / "test_program.py").write_text(_MARKED_TEST.format(program=program))
    options = ["-p", "pytest_vcollect", "-p", "no:cacheprovider", "--assert=plain"]
    sys.exit(pytest.main([*options, "--rootdir", str(folder), str(folder)]))


def results_of(launcher, program, folder):
    """What each of the two ranks has observed."""
    in_new_process(launcher, program, folder)
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


def in_new_process(fn, *arguments):
    """Call `fn(*arguments)`, of which the last is a folder for the job's files. Returns its output."""
    folder = arguments[-1]
    folder.mkdir(exist_ok=True)
    log = folder / "log"
    process = _context.Process(target=_start, args=(log, fn, arguments))
    with mock.patch.dict(os.environ, ENVIRONMENT):  # for the server, which the first job starts
        process.start()
    try:
        process.join(TIMEOUT)
    finally:
        if process.is_alive():
            _kill_tree(process.pid)
    assert process.exitcode == 0, log.read_text()
    return log.read_text()


def _start(log, fn, arguments):
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    os.environ.update(ENVIRONMENT)
    os.chdir(log.parent)
    sys.path.insert(0, str(PROGRAMS))
    torch.set_num_threads(1)
    gc.freeze()  # or each collection would go through all of torch
    fn(*arguments)
