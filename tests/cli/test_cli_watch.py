"""`vcollect watch` and `vcollect run --real`, on real processes."""

import os
import sys

import pytest
from cli_calls import assert_refused, vcollect
from real_ranks import ROOT, run_launcher, without_torchrun
from torch.distributed.run import parse_args

from vcollect._cli.run import real
from vcollect._cli.watch import NOTHING_WATCHED

PRELUDE = """\
import atexit, os, sys, time, torch, torch.distributed as dist
rank = int(os.environ["RANK"])
"""
MISMATCH = """\
dist.init_process_group("nccl" if sys.argv[1] == "cuda" else "gloo")
dist.all_reduce(torch.ones(2 + rank, device=sys.argv[1]))
"""
SLOW = """\
dist.init_process_group("gloo")
if rank == 1:
    time.sleep(60)
dist.all_reduce(x := torch.ones(1))
print(__name__, sys.argv[1:], x.item())
dist.destroy_process_group()
"""
# Rank 1 has returned by the time of its first call, but its exit handler still makes it.
LEAVES = """\
dist.init_process_group("gloo")
if rank == 1:
    atexit.register(dist.barrier)
else:
    dist.barrier()
    dist.barrier()
import pickle, threading
class Config: pass
def save(): print(type(pickle.loads(pickle.dumps(Config()))) is Config)
atexit.register(save)
threading.Thread(target=lambda: (threading.main_thread().join(), save())).start() if rank else None
"""


@pytest.fixture
def script(tmp_path):
    def write(source):
        (path := tmp_path / "train.py").write_text(PRELUDE + source)
        return path

    return write


def run_real(*arguments, **options):
    return run_launcher([sys.executable, "-m", "vcollect", "run", "--real", *arguments], **options)


def test_a_mismatch_ends_the_job_with_each_ranks_line(script, device):
    done = run_real("-n", 2, path := script(MISMATCH), device)
    assert done.returncode == 1
    for words in [
        "CollectiveMismatch: in collective 1 of group 0 (ranks 0, 1), the ranks disagree on shape:",
        f"rank 0: all_reduce(shape=[2], dtype=float32, device={device}, op=SUM) at {path}:4",
        f"rank 1: all_reduce(shape=[3], dtype=float32, device={device}, op=SUM) at {path}:4",
        f'File "{path}", line 4',
    ]:
        assert words in done.stderr
    assert "runpy" not in done.stderr
    assert "_session.py" not in done.stderr
    assert done.stderr.splitlines()[-1].startswith("vcollect run: error: rank ")


@pytest.mark.slow
def test_a_rank_that_sleeps_for_a_minute_is_no_fault(script):
    env = {"PYTHONPATH": f"{ROOT}{os.pathsep}{script(SLOW).parent}"}
    done = run_real("-n", 2, "--prefix", "-m", "train", "--lr", "${local_rank}", env=env)
    assert done.returncode == 0, done.stderr
    assert "deadlock" not in done.stderr
    assert sorted(done.stdout.splitlines()) == [f"[rank{r}]: __main__ ['--lr', '{r}'] 2.0" for r in range(2)]


def test_a_rank_has_left_only_after_its_exit_handlers(script):
    command = [sys.executable, "-m", "vcollect", "watch", path := script(LEAVES)]
    waiter, leaver = without_torchrun([command] * 2)
    assert (waiter.returncode, leaver.returncode) == (1, 0), leaver.stderr
    assert f"rank 0: waits in barrier() on group 0 (ranks 0, 1) at {path}:8" in waiter.stderr
    assert "rank 1: returned" in waiter.stderr
    assert leaver.stdout == "True\nTrue\n", leaver.stderr  # the script is still `__main__`


def test_a_program_with_no_other_ranks_runs_and_is_told_so(tmp_path):
    (tmp_path / "beside.py").write_text("WORD = 'found'")
    (path := tmp_path / "alone.py").write_text("import beside, sys; print(beside.WORD, *sys.argv[1:])")
    done = run_launcher([sys.executable, "-m", "vcollect", "watch", path, "-m", "--help"])
    assert (done.returncode, done.stdout) == (0, "found -m --help\n")
    assert done.stderr.endswith(NOTHING_WATCHED + "\n")


@pytest.mark.parametrize(
    ("argv", "cause"),
    [
        (["watch"], "name a script"),
        (["watch", "absent.py"], "absent.py: no such file"),
        (["run", "--real", "absent.py"], "absent.py: no such file"),
        (["run", "--real", "--trace", __file__], "--trace records virtual ranks"),
    ],
)
def test_bad_usage(argv, cause):
    assert_refused(vcollect(*argv), cause)


def test_torchrun_gets_the_options_as_they_were_given(monkeypatch):
    launches = []
    monkeypatch.setattr(real, "start_ranks", lambda words: launches.append(parse_args(words)))
    options = ["-n", 3, "--max_restarts=2", "-r", "0:1,2:3", "-t", 2, "--local-ranks-filter=1", "--role=x"]
    assert vcollect("run", "--real", *options, __file__, "--role=y").code == 0
    assert vcollect("run", "--real", "--master-port=29511", __file__).code == 0
    free, fixed = launches
    assert (free.nproc_per_node, free.max_restarts, free.role) == ("3", 2, "x")
    assert (free.redirects, free.tee, free.local_ranks_filter) == ("0:1,2:3", "2", "1")
    assert free.training_script_args[-2:] == [__file__, "--role=y"]
    assert free.rdzv_endpoint == "127.0.0.1:0"
    assert (fixed.rdzv_backend, fixed.master_addr, fixed.master_port) == ("static", "127.0.0.1", 29511)
