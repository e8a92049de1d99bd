"""Training steps whose peak of memory and whose collectives a fake run has to predict.

As a script, each real rank runs them on NCCL and saves what it has measured in the folder that it is given.
"""

import json
import runpy
import sys
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import vcollect as vc
from vcollect._launch import joined
from vcollect._watch._ledger import Ledger

Llama = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "plan_llama.py"))["Llama"]
LAYERS, WIDTH, CLASSES, TOKENS = 4, 2048, 8192, 2048


def train(parallelism):
    with torch.device("cuda"):
        model = Llama(LAYERS, WIDTH, CLASSES)
    if parallelism == "ddp":
        model = DistributedDataParallel(model)
    else:
        mesh = init_device_mesh("cuda", (dist.get_world_size(),))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(2):
        tokens = torch.randint(CLASSES, (1, TOKENS), device="cuda")
        with torch.autocast("cuda", torch.bfloat16, enabled=parallelism == "ddp"):
            vc.cross_entropy(model(tokens), tokens).backward()
        optimizer.step()
        optimizer.zero_grad()


def measure(parallelism):
    train(parallelism)
    peak = torch.cuda.max_memory_allocated()
    with (
        vc.testing.watch(),
        mock.patch.object(Ledger, "post", autospec=True, side_effect=Ledger.post) as post,
    ):
        train(parallelism)
    return {"peak": peak, "calls": [as_recorded(each.args[1]) for each in post.call_args_list]}


def as_recorded(call):
    """What a trace's entry holds of a call that the watcher has seen."""
    name, terms, _ = call.description
    return [name, list(call.transport.channel.members), list(terms["shape"][0]), str(terms["dtype"][0])]


if __name__ == "__main__":
    with joined("cuda"):
        measured = measure(sys.argv[2])
        Path(sys.argv[1], f"{dist.get_rank()}.json").write_text(json.dumps(measured))
