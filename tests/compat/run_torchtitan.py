"""One of two ranks that run torchtitan's losses beside the manual's recipes, for test_real_torchtitan.py."""

import functools
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from manual import code_of
from torchtitan.components import loss as titan
from torchtitan.distributed.spmd_types import set_current_spmd_mesh

import vcollect as vc

PAGE, CLASSES = code_of("migrating.md"), 11
torch.manual_seed(0)
LOGITS, HIDDEN, WEIGHT = torch.randn(6, CLASSES) * 3, torch.randn(6, 8), torch.randn(CLASSES, 8) / 2
LABELS, UPSTREAM = torch.tensor([3, -100, 10, 0, 6, -100]), torch.randn(6)
COUNT = torch.tensor(9)  # of this step's tokens on all ranks


def mine(whole, dim, group):
    return (whole if group is None else vc.shard(whole, dim, group)).clone().requires_grad_()


def from_logits(function, group, dtype=torch.float32, **options):
    logits = mine(LOGITS.to(dtype), -1, group)
    results = function(logits, LABELS, global_vocab_size=CLASSES, **options)
    value, *entropy = results if isinstance(results, tuple) else [results]
    value.backward(UPSTREAM if value.ndim else UPSTREAM[0])
    return {"value": value.detach(), "gradient": logits.grad, "entropy": entropy}


def from_hidden(function, group, scale=1.0):
    head, hidden = torch.nn.Linear(1, 1, bias=False), HIDDEN.clone().requires_grad_()
    head.weight = torch.nn.Parameter(mine(WEIGHT, 0, group))
    with mock.patch.object(vc, "cross_entropy", wraps=vc.cross_entropy) as cross_entropy:
        value = function(hidden, head)
    (value * scale).backward()
    gradient = torch.cat([hidden.grad, head.weight.grad])
    return {"value": value.detach(), "gradient": gradient, "vcollect's calls": cross_entropy.call_count}


def run_functions(group):
    ours = functools.partial(PAGE.cross_entropy_loss, tp_group=group)
    losses, logprobs = (ours, titan.cross_entropy_loss), (PAGE.compute_logprobs, titan.compute_logprobs)
    return {
        "sum": [from_logits(f, group) for f in losses],
        "none": [from_logits(f, group, reduction="none") for f in losses],
        "bf16": [from_logits(f, group, torch.bfloat16) for f in losses],
        "logprobs": [from_logits(f, group, vocab_parallel_group=group) for f in logprobs],
        "entropy": [from_logits(f, group, vocab_parallel_group=group, return_entropy=True) for f in logprobs],
    }


def run_classes(group):
    config = titan.CrossEntropyLoss.Config(global_vocab_size=CLASSES)

    def plain(hidden, head, switch):
        loss = config.build()
        if switch:
            loss.fn = functools.partial(PAGE.cross_entropy_loss, tp_group=group)
        return loss(head(hidden), LABELS, COUNT)[0]

    def chunked(hidden, head, switch):
        wrapper = titan.ChunkedLossWrapper.Config(num_chunks=3, loss_fn=config).build()
        wrapper.set_lm_head(head)
        if switch:
            wrapper.loss_fn.fn = functools.partial(PAGE.cross_entropy_loss, tp_group=group)
        return wrapper(hidden, LABELS, COUNT)[0]

    def fused(hidden, head):
        return PAGE.chunked_loss(
            hidden, head.weight, LABELS, COUNT, global_vocab_size=CLASSES, tp_group=group
        )

    results = {
        f.__name__: [from_hidden(functools.partial(f, switch=switch), group) for switch in (True, False)]
        for f in (plain, chunked)
    }
    stock = functools.partial(chunked, switch=False)
    return results | {
        name: [from_hidden(f, group, scale) for f in (fused, stock)]
        for name, scale in (("fused", 1.0), ("doubled", 2.0))
    }


def run_an_empty_shard(group):
    """With one class, the second rank has none. There torchtitan raises before its first collective."""
    arguments = vc.shard(LOGITS[:, :1], -1, group), torch.zeros_like(LABELS)
    ours, error = PAGE.cross_entropy_loss(*arguments, global_vocab_size=1, tp_group=group), None
    if dist.get_rank() == 1:
        try:
            titan.cross_entropy_loss(*arguments, global_vocab_size=1)
        except ValueError as raised:
            error = str(raised)
    return ours, error


def main():
    saved = {"whole": run_functions(None) | run_classes(None)}
    mesh = dist.init_device_mesh("cpu", (1, 1, 2), mesh_dim_names=("dp", "cp", "tp"))
    with set_current_spmd_mesh(mesh):
        group = mesh.get_group("tp")
        saved |= {"split": run_functions(group) | run_classes(group), "empty": run_an_empty_shard(group)}
    torch.save(saved, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")


warnings.simplefilter("error", vc.VcollectWarning)
dist.init_process_group("gloo")
main()
dist.barrier()
dist.destroy_process_group()
