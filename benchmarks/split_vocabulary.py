"""Times a whole cross-entropy with backward on real ranks that split the classes, beside Megatron's.

torchrun --nproc-per-node 4 benchmarks/split_vocabulary.py
"""

import argparse
import contextlib
import gc
import statistics
import time
from collections.abc import Callable

import peers
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._catalog.tensors import Function
from vcollect._cli.options import positive_int
from vcollect._cli.output import dtype_text, print_table
from vcollect._cli.ranks import launched_world_size, real_ranks


def seconds_on_all_ranks(call: Callable[[], object], device: torch.device) -> float:
    """From a common start until the slowest rank has finished."""
    dist.barrier()
    start = time.perf_counter()
    call()
    if device.type == "cuda":
        torch.cuda.synchronize()
    times = vc.unshard(torch.tensor([time.perf_counter() - start], device=device), 0, dist.group.WORLD)
    return times.max().item()


def value_and_gradient(loss: Function, logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    value = loss(logits.requires_grad_(), labels)
    return value.detach(), torch.autograd.grad(value, logits)[0]


def milliseconds(losses: dict[str, Function], whole: Tensor, rounds: int) -> dict[str, float]:
    """Medians, of losses that take turns and have first matched one device."""
    world = dist.group.WORLD
    labels, mine = whole.argmin(1), vc.shard(whole, 1, world)
    value, gradient = value_and_gradient(F.cross_entropy, whole.detach().float(), labels)
    for loss in losses.values():
        found = value_and_gradient(loss, mine.clone(), labels)
        torch.testing.assert_close(found[0], value, rtol=1e-5, atol=0)
        rtol = max(1e-4, torch.finfo(whole.dtype).eps)
        torch.testing.assert_close(found[1].float(), vc.shard(gradient, 1, world), rtol=rtol, atol=0)

    def once(loss: Function) -> float:
        logits = mine.clone()  # not timed: Megatron overwrites them
        return seconds_on_all_ranks(lambda: value_and_gradient(loss, logits, labels), whole.device)

    times = zip(*([once(loss) for loss in losses.values()] for _ in range(rounds)), strict=True)
    return {name: 1e3 * statistics.median(each) for name, each in zip(losses, times, strict=True)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=positive_int, nargs="+", default=[1, 64, 1024])
    parser.add_argument("--classes", type=positive_int, default=32000)
    parser.add_argument("--rounds", type=positive_int, default=21)
    args = parser.parse_args()
    if (ranks := launched_world_size()) is None:
        parser.error("start it with torchrun")
    if args.classes % ranks:
        parser.error(f"Megatron needs equal shards, and {ranks} ranks do not divide {args.classes} classes")

    with real_ranks("cuda" if torch.cuda.is_available() else "cpu") as device:
        sharding = vc.Sharding(vocab=dist.group.WORLD)
        losses: dict[str, Function] = {"vcollect": lambda x, y: vc.cross_entropy(x, y, sharding=sharding)}
        with contextlib.suppress(ImportError):
            losses["Megatron"] = peers.megatron_cross_entropy()
        dtype, lines = torch.bfloat16 if device.type == "cuda" else torch.float32, []
        for tokens in args.tokens:
            whole = torch.randn(tokens, args.classes, generator=torch.Generator().manual_seed(0))
            ours, *theirs = milliseconds(losses, whole.to(device, dtype), args.rounds).values()
            against = [f"{theirs[0]:.2f}", f"{theirs[0] / ours:.1f}x"] if theirs else ["missing", "-"]
            lines.append([str(tokens), f"{ours:.2f}", *against])
        if dist.get_rank() == 0:
            print(f"{ranks} {dist.get_backend()} ranks, {args.classes} classes in {dtype_text(dtype)}")
            print_table(["tokens", "vcollect ms", "Megatron ms", "vs Megatron"], lines, numeric=range(4))
    if "Megatron" in losses:
        peers.release_megatrons_groups()


if __name__ == "__main__":
    main()
    gc.collect()  # after Megatron's imports, reference cycles hold the frame of `main`, and so the group
