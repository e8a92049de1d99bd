"""Two jobs of two ranks that start without torchrun, so that rank 0 serves the store.

    python own_processes.py PORT PORT

In the first, rank 1 is killed. In the second, rank 0 returns early. The other rank prints its error.
"""

import json
import multiprocessing
import os
import signal
import sys

import torch
import torch.distributed as dist

import vcollect as vc


def rank_main(rank, port, leaver):
    try:
        with vc.testing.watch():
            dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)
            dist.barrier()
            store = dist.distributed_c10d._get_default_store()
            if rank != leaver:
                store.set("through the barrier", "")
                dist.all_reduce(torch.ones(1))
            elif rank == 1:
                store.wait(["through the barrier"])
                os.kill(os.getpid(), signal.SIGKILL)
    except RuntimeError as error:
        print(json.dumps([type(error).__name__, *str(error).splitlines()]), flush=True)


if __name__ == "__main__":
    fork = multiprocessing.get_context("fork")
    for port, leaver in zip(sys.argv[1:], (1, 0), strict=True):
        ranks = [fork.Process(target=rank_main, args=(rank, port, leaver)) for rank in range(2)]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
