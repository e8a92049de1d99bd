"""Distils one language model into another, with the output layer split across ranks.

    vcollect run -n 4 examples/distill.py --check
    torchrun --nproc-per-node 4 examples/distill.py --text my.txt --steps 1000

Every rank runs both trunks on the same batch, and holds its own rows of the two output layers.
"""

import argparse
import itertools
import sys
from collections.abc import Iterator

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Model, Steps

import vcollect as vc


def batches(model: Model, args: argparse.Namespace) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
    """The tokens and the mask of the text's lines, round and round."""
    lines = itertools.cycle(args.lines)
    while True:
        yield model.encode(list(itertools.islice(lines, args.batch_size)), args.length)


def sharded_steps(student: Model, teacher: Model, args: argparse.Namespace) -> Steps:
    for tokens, mask in batches(student, args):
        logits = [model.logits(model(tokens, mask)) for model in (student, teacher)]
        options = {"temperature": args.temperature, "mask": mask, "sharding": student.sharding}
        yield {"loss": vc.kl_div_with_logits(*logits, **options)}


def plain_steps(student: Model, args: argparse.Namespace) -> Steps:
    teacher = Model(args.teacher, student.weight.device, None).requires_grad_(False)
    for tokens, mask in batches(student, args):
        log_q, log_p = (
            model.plain_logprobs(model(tokens, mask)[mask], args.temperature) for model in (student, teacher)
        )
        yield {"loss": F.kl_div(log_q, log_p, log_target=True, reduction="batchmean")}


def main(args: argparse.Namespace, device: torch.device) -> bool:
    student = Model(args.student, device, dist.group.WORLD)
    teacher = Model(args.teacher, device, dist.group.WORLD).requires_grad_(False)
    if student.classes != teacher.classes or student.tokenizer.get_vocab() != teacher.tokenizer.get_vocab():
        sys.exit(f"{args.student} and {args.teacher} have different vocabularies")
    losses = common.train(student, sharded_steps(student, teacher, args), args)
    common.print_trend("loss", losses)
    if not args.check:
        return True
    return common.check_training(student, losses, lambda model: plain_steps(model, args), args)


if __name__ == "__main__":
    parser = common.make_parser(__doc__)
    add = parser.add_argument
    add("--student", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    add("--teacher", default="openai-community/gpt2", help="the same, with the same vocabulary")
    add("--length", type=common.count, default=128, help="the most tokens to take from a line")
    add("--temperature", type=common.positive, default=1.0)
    common.launch(main, parser)
