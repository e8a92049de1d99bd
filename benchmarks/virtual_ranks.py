"""Virtual ranks against real ones: the start of a test, a small all_reduce, scaling and leaks.

    python benchmarks/virtual_ranks.py

It needs Linux with glibc 2.33 or later. The exit code is 1 if a target is missed. Use an idle machine, and
note its cores: gloo slows down when its ranks share them.
"""

import ctypes
import gc
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator

import torch
import torch.distributed as dist

BATCHES, CALLS = 9, 20
RUNS = 1000

Row = tuple[str, str, bool]  # what was measured, the target, and whether that holds


def small_test() -> None:
    x = torch.ones(4)
    dist.all_reduce(x)
    assert x[0] == dist.get_world_size()


def all_reduce_time() -> float:
    """Seconds until all ranks are through one all_reduce of 16 bytes."""
    x = torch.zeros(4)

    def batch() -> None:
        for _ in range(CALLS):
            dist.all_reduce(x)

    return median_time(batch, BATCHES) / CALLS


def median_time(fn: Callable[[], object], repeats: int) -> float:
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        fn()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def real_rank() -> None:
    dist.init_process_group("gloo")
    small_test()
    tested_at, seconds = time.time(), all_reduce_time()
    if dist.get_rank() == 0:
        print(tested_at, seconds)
    dist.barrier()
    dist.destroy_process_group()


def under_torchrun(ranks: int) -> tuple[float, float]:
    """Seconds from the launch until `small_test` has passed, and for one all_reduce."""
    loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        *loopback,
        __file__,
    ]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    launched_at = time.time()
    output = subprocess.check_output(command, env=environment, text=True)
    tested_at, seconds = map(float, output.split())
    return tested_at - launched_at, seconds


def against_real_ranks(run: Callable[..., list[float]]) -> Iterator[Row]:
    first = median_time(lambda: run(small_test, 8), 1)
    later = median_time(lambda: run(small_test, 8), 21)
    real = {ranks: under_torchrun(ranks) for ranks in (4, 8)}
    launch = real[8][0]
    for name, seconds in (("first", first), ("later", later)):
        figures = f"{seconds * 1e3:.1f} ms, torchrun {launch:.1f} s: {launch / seconds:.0f}×"
        yield f"{name} 8-rank test: {figures}", "100×", launch >= 100 * seconds
    for ranks, (_, gloo) in real.items():
        virtual = run(all_reduce_time, ranks)[0]
        figures = f"{virtual * 1e6:.0f} us, gloo {gloo * 1e6:.0f} us: {gloo / virtual:.1f}×"
        yield f"all_reduce on {ranks} ranks: {figures}", "over 1×", virtual < gloo


class Mallinfo(ctypes.Structure):
    _fields_ = (("counts", ctypes.c_size_t * 10),)


def malloc_in_use() -> int:
    """In bytes. The resident size would hide a small leak, as it moves by whole pages of up to 2 MiB."""
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = Mallinfo
    counts = mallinfo2().counts
    return counts[4] + counts[7]  # hblkhd and uordblks: mapped, and taken from the arenas


def leaks(run: Callable[..., object]) -> Iterator[Row]:
    def footprint(runs: int) -> tuple[int, int, int]:
        for _ in range(runs):
            run(small_test, 4)
        gc.collect()
        return threading.active_count(), sys.getallocatedblocks(), malloc_in_use()

    before = footprint(100)  # allocators and caches fill first
    threads, objects, memory = (new - old for old, new in zip(before, footprint(RUNS), strict=True))
    figures = f"{threads:+} threads, {objects:+} objects, {memory / 2**10:+.0f} KiB of heap"
    holds = threads == 0 and objects < RUNS / 2 and memory < 64 * RUNS
    yield f"{RUNS} runs of 4 ranks: {figures}", "no thread; per run, under half an object and 64 bytes", holds


def scaling(run: Callable[..., object]) -> Iterator[Row]:
    sizes = (16, 256, 4096)

    def cost(size: int) -> float:
        # As many ranks in all for each size, or the small ones would fit between two garbage collections.
        return median_time(lambda: [run(small_test, size) for _ in range(sizes[-1] // size)], 1) / sizes[-1]

    # The better of two rounds, since the first also fills caches.
    costs = list(map(min, [cost(size) for size in sizes], [cost(size) for size in sizes]))
    figures = ", ".join(f"{cost * 1e6:.0f} us of {size}" for size, cost in zip(sizes, costs, strict=True))
    yield f"a test, per rank: {figures}", "4096 within 1.5× of 256", costs[-1] < 1.5 * costs[1]


def main() -> int:
    # Not at the top, where the real ranks would pay for it.
    from vcollect.virtual import run

    print(f"torch {torch.__version__}, {len(os.sched_getaffinity(0))} cores")
    missed = False
    for part in (against_real_ranks, leaks, scaling):
        for figures, target, holds in part(run):
            print(f"{'ok' if holds else 'MISSED':6} {figures} (target: {target})", flush=True)
            missed |= not holds
    return int(missed)


if __name__ == "__main__":
    sys.exit(real_rank() if dist.is_torchelastic_launched() else main())
