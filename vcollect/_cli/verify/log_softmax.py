"""The cases of `vcollect verify` for `log_softmax`."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._cli.verify.checks import Case
from vcollect._cli.verify.files import FILE_HELP
from vcollect._cli.verify.logits import CLASSES, load_logits, make_inputs


def add_parsers(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "log_softmax",
        help="check log_softmax on logits from a file",
        description="Check torch.log_softmax(LOGITS, -1).",
    )
    parser.add_argument("logits", metavar="LOGITS", help=FILE_HELP)
    parser.set_defaults(
        from_files=lambda args: _case(args.logits, torch.atleast_2d(load_logits(args.logits)))
    )


def examples(ranks: int) -> Iterator[Case]:
    inputs = make_inputs()
    yield _case("peaked", inputs.peaked[0])
    yield _case("+1000", inputs.shifted[0])
    yield _case("masked columns", inputs.masked[0])
    yield _case("3 classes, bf16", inputs.narrow[0].bfloat16())


def _case(name: str, x: Tensor) -> Case:
    # A 16-bit result would round away the errors that we look for.
    dtype = torch.promote_types(x.dtype, torch.float32)

    def gradient_sizes(inputs: Sequence[Tensor], _: Sequence[Tensor], upstream: Tensor) -> list[Tensor]:
        return [upstream + inputs[0].softmax(-1) * upstream.sum(-1, keepdim=True)]

    return Case(
        operation="log_softmax",
        name=name,
        inputs=(x,),
        dims=(CLASSES,),
        result_dims=CLASSES,
        sharded=lambda split, shard: vc.log_softmax(shard, -1, group=split.columns, dtype=dtype),
        reference=lambda whole: whole.log_softmax(-1),
        gradient_sizes=gradient_sizes,
    )
