"""Offline distillation: stores a teacher's top k in a file, then trains a student from that file.

    vcollect run -n 2 examples/distill_topk.py store train --file topk.safetensors --check
    torchrun --nproc-per-node 8 examples/distill_topk.py store --file topk.safetensors --text my.txt
    torchrun --nproc-per-node 4 examples/distill_topk.py train --file topk.safetensors --steps 1000

Each stage splits its model's output layer across its ranks, and their numbers may differ. Training needs
neither the teacher nor the text. The file is ordinary safetensors, which any program may write:

    input_ids       [lines, length]     integers   the tokens
    attention_mask  [lines, length]     bool       False or 0 for padding
    topk_ids        [lines, length, k]  integers   the teacher's likeliest tokens after each position
    topk_logprobs   [lines, length, k]  floats     their natural log-probabilities, among all classes

If its metadata has a "vocab_sha256", a student with another vocabulary is refused. `store` holds all that it
writes in memory, which is 8·k bytes for each position.
"""

import argparse
import hashlib
import itertools
import json
import os
import sys
from collections.abc import Iterator
from pathlib import Path

import common
import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from common import Model, Steps

import vcollect as vc

NAMES = ("input_ids", "attention_mask", "topk_ids", "topk_logprobs")
LOGPROB_TOLERANCE = 1e-4
Tensors = dict[str, torch.Tensor]


def vocab_sha256(model: Model) -> str:
    return hashlib.sha256(json.dumps(model.tokenizer.get_vocab(), sort_keys=True).encode()).hexdigest()


def batches(tensors: Tensors, size: int, device: torch.device) -> Iterator[list[torch.Tensor]]:
    """One pass over the lines. A batch has the tensors in the order of NAMES, cut to its longest line."""
    for start in range(0, len(tensors["input_ids"]), size):
        batch = [tensors[name][start : start + size] for name in NAMES]
        length = batch[1].any(0).nonzero().max() + 1
        yield [x[:, :length].to(device) for x in batch]


@torch.no_grad()
def store(args: argparse.Namespace, device: torch.device) -> bool:
    if args.file.exists() and not (args.overwrite and args.file.is_file()):
        sys.exit(f"{args.file} exists: name another file, or replace a file with --overwrite")
    if not (args.file.parent.is_dir() and os.access(args.file.parent, os.W_OK)):
        sys.exit(f"cannot write {args.file}: {args.file.parent} is not a folder that can be written to")
    teacher = Model(args.teacher, device, dist.group.WORLD)
    if args.top_k > teacher.classes:
        sys.exit(f"--top-k is {args.top_k}, but {args.teacher} has {teacher.classes} classes")

    tokens, mask = (x.cpu() for x in teacher.encode(args.lines, args.length))
    ids, logprobs = (torch.zeros(*mask.shape, args.top_k, dtype=x) for x in (torch.int32, torch.float32))
    for start in common.progress(range(0, len(tokens), args.batch_size), "teacher"):
        lines = slice(start, start + args.batch_size)
        hidden = teacher(tokens[lines].to(device), mask[lines].to(device))[mask[lines]]
        top = vc.topk(teacher.logits(hidden), args.top_k, log_probs=True, sharding=teacher.sharding)
        logprobs[lines][mask[lines]], ids[lines][mask[lines]] = top[0].cpu(), top[1].int().cpu()

    matches = True
    if dist.get_rank() == 0:
        tensors = dict(zip(NAMES, (tokens, mask, ids, logprobs), strict=True))
        write(args.file, tensors, {"teacher": args.teacher, "vocab_sha256": vocab_sha256(teacher)})
        mass = logprobs[mask].exp().sum(-1).mean()
        print(
            f"{args.file} has {mask.sum()} tokens, whose top {args.top_k} hold {mass:.1%} of the probability"
        )
        matches = not args.check or check_file(args, device)
    dist.barrier()  # the next stage reads the file
    return matches


def write(file: Path, tensors: Tensors, metadata: dict[str, str]) -> None:
    """Replaces `file` only once the new one is complete."""
    partial = file.with_name(f"{file.name}.{os.getpid()}.partial")
    try:
        safetensors.torch.save_file(tensors, partial, metadata)
        partial.replace(file)
    except (OSError, safetensors.SafetensorError) as error:
        sys.exit(f"cannot write {file}: {error}")
    finally:
        partial.unlink(missing_ok=True)


def check_file(args: argparse.Namespace, device: torch.device) -> bool:
    """Compares the file with the teacher in plain PyTorch. Near a tie either id is right."""
    teacher, errors = Model(args.teacher, device, None), []
    tensors = read(args.file, teacher)
    total = -(-len(tensors["input_ids"]) // args.batch_size)
    for tokens, mask, ids, logprobs in common.progress(
        batches(tensors, args.batch_size, device), "one device", total
    ):
        expected = teacher.plain_logprobs(teacher(tokens, mask)[mask])
        largest, at_ids = expected.topk(args.top_k).values, expected.gather(1, ids[mask].long())
        errors.append((torch.stack([largest, at_ids]) - logprobs[mask]).abs().max())
    error = torch.stack(errors).max().item()
    return common.verdict(("largest difference of a log-probability", error, LOGPROB_TOLERANCE))


def read(file: Path, student: Model) -> Tensors:
    """The file's tensors. Exits with the reason if they cannot train this student."""
    try:
        with safetensors.safe_open(file, "pt") as opened:
            metadata, names = opened.metadata() or {}, opened.keys()
            tensors = {name: opened.get_tensor(name) for name in NAMES if name in names}
    except (OSError, safetensors.SafetensorError) as error:
        sys.exit(f"cannot read {file} as safetensors: {error}")
    if metadata.get("vocab_sha256") not in (None, vocab_sha256(student)):
        sys.exit(
            f"{file} is from {metadata.get('teacher', 'a teacher')}, whose vocabulary is not {student.name}'s"
        )
    if fault := fault_of_layout(tensors) or fault_of_values(tensors, student.classes):
        sys.exit(f"{file} cannot train {student.name}: {fault}")
    mask = tensors["attention_mask"].bool()
    student.require_length(int(mask.any(0).nonzero().max()) + 1)
    return tensors | {"input_ids": tensors["input_ids"].long() * mask, "attention_mask": mask}


def fault_of_layout(tensors: Tensors) -> str | None:
    if missing := [name for name in NAMES if name not in tensors]:
        return f"it has no tensor named {' or '.join(missing)}"
    tokens, mask, ids, logprobs = (tensors[name] for name in NAMES)
    if not (ids.ndim == 3 and ids.shape == logprobs.shape and tokens.shape == mask.shape == ids.shape[:2]):
        shapes = ", ".join(f"{name} is {list(tensors[name].shape)}" for name in NAMES)
        return f"the shapes have to be [lines, length] and [lines, length, k], but {shapes}"
    if ids.numel() == 0:
        return "its tensors are empty"
    for name in ("input_ids", "topk_ids"):
        if tensors[name].dtype not in (torch.int32, torch.int64):
            return f"{name} has to be int32 or int64, not {tensors[name].dtype}"
    if logprobs.dtype not in (torch.float32, torch.float16, torch.bfloat16):
        return f"topk_logprobs has to be float32, float16 or bfloat16, not {logprobs.dtype}"
    return None


def fault_of_values(tensors: Tensors, classes: int) -> str | None:
    """Padding may hold anything."""
    mask = tensors["attention_mask"].bool()
    if (mask != tensors["attention_mask"]).any():
        return "attention_mask has values other than 0 and 1"
    if not mask[:, 0].all() or (mask[:, 1:] > mask[:, :-1]).any():
        return "each line of attention_mask has to start with its tokens, and end with any padding"
    for name in ("input_ids", "topk_ids"):
        lowest, highest = tensors[name][mask].aminmax()
        if lowest < 0 or highest >= classes:
            return f"{name} runs from {lowest} to {highest}, but the vocabulary has {classes} classes"
    if (tensors["topk_ids"][mask].sort().values.diff() == 0).any():
        return "topk_ids names a token twice at one position"
    logprobs = tensors["topk_logprobs"][mask].float()
    # The sum may pass 1 by the rounding of 16-bit values. NaN fails both comparisons.
    if not ((logprobs <= 1e-4).all() and (logprobs.logsumexp(-1) <= 0.02).all()):
        return "topk_logprobs are not log-probabilities: they hold NaN, or their exponentials sum to over 1"
    return None


def epochs(tensors: Tensors, size: int, device: torch.device) -> Iterator[list[torch.Tensor]]:
    return itertools.chain.from_iterable(batches(tensors, size, device) for _ in itertools.count())


def sharded_steps(student: Model, tensors: Tensors, batch_size: int) -> Steps:
    for tokens, mask, ids, logprobs in epochs(tensors, batch_size, student.weight.device):
        logits = student.logits(student(tokens, mask))
        yield {"loss": vc.topk_kl_div(logits, logprobs, ids, mask=mask, sharding=student.sharding)}


def plain_steps(student: Model, tensors: Tensors, batch_size: int) -> Steps:
    """KL over k + 1 classes, of which the last is all that the teacher left out."""
    for tokens, mask, ids, logprobs in epochs(tensors, batch_size, student.weight.device):
        log_q = student.plain_logprobs(student(tokens, mask)[mask]).gather(1, ids[mask].long())
        p = logprobs[mask].double().exp()
        p_rest, q_rest = (1 - p.sum(1)).clamp(min=0), 1 - log_q.exp().sum(1)
        rest = p_rest * (p_rest.clamp(min=1e-7).log() - q_rest.clamp(min=1e-7).log())
        yield {"loss": ((torch.xlogy(p, p) - p * log_q).sum(1) + rest).mean()}


def train(args: argparse.Namespace, device: torch.device) -> bool:
    if not args.file.is_file():
        sys.exit(f"there is no file {args.file}: the stage `store` writes it")
    student = Model(args.student, device, dist.group.WORLD)
    tensors = read(args.file, student)
    losses = common.train(student, sharded_steps(student, tensors, args.batch_size), args)
    common.print_trend("loss", losses)
    if not args.check:
        return True
    return common.check_training(
        student, losses, lambda model: plain_steps(model, tensors, args.batch_size), args
    )


def main(args: argparse.Namespace, device: torch.device) -> bool:
    # Only the first rank knows whether a check has failed, so all go on to the next stage either way.
    matches = [stage(args, device) for stage in (store, train) if stage.__name__ in args.stages]
    return all(matches)


if __name__ == "__main__":
    parser = common.make_parser(__doc__)
    add = parser.add_argument
    add("stages", nargs="+", choices=["store", "train"], help="either or both")
    add("--file", type=Path, required=True, help="the safetensors file that is written or read")
    add("--student", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    add("--teacher", default="openai-community/gpt2", help="the same, with the same vocabulary")
    add("--top-k", type=common.count, default=32, help="how many classes to store for each position")
    add("--length", type=common.count, default=128, help="the most tokens to take from a line")
    add("--overwrite", action="store_true", help="let `store` replace the file")
    common.launch(main, parser)
