"""The cases of `vcollect verify` for `kl_div_with_logits` and `jsd_with_logits`."""

import argparse
import math
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._cli.verify import logits
from vcollect._cli.verify.checks import MASKED, Case
from vcollect._cli.verify.files import FILE_HELP, reject_where, require_same_shape
from vcollect._cli.verify.logits import log_ratio

KL, JSD = "kl_div_with_logits", "jsd_with_logits"


def add_parsers(subparsers: Any) -> None:
    kl = _add_parser(subparsers, KL, "KL(teacher || student)")
    kl.add_argument("--reverse", action="store_true", help="check KL(student || teacher)")
    kl.set_defaults(from_files=lambda args: _from_files(KL, args, float(args.reverse)))
    jsd = _add_parser(subparsers, JSD, "the Jensen-Shannon divergence")
    logits.add_fraction(jsd, "--beta", 0.5, "the teacher's weight in the mixture")
    jsd.set_defaults(from_files=lambda args: _from_files(JSD, args, args.beta))


def examples(ranks: int) -> Iterator[Case]:
    inputs = logits.make_inputs()
    for operation, usual, other, label in [(KL, 0.0, 1.0, "reverse"), (JSD, 0.5, 0.1, "beta 0.1")]:
        case, other_case = partial(_case, operation, usual), partial(_case, operation, other)
        yield case("peaked", *inputs.peaked)
        yield case("+1000, temperature", *inputs.shifted, temperature=0.7)
        yield case("masked columns", *inputs.masked)
        yield case("masked rows, bf16", *inputs.spoilt.bfloat16(), mask=inputs.counts, mean=True)
        yield other_case(f"{label}, masked columns", *inputs.masked.flip(0), temperature=2.0)
        yield other_case(f"{label}, 3 classes", *inputs.narrow, mean=True)


def _add_parser(subparsers: Any, operation: str, formula: str) -> argparse.ArgumentParser:
    parser: argparse.ArgumentParser = subparsers.add_parser(
        operation,
        help=f"check {operation} on two tensors of logits from files",
        description=f"Check the mean over rows of {formula}. The last dimension is the classes.",
    )
    parser.add_argument("student", metavar="STUDENT", help=f"the student's logits: {FILE_HELP}")
    parser.add_argument("teacher", metavar="TEACHER", help="the teacher's logits, of the same shape")
    logits.add_temperature(parser)
    return parser


def _from_files(operation: str, args: argparse.Namespace, beta: float) -> Case:
    student, teacher = logits.load_logits(args.student), logits.load_logits(args.teacher)
    require_same_shape(args.student, student, args.teacher, teacher)
    if beta in (0, 1):
        weighting, other, path = (
            (student, teacher, args.teacher) if beta else (teacher, student, args.student)
        )
        cause = "where the other file has a logit: the divergence is infinite, and has no gradient to check"
        reject_where(other.isinf() & (weighting.double() > MASKED), other, path, cause)
    student, teacher = torch.atleast_2d(student, teacher)
    name = f"{args.student}, {args.teacher}"
    return _case(operation, beta, name, student, teacher, temperature=args.temperature, mean=True)


def _kl(log_p: Tensor, log_q: Tensor) -> Tensor:
    return (log_p.exp() * log_ratio(log_p, log_q)).sum(-1, keepdim=True)


def _case(
    operation: str,
    beta: float,
    name: str,
    student: Tensor,
    teacher: Tensor,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    mean: bool = False,
) -> Case:
    """Forward and reverse KL are the two ends of JSD's range: `beta` is 0 or 1 for them."""
    option = {"reverse": beta == 1} if operation == KL else {"beta": beta}
    counts = torch.ones(student.shape[:-1], dtype=torch.bool) if mask is None else mask

    def sharded(sharding: vc.Sharding, s: Tensor, t: Tensor, rows: Tensor) -> Tensor:
        options = {"temperature": temperature, "reduction": "mean" if mean else "none", **option}
        return getattr(vc, operation)(s, t, mask=None if mask is None else rows, sharding=sharding, **options)

    def per_row(s: Tensor, t: Tensor) -> Tensor:
        s, t = s.log_softmax(-1), t.log_softmax(-1)
        if beta in (0, 1):
            return _kl(s, t) if beta else _kl(t, s)
        s, t = s.clamp(min=MASKED), t.clamp(min=MASKED)  # logaddexp of two -inf has gradient NaN
        mixture = torch.logaddexp(t + math.log(beta), s + math.log1p(-beta))
        return beta * _kl(t, mixture) + (1 - beta) * _kl(s, mixture)

    def sizes(upstream: Tensor, s: Tensor, t: Tensor) -> list[Tensor]:
        divergence, s, t = per_row(s, t), s.log_softmax(-1), t.log_softmax(-1)
        size = upstream * (s.exp() + t.exp())
        # A side that weights a sum has a gradient like p·(log ratio - divergence). The other's is p - q.
        return [
            size * (1 + log_ratio(own, other).abs().nan_to_num(posinf=0) + divergence) if weights else size
            for own, other, weights in [(s, t, beta > 0), (t, s, beta < 1)]
        ]

    return logits.row_case(
        operation,
        name,
        (student, teacher),
        counts,
        counts,
        sharded=sharded,
        per_row=per_row,
        sizes=sizes,
        temperature=temperature,
        mean=mean,
    )
