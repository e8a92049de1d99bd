"""Distils one language model into another, with the output layer split across ranks.

    vcollect run -n 4 examples/distill.py --check
    torchrun --nproc-per-node 4 examples/distill.py --text my.txt --steps 1000

Every rank runs both trunks on the same batch, and holds its own rows of the two output layers. The student's
output layer is trained apart from its input embedding, even where the model ties them.
"""

import argparse
import gc
import itertools
import os
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import torch
import torch.distributed as dist

# Loading a model imports this, and its default arguments then keep the group alive past its destruction.
# Gloo's threads would outlive the program, and now and then abort a rank as it exits.
import torch.distributed.nn
import torch.nn.functional as F
import transformers
from tqdm import tqdm

import vcollect as vc

LOSS_TOLERANCE = 1e-4
WEIGHT_TOLERANCE = 1e-2  # of the distance that training moved the weights; Adam magnifies rounding


class Model(torch.nn.Module):
    """A language model's trunk, and this rank's rows of its output layer."""

    def __init__(self, name: str, device: torch.device, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        # Eager attention has a deterministic backward, so the ranks' trunks stay equal without being synced.
        whole = transformers.AutoModelForCausalLM.from_pretrained(
            name, dtype=torch.float32, attn_implementation="eager"
        )
        layer = whole.eval().get_output_embeddings()
        with torch.no_grad():
            probe = torch.arange(4)[None]
            if not torch.allclose(
                whole(probe).logits, layer(whole.base_model(probe)[0]), rtol=1e-4, atol=1e-4
            ):
                sys.exit(
                    f"{name} scales or caps its logits, and this example needs a plain linear output layer"
                )
        self.classes = len(layer.weight)
        rows = slice(None) if group is None else slice(*vc.shard_range(self.classes, group))
        self.trunk = whole.base_model
        self.weight = torch.nn.Parameter(layer.weight[rows].detach().clone())
        self.bias = None if layer.bias is None else torch.nn.Parameter(layer.bias[rows].detach().clone())
        self.to(device).eval()  # no dropout, so that all ranks compute the same hidden states

    def forward(self, batch: "Batch") -> torch.Tensor:
        return self.trunk(
            input_ids=batch.tokens, attention_mask=batch.mask, use_cache=False
        ).last_hidden_state


class Batch(NamedTuple):
    tokens: torch.Tensor
    mask: torch.Tensor


Loss = Callable[[Model, Model, Batch, float], torch.Tensor]


def sharded_loss(student: Model, teacher: Model, batch: Batch, temperature: float) -> torch.Tensor:
    return vc.linear_kl_div(
        student(batch),
        student.weight,
        teacher(batch),
        teacher.weight,
        bias=student.bias,
        teacher_bias=teacher.bias,
        temperature=temperature,
        mask=batch.mask,
        sharding=vc.Sharding(vocab=dist.group.WORLD, vocab_size=student.classes),
    )


def plain_loss(student: Model, teacher: Model, batch: Batch, temperature: float) -> torch.Tensor:
    logits = [F.linear(model(batch)[batch.mask], model.weight, model.bias) for model in (student, teacher)]
    # In float64, since an fp32 log_softmax over this many classes is itself off by about the tolerance.
    log_q, log_p = ((x.double() / temperature).log_softmax(-1) for x in logits)
    return F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")


def batches(args: argparse.Namespace, device: torch.device) -> Iterator[Batch]:
    """The text's lines, round and round, padded to the longest of each batch."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(args.student)
    lines = itertools.cycle(args.lines)
    while True:
        ids = tokenizer(
            list(itertools.islice(lines, args.batch_size)), truncation=True, max_length=args.length
        )
        rows = [torch.tensor(row) for row in ids.input_ids]
        tokens = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=-1).to(device)
        yield Batch(tokens.clamp(min=0), tokens >= 0)


def train(student: Model, teacher: Model, loss_of: Loss, args: argparse.Namespace, title: str) -> list[float]:
    optimizer = torch.optim.AdamW(student.parameters(), lr=args.lr, fused=True)
    losses = []
    data = itertools.islice(batches(args, student.weight.device), args.steps)
    with tqdm(data, title, args.steps, disable=dist.get_rank() > 0) as progress:
        for batch in progress:
            loss = loss_of(student, teacher, batch, args.temperature)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
            progress.set_postfix(loss=f"{losses[-1]:.4f}", refresh=False)
    return losses


def load(
    args: argparse.Namespace, device: torch.device, group: dist.ProcessGroup | None
) -> tuple[Model, Model]:
    student, teacher = Model(args.student, device, group), Model(args.teacher, device, group)
    ours, theirs = (
        transformers.AutoTokenizer.from_pretrained(name).get_vocab() for name in (args.student, args.teacher)
    )
    if student.classes != teacher.classes or ours != theirs:
        sys.exit(f"{args.student} and {args.teacher} have different vocabularies")
    return student, teacher.requires_grad_(False)


def check(losses: list[float], weights: list[torch.Tensor], args: argparse.Namespace) -> bool:
    """Trains again in plain PyTorch on one device, and compares."""
    student, teacher = load(args, weights[0].device, None)
    start = [parameter.detach().clone() for parameter in student.parameters()]
    expected = train(student, teacher, plain_loss, args, "one device")
    print("step     sharded  one device")
    for step, (ours, theirs) in enumerate(zip(losses, expected, strict=True), 1):
        print(f"{step:4} {ours:11.6f} {theirs:11.6f}")

    def distance(others: list[torch.Tensor]) -> torch.Tensor:
        return torch.stack(
            [a.detach().dist(b) for a, b in zip(student.parameters(), others, strict=True)]
        ).norm()

    loss_error = (torch.tensor(losses).double() / torch.tensor(expected).double() - 1).abs().max().item()
    weight_error = (distance(weights) / distance(start)).item()
    matches = loss_error <= LOSS_TOLERANCE and weight_error <= WEIGHT_TOLERANCE
    print(f"largest relative difference of a loss: {loss_error:.1e} (at most {LOSS_TOLERANCE:.0e})")
    print(
        f"difference of the weights, over their change: {weight_error:.1e} (at most {WEIGHT_TOLERANCE:.0e})"
    )
    print("matches one device" if matches else "DOES NOT match one device")
    return matches


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--student", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    parser.add_argument(
        "--teacher", default="openai-community/gpt2", help="the same, with the same vocabulary"
    )
    parser.add_argument(
        "--text", type=Path, default=Path(__file__).with_name("harbour.txt"), help="UTF-8, one example a line"
    )
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--length", type=int, default=128, help="the most tokens to take from a line")
    parser.add_argument("--lr", type=float, default=2e-5)
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument(
        "--device", choices=["cpu", "cuda"], default="cuda" if torch.cuda.is_available() else "cpu"
    )
    parser.add_argument("--check", action="store_true", help="also train in plain PyTorch, and compare")
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with `vcollect run -n N` or `torchrun --nproc-per-node N`")
    if min(args.steps, args.batch_size, args.length) < 1:
        parser.error("--steps, --batch-size and --length have to be at least 1")
    try:
        text = args.text.read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        parser.error(f"cannot read {args.text} as UTF-8 text: {error}")
    args.lines = [line.strip() for line in text.splitlines() if line.strip()]
    if not args.lines:
        parser.error(f"{args.text} has no text")
    return args


def main() -> int:
    args = parse_arguments()
    transformers.logging.disable_progress_bar()
    device = torch.device("cpu")
    if args.device == "cuda":
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    world, first = dist.group.WORLD, dist.get_rank() == 0

    student, teacher = load(args, device, world)
    losses = train(student, teacher, sharded_loss, args, f"{dist.get_world_size()} ranks")
    if first:
        print(f"the loss went from {losses[0]:.4f} to {losses[-1]:.4f}")
    matches = True
    if args.check:
        weights = [
            x.detach() if name.startswith("trunk.") else vc.unshard(x.detach(), 0, world)
            for name, x in student.named_parameters()
        ]
        matches = not first or check(losses, weights, args)
    dist.destroy_process_group()
    return 0 if matches else 1


if __name__ == "__main__":
    code = main()
    gc.collect()  # loading a model leaves reference cycles, and those too keep the group alive
    sys.exit(code)
