"""Times the losses fused with the output layer, beside their matrix products alone and Liger's, on one GPU.

pip install ".[bench]" && python benchmarks/output_layer.py
"""

import argparse
import itertools
import statistics
from collections.abc import Callable

import torch

import vcollect as vc

Step = Callable[[], tuple[torch.Tensor, ...]]
MIB = 1 << 20


def contenders(
    tokens: int, size: int, classes: int, chunk_size: int | None
) -> dict[str, dict[str, Step | None]]:
    """For each loss, steps that return it with the gradients of the hidden states and the weight."""
    hidden, teacher_hidden = torch.randn(2, tokens, size, device="cuda", dtype=torch.bfloat16).unbind()
    weight, teacher_weight = (
        torch.randn(classes, size, device="cuda", dtype=torch.bfloat16) / 50 for _ in range(2)
    )
    labels = torch.randint(classes, (tokens,), device="cuda")
    leaves = hidden.detach().requires_grad_(), weight.detach().requires_grad_()
    teacher = teacher_hidden, teacher_weight

    def products(with_teacher: bool) -> tuple[torch.Tensor, ...]:
        if with_teacher:
            teacher_hidden @ teacher_weight.T
        logits = hidden @ weight.T
        return logits @ weight, logits.T @ hidden

    def step(loss: Callable[[], torch.Tensor]) -> Step:
        return lambda: (value := loss(), *torch.autograd.grad(value, leaves))

    steps: dict[str, dict[str, Step | None]] = {
        "KL": {
            "products": lambda: products(True),
            "vcollect": step(lambda: vc.linear_kl_div(*leaves, *teacher, chunk_size=chunk_size)),
            "Liger": None,
        },
        "cross-entropy": {
            "products": lambda: products(False),
            "vcollect": step(lambda: vc.linear_cross_entropy(*leaves, labels, chunk_size=chunk_size)),
            "Liger": None,
        },
    }
    try:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss, LigerFusedLinearJSD
    except ImportError:
        return steps
    steps["KL"]["Liger"] = step(lambda: LigerFusedLinearJSD(jsd_beta=0.0)(*leaves, *teacher, None))
    steps["cross-entropy"]["Liger"] = step(
        lambda: LigerFusedLinearCrossEntropyLoss()(leaves[1], leaves[0], labels)
    )
    return steps


def peak_bytes(step: Step) -> int:
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def milliseconds(steps: dict[str, Step], rounds: int) -> dict[str, float]:
    """Medians. The steps take turns, since a card at its power limit slows as it heats."""
    order = list(steps) * rounds
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(len(order) + 1)]
    marks[0].record()
    for name, mark in zip(order, marks[1:], strict=True):
        steps[name]()
        mark.record()
    torch.cuda.synchronize()
    times = [start.elapsed_time(stop) for start, stop in itertools.pairwise(marks)]
    return {name: statistics.median(times[index :: len(steps)]) for index, name in enumerate(steps)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tokens", type=int, default=16384)
    parser.add_argument("--hidden", type=int, default=4096)
    parser.add_argument("--classes", type=int, default=128256)
    parser.add_argument("--chunk-size", type=int)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, bf16, with backward")

    for loss, steps in contenders(args.tokens, args.hidden, args.classes, args.chunk_size).items():
        present = {name: step for name, step in steps.items() if step is not None}
        results = {name: step() for name, step in present.items()}
        if "Liger" in results:
            errors = [
                ((a.float() - b.float()).norm() / b.float().norm()).item()
                for a, b in zip(results["vcollect"], results["Liger"], strict=True)
            ]
            print(
                f"{loss}: the loss and the gradients differ from Liger's by",
                ", ".join(f"{e:.1e}" for e in errors),
            )
        del results
        times = milliseconds(present, args.rounds)
        for name, step in steps.items():
            if step is None:
                print(f"  {loss:14}{name:9}not installed")
                continue
            ratio, peak = times[name] / times["products"], peak_bytes(step) / MIB
            print(
                f"  {loss:14}{name:9}{times[name]:7.1f} ms {ratio:5.2f}x the products, peak {peak:5.0f} MiB"
            )

    print("vcollect's peak beyond the two gradients and their fp32 sums:")
    for tokens in (args.tokens, 10 * args.tokens):
        for loss, steps in contenders(tokens, args.hidden, args.classes, args.chunk_size).items():
            assert steps["vcollect"] is not None
            extra = peak_bytes(steps["vcollect"]) - (2 + 4) * (tokens + args.classes) * args.hidden
            print(f"  {loss:14}{tokens:7} tokens {extra / MIB:5.0f} MiB")


if __name__ == "__main__":
    main()
