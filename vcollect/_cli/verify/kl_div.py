"""The cases of `vcollect verify` for `kl_div`."""

import argparse
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._cli.errors import UsageError
from vcollect._cli.verify.checks import ATOL, MASKED, RTOL, UNDERFLOW, Case, Dims, Split
from vcollect._cli.verify.files import FILE_HELP, load_floats, reject_where, require_same_shape


def add_parsers(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "kl_div",
        help="check kl_div on two tensors of probabilities from files",
        description="Check KL(Q || P) = F.kl_div(P.log(), Q, reduction='batchmean'). The first dimension is "
        "the batch and the last the classes. A tensor with one dimension is one distribution.",
    )
    parser.add_argument("input", metavar="P", help=f"the input's probabilities: {FILE_HELP}")
    parser.add_argument("target", metavar="Q", help="the target's probabilities, of the same shape")
    parser.add_argument("--log-input", action="store_true", help="P holds log-probabilities")
    parser.add_argument("--log-target", action="store_true", help="Q holds log-probabilities")
    parser.set_defaults(from_files=_from_files)


def _from_files(args: argparse.Namespace) -> Case:
    p = _load_distribution(args.input, args.log_input, "--log-input")
    q = _load_distribution(args.target, args.log_target, "--log-target")
    require_same_shape(args.input, p, args.target, q)
    if (q.double() <= MASKED if args.log_target else q == 0).all():
        raise UsageError(f"{args.target}: nothing to compare, since every probability of the target is 0")
    p, q = torch.atleast_2d(p, q)
    return _case(f"{args.input}, {args.target}", p, q, log_input=args.log_input, log_target=args.log_target)


def examples(ranks: int) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)
    a, b = torch.randn(2, 128, 4096, generator=generator)
    yield _case("random", a.softmax(-1), b.softmax(-1))
    # On random input the KL is close to 1, as are several wrong formulas. These two are far from it.
    yield _case("peaked", (6 * a).softmax(-1), (6 * b).softmax(-1))
    yield _case("nearly equal", a.softmax(-1), (a + 0.05 * b).softmax(-1))
    a, b = 2 * torch.randn(2, 5, 1021, generator=generator)
    yield _case("odd sizes", a.softmax(-1), b.softmax(-1))
    a[:, 700:] = b[:, 500:] = -math.inf
    yield _case("zeros", a.softmax(-1), b.softmax(-1))
    yield _case("logs with -inf", a.log_softmax(-1), b.log_softmax(-1), log_input=True, log_target=True)


def _load_distribution(path: str, is_log: bool, flag: str) -> Tensor:
    x = load_floats(path)
    if is_log:
        reject_where(x.float().exp().isinf(), x, path, "expected log-probabilities")
    else:
        reject_where(x < 0, x, path, f"expected probabilities (for log-probabilities, pass {flag})")
        reject_where(x.isinf(), x, path, "expected probabilities")
    return x


def _case(name: str, p: Tensor, q: Tensor, *, log_input: bool = False, log_target: bool = False) -> Case:
    batch = len(p)

    def sharded(split: Split, p: Tensor, q: Tensor) -> Tensor:
        return vc.kl_div(p, q, log_input=log_input, log_target=log_target, sharding=split.sharding)

    def reference(p: Tensor, q: Tensor) -> Tensor:
        # Where the target is 0 torch gives NaN, and vcollect 0. Two probabilities of 1 give 0 in both.
        zero = q <= MASKED if log_target else q == 0
        log_p = p.masked_fill(zero, 0) if log_input else p.masked_fill(zero, 1).log()
        q = q.masked_fill(zero, 0 if log_target else 1)
        if log_target:  # exp(q) must not underflow: times the infinite log of p = 0, that would be NaN
            q = q + (q.clamp(min=-700) - q).detach()
        return F.kl_div(log_p, q, reduction="batchmean", log_target=log_target)

    def gradient_sizes(
        inputs: Sequence[Tensor], gradients: Sequence[Tensor], upstream: Tensor
    ) -> list[Tensor]:
        # The target's gradient is log q - log p + 1, times q for a log target. It can cancel to nothing.
        one = upstream / batch * (inputs[1].exp() if log_target else 1)
        of_input = gradients[0].abs()
        if log_target and not log_input:  # the input's is -exp(q) / p, which magnifies an underflow of exp(q)
            of_input += (UNDERFLOW / RTOL / inputs[0]).nan_to_num(posinf=0)
        return [of_input, gradients[1].abs() + one]

    # Rounding grows with the rows summed. A row that is not normalised counts as many rows as its mass.
    rows = (q.double().exp() if log_target else q.double()).sum(-1).clamp(min=1).sum().item()
    dims = Dims(rows=0, columns=-1)
    return Case(
        "kl_div", name, (p, q), (dims, dims), Dims(), sharded, reference, ATOL * rows / batch, gradient_sizes
    )
