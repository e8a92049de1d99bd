"""`vcollect bench`: time the operations beside eager torch, torch.compile and the hardware's ceilings."""

import argparse
import dataclasses
import fnmatch
import platform
from collections.abc import Sequence
from typing import Any

import torch

import vcollect as vc
from vcollect._cli.bench.measure import Rate, Result, Timing, measure_ceiling, measure_row
from vcollect._cli.bench.rows import ROWS, Row
from vcollect._cli.errors import UsageError
from vcollect._cli.options import parse_device, require_device
from vcollect._cli.output import dtype_text, print_json, print_table, progress, shape_text


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "bench",
        help="time the operations beside eager torch, torch.compile and the memory ceilings",
        description="Time each operation on one device, on random data, beside eager torch and "
        "torch.compile. A row's limit is the time that its bytes take at the rate measured in the same run. "
        "Each result is checked against eager torch first. Progress goes to stderr.",
        epilog="Exit code: 0, or 1 if a vcollect call fails or gives a wrong result, or 2 for bad usage.",
    )
    parser.add_argument(
        "rows",
        nargs="*",
        metavar="ROW",
        help="a row (kl_div/probs), an operation (logsumexp) or a pattern ('*bf16') (default: every row)",
    )
    parser.add_argument("--list", action="store_true", help="list the device's rows and time nothing")
    parser.add_argument("--device", help="cpu, cuda or cuda:INDEX (default: cuda if there is a GPU)")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow")
    parser.add_argument("--json", action="store_true", help="print JSON instead of a table")
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    device = parse_device(args.device)
    rows = _select(ROWS[device.type], args.rows)
    if args.list:
        _print_rows(rows, as_json=args.json)
        return 0
    require_device(device)
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)

    ceilings: dict[str, Rate] = {}
    results = []
    for number, row in enumerate(rows, 1):
        if row.ceiling and row.ceiling not in ceilings:
            progress(f"measuring the {row.ceiling} ceiling")
            ceilings[row.ceiling] = measure_ceiling(row.ceiling, device)
        progress(f"[{number}/{len(rows)}] {row.name}")
        torch.cuda.empty_cache()  # blocks cut up for the last row's sizes may not fit this one's
        rate = ceilings[row.ceiling] if row.ceiling else None
        results.append(measure_row(row, device, rate, with_compile=not args.no_compile))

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
        print(
            "vcollect {vcollect}, torch {torch}, {device} ({device_name}), {threads} threads".format(
                **setting
            )
        )
        for name, rate in ceilings.items():
            print(f"{name} ceiling: {rate.error or _number(rate.bytes_per_second, '{:.1f} GB/s', 1e9)}")
        _print_results(results, with_compile=not args.no_compile, with_memory=device.type == "cuda")
    return int(any(result.status in ("wrong", "failed") for result in results))


def _select(rows: Sequence[Row], patterns: Sequence[str]) -> list[Row]:
    def matches(row: Row, pattern: str) -> bool:
        return fnmatch.fnmatchcase(row.name, pattern) or row.name.startswith(f"{pattern}/")

    for pattern in patterns:
        if not any(matches(row, pattern) for row in rows):
            names = ", ".join(row.name for row in rows)
            raise UsageError(f"no row matches {pattern!r}; this device's rows are {names}")
    return [row for row in rows if not patterns or any(matches(row, pattern) for pattern in patterns)]


def _print_rows(rows: Sequence[Row], *, as_json: bool) -> None:
    keys = ["name", "shape", "dtype", "ceiling"]
    entries = [(row.name, row.shape, dtype_text(row.dtype), row.ceiling) for row in rows]
    if as_json:
        print_json({"rows": [dict(zip(keys, entry, strict=True)) for entry in entries]})
    else:
        print_table(keys, [[name, shape_text(shape), dtype, by or "-"] for name, shape, dtype, by in entries])


def _print_results(results: Sequence[Result], *, with_compile: bool, with_memory: bool) -> None:
    timed = ["vcollect", "eager", "compile"] if with_compile else ["vcollect", "eager"]
    weighed = timed if with_memory else []
    header = ["row", "shape", "dtype", "backend", *(f"{name} us" for name in timed)]
    header += ["of limit", "vs eager", "vs best", *(f"{name} MiB" for name in weighed)]
    header += ["scratch"] if with_memory else []
    lines, notes = [], []
    for result in results:
        timings = {name: result.timings.get(name, Timing()) for name in timed}
        times = ["failed" if entry.error else _number(entry.time_us, "{:.1f}") for entry in timings.values()]
        if result.error:
            times[0] = result.status.replace("_", " ")
            notes.append(f"{result.name}: {result.error}")
        notes += [f"{result.name}, {name}: {entry.error}" for name, entry in timings.items() if entry.error]
        lines.append(
            [
                *(result.name, shape_text(result.shape), result.dtype, result.backend or "-", *times),
                _number(result.share_of_limit, "{:.0%}"),
                _number(result.speedup_over_eager, "{:.2f}x"),
                _number(result.speedup_over_best_peer, "{:.2f}x"),
                *(_number(timings[name].peak_extra_bytes, "{:.1f}", 2**20) for name in weighed),
                *([_number(result.scratch_share_of_input, "{:.2%}")] if with_memory else []),
            ]
        )
    print()
    print_table(header, lines, numeric=range(4, len(header)))
    if notes:
        print("", *notes, sep="\n")


def _number(value: float | None, template: str, unit: float = 1) -> str:
    return "-" if value is None else template.format(value / unit)
