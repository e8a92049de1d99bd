"""Plain torch programs on virtual ranks, in this checkout and in another one, such as an earlier commit.

    git worktree add /tmp/earlier COMMIT
    python benchmarks/plain_program.py /tmp/earlier [--rounds 5]

The two take turns, each time in a new process. The table has the best of the rounds, which a busy machine
disturbs least. Give it this checkout itself to see how much is noise.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import torch.distributed as dist

HERE = Path(__file__).resolve()


def small_test() -> None:
    dist.all_reduce(torch.ones(4))


def all_reduces() -> None:
    x = torch.zeros(4)
    for _ in range(100):
        dist.all_reduce(x)


def training() -> None:
    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(128, 128), torch.nn.ReLU())]
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(20):
        model(torch.randn(64, 128)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()


def best_time(fn: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return min(times)


def in_this_process() -> dict[str, float]:
    from vcollect.virtual import run

    return {
        "the first test on 8 ranks": best_time(lambda: run(small_test, 8), 1),
        "a later test on 8 ranks": best_time(lambda: run(small_test, 8), 20),
        "100 all_reduce calls on 4 ranks": best_time(lambda: run(all_reduces, 4), 5),
        "20 steps of DDP on 4 ranks": best_time(lambda: run(training, 4), 4),
    }


def measure(checkout: Path) -> dict[str, float]:
    def python(*arguments: object) -> bytes:
        environment = os.environ | {"PYTHONPATH": str(checkout), "OMP_NUM_THREADS": "1"}
        return subprocess.check_output([sys.executable, *map(str, arguments)], cwd=checkout, env=environment)

    command = best_time(lambda: python("-m", "vcollect", "run", "-n", 4, HERE, "--part=script"), 1)
    return json.loads(python(HERE, "--part=functions")) | {"the same steps under `vcollect run`": command}


def compare(other: Path, rounds: int) -> None:
    runs = [(measure(HERE.parents[1]), measure(other)) for _ in range(rounds)]
    print(f"{'':36} {'this':>10} {'other':>10}  this/other")
    for name in runs[0][0]:
        ours, theirs = (min(run[side][name] for run in runs) for side in (0, 1))
        print(f"{name:36} {ours * 1e3:7.1f} ms {theirs * 1e3:7.1f} ms  {ours / theirs:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("other", type=Path, nargs="?", help="another checkout of vcollect")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--part", choices=["functions", "script"], help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.part == "functions":
        print(json.dumps(in_this_process()))
    elif args.part == "script":
        dist.init_process_group("gloo")
        training()
    elif args.other is None or not (args.other / "vcollect").is_dir() or args.rounds < 1:
        parser.error("expected a checkout of vcollect, and at least 1 round")
    else:
        compare(args.other.resolve(), args.rounds)


if __name__ == "__main__":
    main()
