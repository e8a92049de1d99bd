"""The cases of `vcollect verify` for `cross_entropy` and `token_stats`."""

import argparse
from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._cli.errors import UsageError
from vcollect._cli.output import shape_text
from vcollect._cli.verify import logits, logsumexp
from vcollect._cli.verify.checks import Case
from vcollect._cli.verify.files import FILE_HELP, load_integers, reject_where
from vcollect._cli.verify.logits import log_ratio

IGNORED = -100


def add_parsers(subparsers: Any) -> None:
    loss = _add_parser(subparsers, "cross_entropy", "the mean cross-entropy")
    logits.add_fraction(loss, "--label-smoothing", 0.0, "as in torch")
    loss.set_defaults(
        from_files=lambda args: _loss_case(*_load(args), args.label_smoothing, args.ignore_index, mean=True)
    )
    stats = _add_parser(subparsers, "token_stats", "each row's log-probability, entropy and logsumexp")
    logits.add_temperature(stats)
    stats.set_defaults(from_files=lambda args: _stats_case(*_load(args), args.temperature, args.ignore_index))


def examples(ranks: int) -> Iterator[Case]:
    inputs = logits.make_inputs()
    peaked, shifted, masked, narrow = inputs.peaked[0], inputs.shifted[0], inputs.masked[0], inputs.narrow[0]
    spoilt = inputs.spoilt[0].bfloat16()
    with_ignored = _spread(spoilt).masked_fill(~inputs.counts, IGNORED)
    shared = [
        ("peaked", peaked, torch.tensor([7, 50256, 0])),
        ("masked columns", masked, _spread(masked[:, :700])),
        ("3 classes", narrow, _spread(narrow)),
    ]
    yield from (_loss_case(*case) for case in shared)
    yield _loss_case("+1000, smoothing", shifted, _spread(shifted), smoothing=0.1)
    yield _loss_case("ignored labels, bf16", spoilt, with_ignored, smoothing=0.1, mean=True)
    yield from (_stats_case(*case) for case in shared)
    yield _stats_case("+1000, temperature", shifted, _spread(shifted), temperature=0.7)
    yield _stats_case("ignored labels, bf16", spoilt, with_ignored)


def _spread(x: Tensor) -> Tensor:
    """Labels from the first class to the last, so that they fall on different ranks."""
    return torch.linspace(0, x.shape[-1] - 1, x.shape[:-1].numel()).long().view(x.shape[:-1])


def _add_parser(subparsers: Any, operation: str, result: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        operation,
        help=f"check {operation} on logits and labels from files",
        description=f"Check {result}. The last dimension of the logits is the classes.",
    )
    parser.add_argument("logits", metavar="LOGITS", help=FILE_HELP)
    parser.add_argument("labels", metavar="LABELS", help="an integer class id for each row of the logits")
    parser.add_argument(
        "--ignore-index",
        metavar="I",
        type=int,
        default=IGNORED,
        help=f"the label of rows that do not count (default: {IGNORED})",
    )
    return parser


def _load(args: argparse.Namespace) -> tuple[str, Tensor, Tensor]:
    x, labels = logits.load_logits(args.logits), load_integers(args.labels)
    if labels.shape != x.shape[:-1]:
        raise UsageError(
            f"{args.labels} is {shape_text(labels.shape)}, expected {shape_text(x.shape[:-1])}: "
            f"one label for each row of {args.logits}, which is {shape_text(x.shape)}"
        )
    if args.ignore_index not in range(-(2**63), 2**63):
        raise UsageError(f"--ignore-index is {args.ignore_index}, expected a 64-bit integer")
    x, labels = torch.atleast_2d(x), torch.atleast_1d(labels)
    outside = ((labels < 0) | (labels >= x.shape[-1])) & (labels != args.ignore_index)
    expected = f"expected 0 to {x.shape[-1] - 1}, or {args.ignore_index} (--ignore-index)"
    reject_where(outside, labels, args.labels, expected)
    if (labels == args.ignore_index).all():
        raise UsageError(
            f"{args.labels}: nothing to compare, since every label is {args.ignore_index} (--ignore-index)"
        )
    return f"{args.logits}, {args.labels}", x, labels


def _one_hot(x: Tensor, labels: Tensor) -> Tensor:
    return labels[..., None] == torch.arange(x.shape[-1])


def _loss_case(
    name: str,
    x: Tensor,
    labels: Tensor,
    smoothing: float = 0.0,
    ignored: int = IGNORED,
    *,
    mean: bool = False,
) -> Case:
    options: dict[str, Any] = {"label_smoothing": smoothing, "ignore_index": ignored}

    def sharded(sharding: vc.Sharding, x: Tensor, labels: Tensor) -> Tensor:
        return vc.cross_entropy(x, labels, reduction="mean" if mean else "none", sharding=sharding, **options)

    def per_row(x: Tensor) -> Tensor:
        return F.cross_entropy(x.movedim(-1, 1), labels, reduction="none", **options)[..., None]

    def sizes(upstream: Tensor, x: Tensor) -> list[Tensor]:
        return [upstream * (x.softmax(-1) + (1 - smoothing) * _one_hot(x, labels) + smoothing / x.shape[-1])]

    counts = labels != ignored
    return logits.row_case(
        "cross_entropy", name, (x,), labels, counts, sharded=sharded, per_row=per_row, sizes=sizes, mean=mean
    )


def _stats_case(
    name: str, x: Tensor, labels: Tensor, temperature: float = 1.0, ignored: int = IGNORED
) -> Case:
    def sharded(sharding: vc.Sharding, x: Tensor, labels: Tensor) -> Tensor:
        stats = vc.token_stats(x, labels, temperature=temperature, ignore_index=ignored, sharding=sharding)
        return torch.stack(stats, -1)

    def per_row(x: Tensor) -> Tensor:
        log_p = x.log_softmax(-1)
        logprob = log_p.where(_one_hot(x, labels), 0).sum(-1)
        entropy = -(log_p.exp() * log_ratio(log_p)).sum(-1)
        return torch.stack([logprob, entropy, logsumexp.reference(x, -1)], -1)

    def sizes(upstream: Tensor, x: Tensor) -> list[Tensor]:
        of_logprob, of_entropy, of_logsumexp = upstream.split(1, -1)
        log_p, entropy = x.log_softmax(-1), per_row(x)[..., 1:2]
        weight = of_logprob + of_entropy * (1 + log_ratio(log_p).abs() + entropy) + of_logsumexp
        return [log_p.exp() * weight + of_logprob * _one_hot(x, labels)]

    return logits.row_case(
        "token_stats",
        name,
        (x,),
        labels,
        labels != ignored,
        sharded=sharded,
        per_row=per_row,
        sizes=sizes,
        temperature=temperature,
    )
