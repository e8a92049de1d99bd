"""The time that watching adds to a small collective on real gloo ranks.

    python benchmarks/watching.py [--ranks 4]

The same processes time batches of calls with and without the watcher, in turns. The exit code is 1 if a
collective takes over 1 ms longer when watched. Use an idle machine, and note its cores: the ranks and
torchrun's store all need one.
"""

import argparse
import contextlib
import os
import statistics
import sys
import time
from collections.abc import Callable

import torch
import torch.distributed as dist
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

import vcollect as vc
from vcollect._launch import FREE_PORT, joined, launched_world_size, start_ranks

TARGET = 1e-3


def collectives() -> dict[str, Callable[[], object]]:
    piece, whole = torch.zeros(4), torch.zeros(4 * dist.get_world_size())
    return {
        "all_reduce": lambda: dist.all_reduce(piece),
        "async all_reduce": lambda: dist.all_reduce(piece, async_op=True).wait(),
        "all_gather": lambda: dist.all_gather(list(whole.split(4)), piece),
        "broadcast": lambda: dist.broadcast(piece, 0),
        "barrier": dist.barrier,
    }


def seconds_per_call(call: Callable[[], object], calls: int, *, watched: bool) -> float:
    """Until all ranks are through. The start and the end of the watch are not timed."""
    with vc.testing.watch() if watched else contextlib.nullcontext():
        dist.barrier()
        start = time.perf_counter()
        for _ in range(calls):
            call()
        seconds = torch.tensor(time.perf_counter() - start)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item() / calls


def measure(rounds: int, calls: int) -> bool:
    """Rank 0 prints the medians over the rounds. Returns whether the target is met."""
    lines = [
        f"torch {torch.__version__}, {dist.get_world_size()} ranks, {len(os.sched_getaffinity(0))} cores",
        f"{'us per call':18}{'plain':>8}{'watched':>9}{'added':>8}",
    ]
    met = True
    for name, call in collectives().items():
        times = [[seconds_per_call(call, calls, watched=w) for w in (False, True)] for _ in range(rounds)]
        plain, watched = map(statistics.median, zip(*times, strict=True))
        met &= watched - plain < TARGET
        lines.append(f"{name:18}{plain * 1e6:8.0f}{watched * 1e6:9.0f}{(watched - plain) * 1e6:8.0f}")
    if dist.get_rank() == 0:
        print(
            *lines,
            f"{'ok' if met else 'MISSED'} (target: under {TARGET * 1e6:.0f} us added)",
            sep="\n",
            flush=True,
        )
    return met


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--rounds", type=int, default=7, help="batches of each kind")
    parser.add_argument("--calls", type=int, default=200, help="calls in a batch")
    args = parser.parse_args()
    if launched_world_size() is None:
        try:
            start_ranks([f"--nproc-per-node={args.ranks}", *FREE_PORT, __file__, *sys.argv[1:]])
        except ChildFailedError:  # the ranks have said why
            return 1
        return 0
    with joined("cpu"):
        met = measure(args.rounds, args.calls)
    return int(not met)


if __name__ == "__main__":
    sys.exit(main())
