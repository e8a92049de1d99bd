"""`vcollect bench`: time the operations beside eager torch, torch.compile and the hardware's ceilings."""

import argparse
import dataclasses
import fnmatch
import platform
from collections.abc import Sequence
from typing import Any

import torch

import vcollect as vc
from vcollect._cli.bench import report
from vcollect._cli.bench.measure import Libraries, Rate, measure_ceiling, measure_row
from vcollect._cli.bench.rows import Row, usual_rows
from vcollect._cli.bench.sweep import sweep_rows
from vcollect._cli.errors import UsageError
from vcollect._cli.options import add_device, parse_device, use_device
from vcollect._cli.output import print_json, progress


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time the operations beside eager torch, torch.compile and the memory ceilings",
        description="Time each operation on one device, on random data, beside eager torch and "
        "torch.compile. A row's limit is the time that its bytes take at the rate measured in the same run. "
        "Each result is checked against eager torch first. Progress goes to stderr.",
        epilog="Exit code: 0, or 1 if a vcollect call fails or gives a wrong result, or 2 for bad usage.",
    )
    add_arguments(parser)
    parser.set_defaults(run=run)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="a row (kl_div/probs), an operation (logsumexp) or a pattern ('*backward') (default: every row)",
    )
    parser.add_argument(
        "--sweep",
        action="store_true",
        help="in place of the usual rows, sweep widths, leading dimensions and views, and name the slow ones",
    )
    parser.add_argument("--list", action="store_true", help="list the device's rows and time nothing")
    add_device(parser)
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")


def run(args: argparse.Namespace, libraries: Libraries | None = None) -> int:
    libraries = libraries or {}
    device = parse_device(args.device)
    rows = _select(sweep_rows(device.type) if args.sweep else usual_rows(device.type), args.rows)
    if args.list:
        report.print_rows(rows, as_json=args.json)
        return 0
    use_device(device)

    ceilings: dict[str, Rate] = {}
    results = []
    for number, row in enumerate(rows, 1):
        if row.ceiling and row.ceiling not in ceilings:
            progress(f"measuring the {row.ceiling} ceiling")
            ceilings[row.ceiling] = measure_ceiling(row.ceiling, device)
        progress(f"[{number}/{len(rows)}] {row.name}")
        torch.cuda.empty_cache()  # blocks cut up for the last row's sizes may not fit this one's
        rate = ceilings[row.ceiling] if row.ceiling else None
        results.append(measure_row(row, device, rate, with_compile=not args.no_compile, libraries=libraries))

    setting = {
        "vcollect": vc.__version__,
        "torch": str(torch.__version__),
        "device": str(device),
        "device_name": torch.cuda.get_device_name(device) if device.type == "cuda" else platform.machine(),
        "threads": torch.get_num_threads(),
    }
    if args.json:
        rates = {name: dataclasses.asdict(rate) for name, rate in ceilings.items()}
        print_json({**setting, "ceilings": rates, "rows": [dataclasses.asdict(result) for result in results]})
    else:
        peers = ["eager", *([] if args.no_compile else ["compile"]), *libraries]
        report.print_setting(setting, ceilings)
        report.print_results(results, peers, with_memory=device.type == "cuda")
        if args.sweep:
            report.print_cliffs(results)
    return int(any(result.status in ("wrong", "failed") for result in results))


def _select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatch.fnmatchcase(row.name, pattern) or row.name.startswith(f"{pattern}/")

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            names = ", ".join(row.name for row in rows)
            raise UsageError(f"no row matches {pattern!r}; this device's rows are {names}")
    return [row for row in rows if not patterns or any(matches(row, pattern) for pattern in patterns)]
