"""What `vcollect bench` prints."""

from collections.abc import Mapping, Sequence

from vcollect._cli.bench.measure import Rate, Result, Timing
from vcollect._cli.bench.rows import Row
from vcollect._cli.bench.sweep import LOWEST_SHARE
from vcollect._cli.output import dtype_text, print_json, print_table, shape_text


def print_rows(rows: Sequence[Row], *, as_json: bool) -> None:
    keys = ["name", "shape", "dtype", "ceiling"]
    entries = [(row.name, row.shape, dtype_text(row.dtype), row.ceiling) for row in rows]
    if as_json:
        print_json({"rows": [dict(zip(keys, entry, strict=True)) for entry in entries]})
    else:
        print_table(keys, [[name, shape_text(shape), dtype, by or "-"] for name, shape, dtype, by in entries])


def print_setting(setting: Mapping[str, object], ceilings: Mapping[str, Rate]) -> None:
    print("vcollect {vcollect}, torch {torch}, {device} ({device_name}), {threads} threads".format(**setting))
    for name, rate in ceilings.items():
        print(f"{name} ceiling: {rate.error or _number(rate.bytes_per_second, '{:.1f} GB/s', 1e9)}")


def print_results(results: Sequence[Result], peers: Sequence[str], *, with_memory: bool) -> None:
    timed = ["vcollect", *peers]
    weighed = timed if with_memory else []
    header = ["row", "shape", "dtype", "backend", *(f"{name} us" for name in timed)]
    header += ["of limit", "vs eager", "vs best", *(f"{name} MiB" for name in weighed)]
    header += ["scratch"] if with_memory else []
    lines, notes = [], []
    for result in results:
        timings = {name: result.timings.get(name, Timing()) for name in timed}
        times = [_time_text(entry) for entry in timings.values()]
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


def print_cliffs(results: Sequence[Result]) -> None:
    """Names the rows that are far from their limit, and those that a peer beats."""
    kinds = {
        f"Under {LOWEST_SHARE:.0%} of the limit": ([r.share_of_limit for r in results], LOWEST_SHARE),
        "Behind a peer": ([r.speedup_over_best_peer for r in results], 1),
    }
    print()
    for title, (figures, lowest) in kinds.items():
        measured = {r.name: figure for r, figure in zip(results, figures, strict=True) if figure is not None}
        slow = [name for name, figure in measured.items() if figure < lowest]
        print(f"{title}: {len(slow)} of {len(measured)} rows measured", *slow, sep="\n  ")


def _time_text(entry: Timing) -> str:
    if entry.error:
        return "missing" if entry.missing else "failed"
    return _number(entry.time_us, "{:.1f}")


def _number(value: float | None, template: str, unit: float = 1) -> str:
    return "-" if value is None else template.format(value / unit)
