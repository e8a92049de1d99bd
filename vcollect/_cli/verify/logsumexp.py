"""The cases of `vcollect verify` for `logsumexp` and `all_logsumexp`."""

import argparse
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._cli.errors import UsageError
from vcollect._cli.output import shape_text
from vcollect._cli.verify.checks import Case, Dims, Split
from vcollect._cli.verify.files import FILE_HELP, load_floats


def add_parsers(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "logsumexp",
        help="check logsumexp on a tensor from a file",
        description="Check torch.logsumexp(X, D). The columns are dimension D, the rows the first other one.",
    )
    parser.add_argument("input", metavar="X", help=FILE_HELP)
    parser.add_argument("--dim", metavar="D", type=int, required=True, help="the dimension to reduce")
    parser.set_defaults(from_files=_from_files)


def _from_files(args: argparse.Namespace) -> Case:
    x = load_floats(args.input)
    if not -x.ndim <= args.dim < x.ndim:
        raise UsageError(
            f"--dim is {args.dim}, expected {-x.ndim} to {x.ndim - 1}: {args.input} is {shape_text(x.shape)}"
        )
    return _case(args.input, x, args.dim % x.ndim)


def examples(ranks: int) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)

    def randn(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator)

    yield _case("random", randn(4, 10, 32), 0)
    # A plain exp overflows here, and a maximum that is added back too early costs the gradient its digits.
    yield _case("peaked", 10 * randn(4, 10, 32) + 1000, 0)
    yield _case("close to 1e8", 4 * randn(4, 10, 32) + 1e8, 0)
    yield _case("odd sizes", 3 * randn(5, 7, 33), 0)
    yield _case("long rows", 3 * randn(3, 50257), 1)
    yield _case("inf and NaN", _with_special_values(randn(4, 10, 32)), 0)
    yield _slice_per_rank("random", randn(ranks, 10, 32))
    yield _slice_per_rank("inf and NaN", _with_special_values(randn(ranks, 10, 32)))
    yield _slice_per_rank("large", 3 * randn(ranks, 257, 1031))


def _with_special_values(x: Tensor) -> Tensor:
    """Spoil four of the rows. The others show whether the damage stays where it belongs."""
    x[:, 0] = -math.inf
    x[:-1, 1] = -math.inf
    x[-1, 2] = math.inf
    x[-1, 3] = math.nan
    return x


def _case(name: str, x: Tensor, dim: int) -> Case:
    # A 16-bit result would round away the errors that we look for.
    dtype = torch.promote_types(x.dtype, torch.float32)
    has_rows = x.ndim > 1
    return Case(
        operation="logsumexp",
        name=name,
        inputs=(x,),
        dims=(Dims(rows=int(dim == 0) if has_rows else None, columns=dim),),
        result_dims=Dims(rows=0 if has_rows else None),
        sharded=lambda split, shard: vc.logsumexp(shard, dim, group=split.columns, dtype=dtype),
        reference=lambda whole: reference(whole, dim),
    )


def _slice_per_rank(name: str, x: Tensor) -> Case:
    def sharded(split: Split, shard: Tensor) -> Tensor:
        return vc.all_logsumexp(shard.squeeze(0), split.columns)

    return Case("all_logsumexp", name, (x,), (Dims(columns=0),), Dims(), sharded, lambda x: reference(x, 0))


def reference(x: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp`, but a row of -inf has gradient 0, not NaN."""
    peak = x.detach().amax(dim, keepdim=True)
    empty = peak == -math.inf
    # Torch's gradient, exp(x - result), is wrong even in float64 for a row masked with -1e30.
    shift = peak.nan_to_num(0, 0, 0)
    result = (x - shift).masked_fill(empty, 0).logsumexp(dim, keepdim=True) + shift
    return result.masked_fill(empty, -math.inf).squeeze(dim)
