"""`vcollect verify`: run the operations sharded, and compare them with float64 on one device."""

import argparse
import dataclasses
import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist

import vcollect as vc
from vcollect import _catalog
from vcollect._catalog.operation import Case
from vcollect._cli.errors import Failure, UsageError, needing_memory, report
from vcollect._cli.options import add_device, parse_device, positive_int, require_device
from vcollect._cli.output import print_json, print_table, shape_text
from vcollect._cli.ranks import launched_world_size, real_ranks
from vcollect._cli.verify import own_tensors
from vcollect._cli.verify.checks import (
    Outcome,
    Reference,
    applies,
    check,
    compute_reference,
    gather,
    make_splits,
)

DEFAULT_RANKS = 4


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "verify",
        help="check sharded values and gradients against float64 on one device",
        description="Run the operations split by rows, by columns and by both, and compare every rank's "
        "value and gradient with float64 torch on the whole tensor. The ranks are virtual, or real under "
        "'torchrun --nproc-per-node N -m vcollect verify' (NCCL on GPUs, otherwise gloo).",
        epilog="Exit code: 0 if all match, 1 for a mismatch or a lack of memory, 2 for bad usage or a "
        "bad file.",
    )
    parser.set_defaults(run=run, from_files=None, ranks=None, device=None, json=False)
    _add_options(parser)
    operations = parser.add_subparsers(
        title="your own tensors (default: built-in inputs for every operation)", metavar="[OPERATION]"
    )
    own_tensors.add_parsers(operations)
    for operation_parser in operations.choices.values():
        _add_options(operation_parser)


def _add_options(parser: argparse.ArgumentParser) -> None:
    # With defaults of its own, the operation's parser would overwrite options given before the operation.
    group = parser.add_argument_group("ranks and output", argument_default=argparse.SUPPRESS)
    group.add_argument(
        "--ranks",
        metavar="N",
        type=positive_int,
        help=f"the number of virtual ranks (default: {DEFAULT_RANKS})",
    )
    add_device(group)
    group.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace) -> int:
    device = parse_device(args.device)
    require_device(device)
    world_size = launched_world_size()
    with needing_memory("start the ranks"):
        if world_size is None:
            return _run_virtual(args, device, args.ranks or DEFAULT_RANKS)
        # All printing happens inside: torchrun kills the other ranks as soon as one exits with an error.
        with real_ranks(device.type) as rank_device:
            return _run_real(args, rank_device, world_size)


def _run_virtual(args: argparse.Namespace, device: torch.device, ranks: int) -> int:
    work = _prepare(args, device, ranks)
    outcomes = vc.virtual.run(lambda: _check_all(work, device), ranks)[0]
    _print(outcomes, ranks, "virtual", device, as_json=args.json)
    return _exit_code(outcomes)


def _run_real(args: argparse.Namespace, device: torch.device, ranks: int) -> int:
    work, error, code = [], "", 0
    try:
        if args.ranks not in (None, ranks):
            raise UsageError(f"--ranks is {args.ranks}, but torchrun started {ranks}: leave --ranks out")
        if parse_device(args.device).index is not None:
            raise UsageError(
                f"--device is {args.device}, but under torchrun each rank picks its GPU: use cuda"
            )
        work = _prepare(args, device, ranks)
    except (UsageError, Failure) as caught:
        error, code = str(caught), 2 if isinstance(caught, UsageError) else 1
    # A file may be missing on one node only, and the ranks that have it must not wait for the others.
    codes = gather(torch.tensor([code]), device).flatten().tolist()
    if any(codes):
        if dist.get_rank() == codes.index(max(codes)):
            report(args.command, error if all(codes) else f"on rank {dist.get_rank()}: {error}")
        return int(max(codes))
    outcomes = _check_all(work, device)
    if dist.get_rank() == 0:
        _print(outcomes, ranks, str(dist.get_backend()), device, as_json=args.json)
    return _exit_code(outcomes)


def _prepare(args: argparse.Namespace, device: torch.device, ranks: int) -> list[tuple[Case, Reference]]:
    with needing_memory("compute the float64 reference"):
        if args.from_files:
            cases = [args.from_files(args)]
        else:
            usable = [each for each in _catalog.OPERATIONS if device.type == "cuda" or not each.from_host]
            cases = [case for operation in usable for case in operation.examples(ranks)]
        return [(case, compute_reference(case)) for case in cases]


def _check_all(work: Iterable[tuple[Case, Reference]], device: torch.device) -> list[Outcome]:
    splits, outcomes = make_splits(), []
    for case, reference in work:
        with needing_memory(f"check {case.operation.name} ({case.name}) on rank {dist.get_rank()}"):
            outcomes += [check(case, reference, split, device) for split in splits if applies(split, case)]
    return outcomes


def _exit_code(outcomes: list[Outcome]) -> int:
    return 0 if all(outcome.ok for outcome in outcomes) else 1


def _print(
    outcomes: list[Outcome], ranks: int, transport: str, device: torch.device, *, as_json: bool
) -> None:
    failures = sum(not outcome.ok for outcome in outcomes)
    if as_json:
        setting = {"vcollect": vc.__version__, "torch": str(torch.__version__), "device": str(device)}
        checks = [dataclasses.asdict(outcome) for outcome in outcomes]
        print_json({"ok": not failures, **setting, "ranks": ranks, "transport": transport, "checks": checks})
        return
    print(f"vcollect {vc.__version__}, torch {torch.__version__}, {device}, {transport} ranks: {ranks}\n")
    header = ["operation", "input", "shape", "split", "backend"]
    header += ["value", "value error", "gradient error", "of tolerance", "result"]
    # The splits of one input share a line, unless they fail.
    alike = itertools.groupby(outcomes, lambda one: (one.operation, one.input, one.ok or one.split))
    print_table(header, [_line(list(group)) for _, group in alike], numeric=range(5, 9))
    print(f"\n{len(outcomes) - failures} of {len(outcomes)} checks match float64 on one device.")


def _line(outcomes: list[Outcome]) -> list[str]:
    """One input, at its worst over these splits."""
    outcome = max(outcomes, key=lambda one: one.share_of_tolerance)
    splits = ",".join(one.split for one in outcomes)
    return [
        *(outcome.operation, outcome.input, shape_text(outcome.shape), splits, outcome.backend),
        "-" if outcome.value is None else f"{outcome.value:.6g}",
        f"{max(one.value_error for one in outcomes):.1e}",
        f"{max(one.gradient_error for one in outcomes):.1e}",
        f"{outcome.share_of_tolerance:.3g}"
        if outcome.share_of_tolerance > 1
        else f"{outcome.share_of_tolerance:.2f}",
        "ok" if outcome.ok else f"MISMATCH on rank {', '.join(map(str, outcome.failed_ranks))}",
    ]
