"""What the examples on language models share: the split model, the training loop, `--check` and the launch.

Every rank runs the model's trunk on the same batch, and holds its own rows of the output layer. That layer is
trained apart from the input embedding, even where the model ties them.
"""

import argparse
import gc
import itertools
import os
import statistics
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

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

# Each item is one step's "loss", beside any other figures to show. It is computed only when it is asked for,
# and so with the weights that the step before has left.
Steps = Iterator[dict[str, torch.Tensor]]


class Model(torch.nn.Module):
    """A language model's trunk and this rank's rows of its output layer, or with no `group` all of them."""

    def __init__(self, name: str, device: torch.device, group: dist.ProcessGroup | None) -> None:
        super().__init__()
        try:
            # Eager attention has a deterministic backward, so the ranks' trunks stay equal with no syncing.
            whole = transformers.AutoModelForCausalLM.from_pretrained(
                name, dtype=torch.float32, attn_implementation="eager"
            )
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        except (OSError, ValueError) as error:
            sys.exit(f"cannot load {name}: {error}")
        layer, probe = whole.eval().get_output_embeddings(), torch.arange(4)[None]
        with torch.no_grad():
            is_plain = torch.allclose(whole(probe).logits, layer(whole.base_model(probe)[0]), 1e-4, 1e-4)
        if not is_plain:
            sys.exit(f"{name} scales or caps its logits, and this example needs a plain linear output layer")
        self.name, self.classes = name, len(layer.weight)
        self.sharding = vc.Sharding(vocab=group, vocab_size=self.classes)
        rows = slice(None) if group is None else slice(*vc.shard_range(self.classes, group))
        self.trunk = whole.base_model
        self.weight = torch.nn.Parameter(layer.weight[rows].detach().clone())
        self.bias = None if layer.bias is None else torch.nn.Parameter(layer.bias[rows].detach().clone())
        self.to(device).eval()  # no dropout, so that all ranks compute the same hidden states

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor | None = None) -> torch.Tensor:
        """The hidden states that the output layer reads."""
        return self.trunk(input_ids=tokens, attention_mask=mask, use_cache=False).last_hidden_state

    def logits(self, hidden: torch.Tensor) -> vc.LinearLogits:
        """This rank's logits, which are never formed whole."""
        return vc.LinearLogits(hidden, self.weight, self.bias, skip_ignored=True)

    def plain_logprobs(self, hidden: torch.Tensor, temperature: float = 1.0) -> torch.Tensor:
        """Every class's log-probability in plain PyTorch, for a model that is not split."""
        # In float64, since an fp32 log_softmax over this many classes is itself off by about the tolerance.
        return (F.linear(hidden, self.weight, self.bias).double() / temperature).log_softmax(-1)

    def encode(self, lines: list[str], length: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Up to `length` tokens of each line, padded on the right, and the mask of those that are real."""
        rows = self.tokenizer(lines, truncation=True, max_length=length).input_ids
        padded = torch.nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], True, -1)
        self.require_length(padded.shape[1])
        padded = padded.to(self.weight.device)
        return padded.clamp(min=0), padded >= 0

    def require_length(self, length: int) -> None:
        limit = getattr(self.trunk.config, "max_position_embeddings", length)
        if length > limit:
            sys.exit(f"{self.name} takes at most {limit} tokens, but a sequence has {length}")


def progress(items: Any, title: str, total: int | None = None) -> tqdm:
    return tqdm(items, title, total, disable=dist.get_rank() > 0)


def train(model: Model, steps: Steps, args: argparse.Namespace, title: str | None = None) -> list[float]:
    """Takes `args.steps` steps, and returns their losses."""
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, fused=True)
    losses = []
    title = title or f"{dist.get_world_size()} ranks"
    with progress(itertools.islice(steps, args.steps), title, args.steps) as bar:
        for figures in bar:
            figures["loss"].backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(figures["loss"].item())
            bar.set_postfix({name: f"{x.item():.4f}" for name, x in figures.items()}, refresh=False)
    return losses


def print_trend(name: str, values: list[float]) -> None:
    count = max(len(values) // 4, 1)
    before, after = statistics.fmean(values[:count]), statistics.fmean(values[-count:])
    if dist.get_rank() == 0:
        print(f"the {name} went from {before:.4f} to {after:.4f} (means of the first and the last {count})")


def check_training(
    trained: Model,
    losses: list[float],
    plain_steps: Callable[[Model], Steps],
    args: argparse.Namespace,
    loss_scale: float | None = None,
) -> bool:
    """Trains again in plain PyTorch on the first rank, and compares. Every rank has to call this.

    A loss's error is relative to that loss, or to `loss_scale` for one whose terms cancel.
    """
    weights = [
        x.detach() if name.startswith("trunk.") else vc.unshard(x.detach(), 0, dist.group.WORLD)
        for name, x in trained.named_parameters()
    ]
    if dist.get_rank() > 0:
        return True
    model = Model(trained.name, trained.weight.device, None)
    start = [parameter.detach().clone() for parameter in model.parameters()]
    expected = train(model, plain_steps(model), args, "one device")
    print("step     sharded  one device")
    for step, (ours, theirs) in enumerate(zip(losses, expected, strict=True), 1):
        print(f"{step:4} {ours:11.6f} {theirs:11.6f}")

    def distance(others: list[torch.Tensor]) -> torch.Tensor:
        pairs = zip(model.parameters(), others, strict=True)
        return torch.stack([a.detach().dist(b) for a, b in pairs]).norm()

    ours, theirs = torch.tensor([losses, expected], dtype=torch.float64)
    loss_error = ((ours - theirs) / (loss_scale or theirs)).abs().max()
    weight_error = distance(weights) / distance(start).clamp(min=1e-30)
    return verdict(
        ("largest relative difference of a loss", loss_error.item(), LOSS_TOLERANCE),
        ("difference of the weights, over their change", weight_error.item(), WEIGHT_TOLERANCE),
    )


def verdict(*differences: tuple[str, float, float]) -> bool:
    """Prints each (name, difference, tolerance), and whether all are within theirs."""
    for name, difference, tolerance in differences:
        print(f"{name}: {difference:.1e} (at most {tolerance:.0e})")
    matches = all(difference <= tolerance for _, difference, tolerance in differences)
    print("matches one device" if matches else "DOES NOT match one device")
    return matches


def count(text: str) -> int:
    """The type of an option that counts something."""
    if int(text) < 1:
        raise argparse.ArgumentTypeError(f"has to be at least 1, not {text}")
    return int(text)


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"has to be positive, not {text}")
    return float(text)


def lines_of(path: str) -> list[str]:
    try:
        text = Path(path).read_text(encoding="utf-8-sig")
    except (OSError, UnicodeDecodeError) as error:
        raise argparse.ArgumentTypeError(f"cannot read {path} as UTF-8 text: {error}") from None
    if not text.strip():
        raise argparse.ArgumentTypeError(f"{path} has no text")
    return [line.strip() for line in text.splitlines() if line.strip()]


def make_parser(description: str) -> argparse.ArgumentParser:
    """A parser with the options that all these examples take."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    text, device = (
        str(Path(__file__).with_name("harbour.txt")),
        "cuda" if torch.cuda.is_available() else "cpu",
    )
    parser.add_argument(
        "--text", dest="lines", metavar="FILE", type=lines_of, default=text, help="UTF-8, one example a line"
    )
    parser.add_argument("--steps", type=count, default=20)
    parser.add_argument("--batch-size", type=count, default=4, help="lines for each step")
    parser.add_argument("--lr", type=positive, default=2e-5)
    parser.add_argument("--device", choices=["cpu", "cuda"], default=device)
    parser.add_argument("--check", action="store_true", help="also run in plain PyTorch, and compare")
    return parser


def launch(main: Callable[[argparse.Namespace, torch.device], bool], parser: argparse.ArgumentParser) -> None:
    """Joins the ranks and runs `main`, which returns False if its check fails."""
    args = parser.parse_args()
    if "RANK" not in os.environ:
        parser.error("start this with `vcollect run -n N` or `torchrun --nproc-per-node N`")
    transformers.logging.disable_progress_bar()
    device = torch.device("cpu")
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device is cuda, but torch finds no GPU")
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("nccl" if args.device == "cuda" else "gloo")
    matches = main(args, device)
    dist.destroy_process_group()
    gc.collect()  # loading a model leaves reference cycles, and those too keep the group alive
    sys.exit(0 if matches else 1)
