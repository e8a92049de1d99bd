"""The time and the memory that it takes to plan a step of an 8B Llama on fake ranks.

    python benchmarks/fake_llama.py [--sizes 64x32 ...]

A size is RANKSxLAYERS, and each runs examples/plan_llama.py in a new process. Options that this script does
not know go to that one. The exit code is 1 if a run takes over 10 minutes or 4 GiB.
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path

EXAMPLE = Path(__file__).parents[1] / "examples" / "plan_llama.py"
SECONDS, GIB = 600, 4


def plan(ranks: str, layers: str, options: list[str]) -> tuple[float, float, str]:
    """The seconds and GiB that the run took, and the row of its summary with the highest predicted peak."""
    run = [sys.executable, "-m", "vcollect", "run", "--fake", "--trace", "-n", ranks]
    start = time.perf_counter()
    with subprocess.Popen(
        [*run, EXAMPLE, "--layers", layers, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    ) as process:
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output)
    return time.perf_counter() - start, usage.ru_maxrss / 2**20, output.splitlines()[-1]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--sizes", nargs="+", default=["8x8", "8x32", "64x8", "64x32"])
    args, options = parser.parse_known_args()
    print(f"{len(os.sched_getaffinity(0))} cores\nranks  layers  seconds   GiB  predicted GiB/rank")
    missed = False
    for size in args.sizes:
        ranks, _, layers = size.partition("x")
        seconds, memory, row = plan(ranks, layers, options)
        predicted = int(row.split()[-2].replace(",", "")) / 2**30
        print(f"{ranks:>5}{layers:>8}{seconds:9.0f}{memory:6.1f}{predicted:20.1f}", flush=True)
        missed |= seconds > SECONDS or memory > GIB
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
