import json
import re
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cli_calls import vcollect
from real_ranks import FORKED, ROOT, free_port, run_launcher
from torch.distributed.run import get_args_parser

LAUNCH = ROOT / "launch"


def stand_in(folder, name, body):
    path = folder / name
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def python_calls(tmp_path):
    """Run a script with a Python that only prints its arguments. Returns those of each call."""
    python = stand_in(tmp_path, "python", r"printf '%s\t' $'\n' " + '"$@"')

    def run(*command, **env):
        finished = run_launcher(command, env={"PYTHON": str(python), **env})
        assert finished.returncode == 0, finished.stderr
        return [line.strip("\t").split("\t") for line in finished.stdout.split("\n")[1:]]

    return run


def torchrun_options(argv):
    assert argv[:2] == ["-m", "torch.distributed.run"]
    return get_args_parser().parse_args(argv[2:])


def test_two_nodes_verify_together(tmp_path):
    torch.save(torch.randn(4, 6), tmp_path / "my logits.pt")
    program = [
        "-m",
        "vcollect",
        "verify",
        "logsumexp",
        tmp_path / "my logits.pt",
        "--dim=0",
        "--device=cpu",
        "--json",
    ]
    address = f"127.0.0.1:{free_port()}"

    def node(index):
        return run_launcher(
            [LAUNCH / "multi_node.sh", address, 2, index, 1, *FORKED, *program],
            env={"PYTHON": sys.executable},
        )

    with ThreadPoolExecutor() as pool:
        first, second = pool.map(node, range(2))
    assert (first.returncode, second.returncode) == (0, 0), first.stderr + second.stderr
    report = json.loads(first.stdout)
    assert (report["ok"], report["ranks"], second.stdout) == (True, 2, "")


def test_one_node_runs_verify_on_loopback_by_default(python_calls):
    (options,) = map(torchrun_options, python_calls(LAUNCH / "one_node.sh", 3))
    assert (options.nproc_per_node, options.rdzv_endpoint) == ("3", "127.0.0.1:0")
    assert (options.module, options.training_script, options.training_script_args) == (
        True,
        "vcollect",
        ["verify"],
    )


def test_slurm_starts_one_agent_on_each_node(python_calls, tmp_path):
    stand_in(
        tmp_path, "scontrol", r"[[ $* == 'show hostnames node[0-1]' ]] && printf '127.0.0.1\n127.0.0.2\n'"
    )
    stand_in(
        tmp_path, "srun", 'while [[ $1 == --* ]]; do shift; done; for n in 0 1; do SLURM_NODEID=$n "$@"; done'
    )
    spooled = shutil.copy(LAUNCH / "slurm.sh", tmp_path / "slurm_script")
    job = {"SLURM_JOB_ID": "31234", "SLURM_JOB_NODELIST": "node[0-1]", "SLURM_JOB_NUM_NODES": "2"}
    calls = python_calls(
        spooled, "gpu", "train.py", "a b", PATH=f"{tmp_path}:/usr/bin:/bin", MASTER_PORT="", **job
    )
    agents = [torchrun_options(call) for call in calls]
    assert [agent.node_rank for agent in agents] == [0, 1]
    for agent in agents:
        assert (agent.nnodes, agent.nproc_per_node) == ("2", "gpu")
        assert (agent.master_addr, agent.master_port) == ("127.0.0.1", 21234)
        assert (agent.training_script, agent.training_script_args) == ("train.py", ["a b"])


@pytest.fixture
def srun_options(tmp_path):
    """Run the Slurm script with an srun that only prints its options. Returns those, and stderr."""
    stand_in(tmp_path, "scontrol", "echo 127.0.0.1")
    stand_in(tmp_path, "srun", 'while [[ $1 == --* ]]; do echo "$1"; shift; done')

    def run(ranks, **variables):
        job = {"JOB_ID": 1, "JOB_NODELIST": "node0", "JOB_NUM_NODES": 1, **variables}
        env = [f"SLURM_{name}={value}" for name, value in job.items()]
        finished = run_launcher(
            ["env", "-i", f"PATH={tmp_path}:/usr/bin:/bin", *env, LAUNCH / "slurm.sh", ranks]
        )
        assert finished.returncode == 0, finished.stderr
        return finished.stdout.split(), finished.stderr

    return run


@pytest.mark.parametrize("page", ["docs/command-line.md", "launch/slurm.sh"])
def test_the_documented_sbatch_command_gives_every_rank_cpus(srun_options, page):
    command = re.search(r"sbatch (--nodes.*) launch/slurm.sh", (ROOT / page).read_text())[1]
    asked = dict(option.split("=") for option in command.split())
    cpus, gpus = asked["--cpus-per-task"], asked["--gpus-per-node"]
    options, stderr = srun_options("gpu", CPUS_PER_TASK=cpus, CPUS_ON_NODE=cpus, GPUS_ON_NODE=gpus)
    assert (f"--cpus-per-task={cpus}" in options, stderr) == (True, "")


@pytest.mark.parametrize("ranks", ["8", "gpu"])
@pytest.mark.parametrize("cpus", [1, 8])
def test_slurm_warns_of_fewer_cpus_than_ranks(srun_options, ranks, cpus):
    options, stderr = srun_options(ranks, CPUS_ON_NODE=cpus, GPUS_ON_NODE=8)
    assert not any("cpus" in option for option in options)  # the job may have used --cpus-per-gpu
    assert ("--cpus-per-task=8 or more" in stderr) == (cpus == 1)


def test_virtual_passes_the_ranks_to_verify(python_calls, tmp_path):
    torch.save(torch.randn(4, 6), tmp_path / "x.pt")
    (call,) = python_calls(LAUNCH / "virtual.sh", 5, "logsumexp", tmp_path / "x.pt", "--dim=0", "--json")
    assert call[:2] == ["-m", "vcollect"]
    assert vcollect(*call[2:]).json()["ranks"] == 5


@pytest.mark.parametrize(
    "program", [["my job.py"], ["./job"], ["-m", "job"], ["--prefix", "job.py"], ["--standalone", "job.py"]]
)
def test_virtual_runs_a_program(python_calls, program):
    (call,) = python_calls(LAUNCH / "virtual.sh", 3, *program, "a b")
    assert call == ["-m", "vcollect", "run", "--nproc-per-node", "3", *program, "a b"]


@pytest.mark.parametrize(
    "arguments", [[], ["--device=cpu"], ["--json"], ["kl_div", "data/p.pt", "data/q.pt"]]
)
def test_virtual_verifies_without_a_program(python_calls, arguments):
    (call,) = python_calls(LAUNCH / "virtual.sh", 3, *arguments)
    assert call == ["-m", "vcollect", "verify", "--ranks", "3", *arguments]


@pytest.mark.parametrize("argv", [[], ["--help"]])
@pytest.mark.parametrize("script", ["one_node.sh", "multi_node.sh", "slurm.sh", "virtual.sh"])
def test_a_script_without_its_arguments_prints_its_usage(script, argv):
    finished = run_launcher([LAUNCH / script, *argv])
    assert finished.returncode == 2
    assert finished.stderr.startswith("usage: ")
