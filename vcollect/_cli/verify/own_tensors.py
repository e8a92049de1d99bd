"""`vcollect verify OPERATION FILE...`: the arguments of each operation, and the case that they make."""

import argparse
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from vcollect._catalog import (
    CrossEntropy,
    JSDWithLogits,
    KLDiv,
    KLDivWithLogits,
    LogSoftmax,
    LogSumExp,
    TokenStats,
)
from vcollect._catalog.cross_entropy import IGNORED
from vcollect._catalog.divergences import Divergence
from vcollect._catalog.operation import MASKED, Case, Operation
from vcollect._cli.errors import UsageError
from vcollect._cli.options import number
from vcollect._cli.output import shape_text
from vcollect._cli.verify.files import FILE_HELP, load_floats, load_integers, reject_where, require_same_shape

Parser = argparse.ArgumentParser


def add_parsers(subparsers: Any) -> None:
    """Each parser sets `from_files`, which makes a case of the parsed arguments."""

    def add(name: str, inputs: str, description: str, case: Callable[[argparse.Namespace], Case]) -> Parser:
        parser: Parser = subparsers.add_parser(
            name, help=f"check {name} on {inputs}", description=description
        )
        parser.set_defaults(from_files=case)
        return parser

    def add_divergence(
        name: str, formula: str, operation: Callable[[argparse.Namespace], Divergence]
    ) -> Parser:
        description = f"Check the mean over rows of {formula}. The last dimension is the classes."
        inputs = "two tensors of logits from files"
        parser = add(name, inputs, description, lambda args: _divergence_case(operation(args), args))
        parser.add_argument("student", metavar="STUDENT", help=f"the student's logits: {FILE_HELP}")
        parser.add_argument("teacher", metavar="TEACHER", help="the teacher's logits, of the same shape")
        _add_temperature(parser)
        return parser

    def add_with_labels(
        name: str, result: str, operation: Callable[[argparse.Namespace], Operation]
    ) -> Parser:
        description = f"Check {result}. The last dimension of the logits is the classes."
        inputs = "logits and labels from files"
        parser = add(name, inputs, description, lambda args: _labels_case(operation(args), args))
        parser.add_argument("logits", metavar="LOGITS", help=FILE_HELP)
        parser.add_argument("labels", metavar="LABELS", help="an integer class id for each row of the logits")
        meaning = f"the label of rows that do not count (default: {IGNORED})"
        parser.add_argument("--ignore-index", metavar="I", type=int, default=IGNORED, help=meaning)
        return parser

    parser = add(
        "kl_div",
        "two tensors of probabilities from files",
        "Check KL(Q || P) = F.kl_div(P.log(), Q, reduction='batchmean'). The first dimension is the batch "
        "and the last the classes. A tensor with one dimension is one distribution.",
        _kl_div_case,
    )
    parser.add_argument("input", metavar="P", help=f"the input's probabilities: {FILE_HELP}")
    parser.add_argument("target", metavar="Q", help="the target's probabilities, of the same shape")
    parser.add_argument("--log-input", action="store_true", help="P holds log-probabilities")
    parser.add_argument("--log-target", action="store_true", help="Q holds log-probabilities")

    description = "Check torch.logsumexp(X, D). The columns are dimension D, the rows the first other one."
    parser = add("logsumexp", "a tensor from a file", description, _logsumexp_case)
    parser.add_argument("input", metavar="X", help=FILE_HELP)
    parser.add_argument("--dim", metavar="D", type=int, required=True, help="the dimension to reduce")

    parser = add(
        "log_softmax", "logits from a file", "Check torch.log_softmax(LOGITS, -1).", _log_softmax_case
    )
    parser.add_argument("logits", metavar="LOGITS", help=FILE_HELP)

    parser = add_divergence(
        "kl_div_with_logits",
        "KL(teacher || student)",
        lambda args: KLDivWithLogits(temperature=args.temperature, reverse=args.reverse),
    )
    parser.add_argument("--reverse", action="store_true", help="check KL(student || teacher)")

    parser = add_divergence(
        "jsd_with_logits",
        "the Jensen-Shannon divergence",
        lambda args: JSDWithLogits(temperature=args.temperature, beta=args.beta),
    )
    _add_fraction(parser, "--beta", 0.5, "the teacher's weight in the mixture")

    parser = add_with_labels(
        "cross_entropy",
        "the mean cross-entropy",
        lambda args: CrossEntropy(ignore_index=args.ignore_index, label_smoothing=args.label_smoothing),
    )
    _add_fraction(parser, "--label-smoothing", 0.0, "as in torch")

    parser = add_with_labels(
        "token_stats",
        "each row's log-probability, entropy and logsumexp",
        lambda args: TokenStats(ignore_index=args.ignore_index, temperature=args.temperature),
    )
    _add_temperature(parser)


def _add_temperature(parser: Parser) -> None:
    positive = number("a positive number", lambda x: 0 < x < math.inf)
    parser.add_argument("--temperature", metavar="T", type=positive, default=1.0, help="divides the logits")


def _add_fraction(parser: Parser, flag: str, default: float, meaning: str) -> None:
    fraction = number("a number from 0 to 1", lambda x: 0 <= x <= 1)
    parser.add_argument(
        flag, metavar="X", type=fraction, default=default, help=f"{meaning} (default: {default})"
    )


def _kl_div_case(args: argparse.Namespace) -> Case:
    p = _load_distribution(args.input, args.log_input, "--log-input")
    q = _load_distribution(args.target, args.log_target, "--log-target")
    require_same_shape(args.input, p, args.target, q)
    if (q.double() <= MASKED if args.log_target else q == 0).all():
        raise UsageError(f"{args.target}: nothing to compare, since every probability of the target is 0")
    operation = KLDiv(log_input=args.log_input, log_target=args.log_target)
    return Case(operation, f"{args.input}, {args.target}", torch.atleast_2d(p, q))


def _logsumexp_case(args: argparse.Namespace) -> Case:
    x = load_floats(args.input)
    if not -x.ndim <= args.dim < x.ndim:
        raise UsageError(
            f"--dim is {args.dim}, expected {-x.ndim} to {x.ndim - 1}: {args.input} is {shape_text(x.shape)}"
        )
    return LogSumExp.case(args.input, x, args.dim % x.ndim)


def _log_softmax_case(args: argparse.Namespace) -> Case:
    return LogSoftmax.case(args.logits, torch.atleast_2d(_load_logits(args.logits)))


def _divergence_case(operation: Divergence, args: argparse.Namespace) -> Case:
    student, teacher = _load_logits(args.student), _load_logits(args.teacher)
    require_same_shape(args.student, student, args.teacher, teacher)
    if operation.jsd_beta in (0, 1):
        weighting, other, path = (
            (student, teacher, args.teacher) if operation.jsd_beta else (teacher, student, args.student)
        )
        cause = "where the other file has a logit: the divergence is infinite, and has no gradient to check"
        reject_where(other.isinf() & (weighting.double() > MASKED), other, path, cause)
    return Case(operation, f"{args.student}, {args.teacher}", torch.atleast_2d(student, teacher))


def _labels_case(operation: Operation, args: argparse.Namespace) -> Case:
    x, labels = _load_logits(args.logits), load_integers(args.labels)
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
    return Case(operation, f"{args.logits}, {args.labels}", (x, labels))


def _load_distribution(path: str, is_log: bool, flag: str) -> Tensor:
    x = load_floats(path)
    if is_log:
        reject_where(x.float().exp().isinf(), x, path, "expected log-probabilities")
    else:
        reject_where(x < 0, x, path, f"expected probabilities (for log-probabilities, pass {flag})")
        reject_where(x.isinf(), x, path, "expected probabilities")
    return x


def _load_logits(path: str) -> Tensor:
    """Logits whose every row has a softmax. Otherwise both sides would give NaN, and agree."""
    x = load_floats(path)
    reject_where(x == math.inf, x, path, "expected logits that are finite or -inf")
    reject_where(x.isinf().all(-1, keepdim=True), x, path, "and in all of that row: expected a finite logit")
    return x
