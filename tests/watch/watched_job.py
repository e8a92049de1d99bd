"""A rank that runs a module's PROGRAMS in turn, each watched and in a default group of its own.

    torchrun watched_job.py MODULE FOLDER

It writes what each program returned or raised to FOLDER/RANK.json.
"""

import importlib
import json
import sys
import traceback
from pathlib import Path

import torch.distributed as dist

import vcollect as vc


def outcome_of(program, store, rank, size):
    try:
        with vc.testing.watch():
            dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
            return {"returned": program()}
    except BaseException as error:
        return {"raised": type(error).__name__, "text": str(error), "traceback": traceback.format_exc()}


def main(module, folder):
    store, rank, size = next(dist.rendezvous("env://"))
    outcomes = {}
    for program in importlib.import_module(module).PROGRAMS:
        name = program.__name__
        outcomes[name] = outcome_of(program, dist.PrefixStore(name, store), rank, size)
        # A rank that has returned keeps its connections open, so that gloo cannot tell that it is gone.
        store.set(f"done/{name}/{rank}", "")
        store.wait([f"done/{name}/{each}" for each in range(size)])
        dist.destroy_process_group()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
