"""Runs a list of programs on four real ranks, each watched and in a default group of its own.

Tests call `outcomes_of`, which starts this file as each rank.
"""

import importlib
import json
import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from real_ranks import ROOT, TESTS, forked_torchrun, torchrun

import vcollect as vc
from vcollect._launch import claim_gpu

SIZE = 4


def outcomes_of(module, programs, folder, device="cpu"):
    """For each program in the module's list ``programs``, what it returned or raised on each rank."""
    path = os.pathsep.join(map(str, [ROOT, TESTS, TESTS / "watch"]))
    env = {"PYTHONPATH": path}
    job = [SIZE, __file__, module, programs, folder, device]
    if device == "cuda":
        done = torchrun(*job, env=env)
    else:
        env["CUDA_VISIBLE_DEVICES"] = ""
        done = forked_torchrun(*job, preload=["torch._dynamo", module], strict=False, timeout=400, env=env)
    assert done.returncode == 0, done.stdout + done.stderr
    ranks = [json.loads((folder / f"{rank}.json").read_text()) for rank in range(SIZE)]
    return {name: [rank[name] for rank in ranks] for name in ranks[0]}


def outcome_of(program, device, **options):
    try:
        with vc.testing.watch():
            if device == "cpu":
                dist.init_process_group("gloo", **options)
                return {"returned": program()}
            dist.init_process_group("nccl", device_id=claim_gpu(), **options)
            with torch.device("cuda"):
                return {"returned": program()}
    except BaseException as error:
        return {"raised": type(error).__name__, "text": str(error), "traceback": traceback.format_exc()}


def main(module, programs, folder, device):
    store, rank, size = next(dist.rendezvous("env://"))
    outcomes = {}
    for program in getattr(importlib.import_module(module), programs):
        name = program.__name__
        own_store = dist.PrefixStore(name, store)
        outcomes[name] = outcome_of(program, device, store=own_store, rank=rank, world_size=size)
        print(rank, name, outcomes[name].get("raised", "returned"), flush=True)  # shown if the job hangs
        # A rank that has returned keeps its connections open, so only the watcher can tell that it is gone.
        store.set(f"done/{name}/{rank}", "")
        store.wait([f"done/{name}/{each}" for each in range(size)])
        dist.destroy_process_group()
    Path(folder, f"{rank}.json").write_text(json.dumps(outcomes))


if __name__ == "__main__":
    main(*sys.argv[1:])
