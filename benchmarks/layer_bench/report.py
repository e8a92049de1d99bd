"""From the JSON of output_layer.py to the manual's tables, and to the points of the README's chart."""

from collections.abc import Iterator
from typing import Any

Json = dict[str, Any]
Points = list[tuple[float, float]]  # peak MiB, and the multiple of the products' time

OURS = "vcollect"
NOT_PEERS = ("products", OURS, "not fused", "torch")
DEFAULT, FP32_SUMS, BF16_SUMS = "vcollect, default", "vcollect by chunk_size", "vcollect, bf16 sums"
PANELS = {
    "Cross-entropy": ("mean/large", "bf16-sums/large"),
    "Cross-entropy, small model": ("mean/small",),
    "60% of the tokens ignored": ("ignored/large",),
    "Log-probability and entropy": ("per-token/large",),
}


def merged(runs: list[Json]) -> Json:
    """The results of several runs on one kind of card. A later result replaces an earlier one."""
    if any(run["device"] != "cuda" for run in runs):
        raise ValueError("they are not from a GPU")
    if len({(run["device_name"], run["torch"]) for run in runs}) > 1:
        raise ValueError("they are from different cards, or releases of torch")
    results = runs[-1] | {"peers": {name: peer for run in runs for name, peer in run["peers"].items()}}
    for part, key in (("rows", "name"), ("sweep", "size"), ("growth", "name")):
        results[part] = list({str(each[key]): each for run in runs for each in run[part]}.values())
    ours = [result for row in results["rows"] for result in of_library(row, OURS)] + results["sweep"]
    if failures := [result["failure"] for result in ours if "failure" in result]:
        raise ValueError(f"vcollect failed with {failures[0]}")
    return results


def of_library(row: Json, library: str) -> list[Json]:
    """Its results in the row, the default settings first."""
    return [result for result in row["contenders"].values() if result["library"] == library]


def shape_of(result: Json) -> str:
    return "×".join(map(str, result["size"]))


def table(head: list[str], body: list[list[str]]) -> list[str]:
    lines = [f"| {' | '.join(cells)} |" for cells in (head, *body)]
    return [lines[0], "|---" * len(head) + "|", *lines[1:], ""] if body else []


def figures(result: Json) -> str:
    if "failure" in result:
        return "failed"
    errors = "/".join(f"{1e3 * error:.1f}" for error in result["errors"])
    return f"{result['ratio']:.2f}×, {result['peak_mib']:.0f} MiB" + (f", {errors}‰" if errors else "")


def settings_of(result: Json) -> str:
    return ", ".join(f"`{name}={value}`" for name, value in result["settings"].items())


def best_peer(row: Json, key: str, better: str) -> str:
    """The peer with the least `key`, marked if it beats vcollect at its default settings."""
    peers = [each for each in row["contenders"].values() if each["library"] not in NOT_PEERS and key in each]
    if not peers:
        return ""
    best = min(peers, key=lambda result: result[key])
    mark = f"**{better}:** " if best[key] < of_library(row, OURS)[0][key] else ""
    return f"{mark}{best['library']} {settings_of(best)}".strip() + f": {figures(best)}"


def cells_of(row: Json) -> list[str]:
    products = f"{row['products']} in {row['contenders']['products']['ms']:.1f} ms"
    plain = "".join(map(figures, of_library(row, "torch")))
    peers = best_peer(row, "ms", "Faster"), best_peer(row, "peak_mib", "Smaller")
    return [f"`{row['name']}`", shape_of(row), products, figures(of_library(row, OURS)[0]), plain, *peers]


def absences(results: Json) -> Iterator[str]:
    """A line of a list for each reason that a contender has no figure."""
    for name, peer in results["peers"].items():
        if "failure" in peer:
            yield f"- {name} did not import: `{peer['failure']}`"
    failed: dict[tuple[str, str], dict[str, None]] = {}
    for row in results["rows"]:
        for result in row["contenders"].values():
            if "failure" in result:
                failed.setdefault((result["library"], result["failure"]), {})[f"`{row['name']}`"] = None
    for (library, failure), names in failed.items():
        yield f"- {library} failed in {', '.join(names)}: `{failure}`"


def against_not_fused(result: Json) -> list[str]:
    peaks = f"{result['fused']['peak_mib']:.0f} against {result['not_fused']['peak_mib']:.0f}"
    return [f"{result['ratio']:.2f}×", peaks]


def section_of(results: Json) -> str:
    """The page's text."""
    rows = results["rows"]
    versions = [f"{name} {peer['version']}" for name, peer in results["peers"].items() if "version" in peer]
    lines = [
        f"{', '.join([results['device_name'], 'torch ' + results['torch'], *versions])}.",
        "Shapes are tokens×hidden×classes, in bf16. A cell has the time as a multiple of the bare products,",
        "the peak beyond the inputs, and the error of the hidden and weight gradients against float64.",
        "Bold marks a peer that beats vcollect at its default `chunk_size`.",
        "",
    ]
    head = ["Row", "Shape", "Products", "vcollect", "Unfused torch", "Fastest peer", "Smallest peer"]
    lines += table(head, [cells_of(row) for row in rows])
    if notes := list(absences(results)):
        lines += [*notes, ""]
    lines += table(
        ["Row", "Other settings", "vcollect"],
        [
            [f"`{r['name']}`", settings_of(each), figures(each)]
            for r in rows
            for each in of_library(r, OURS)[1:]
        ],
    )
    lines += table(
        ["Shape", "Mean: time over not fusing", "MiB", "Per token: time over not fusing", "MiB"],
        [
            [shape_of(point), *against_not_fused(point["mean"]), *against_not_fused(point["per-token"])]
            for point in results["sweep"]
        ],
    )
    lines += table(
        ["Work", "Shape", "MiB beyond inputs and gradients", "At ten times the tokens", "Bytes a token"],
        [
            [
                each["name"],
                shape_of(each),
                *(f"{x:.0f}" for x in (*each["extra_mib"], each["bytes_per_token"])),
            ]
            for each in results["growth"]
        ],
    )
    return "\n".join([*lines, ""])


def panels_of(results: Json) -> dict[str, dict[str, Points]]:
    """For each title, the points of each library in the order of their memory."""
    panels = {}
    for title, names in PANELS.items():
        rows = [row for row in results["rows"] if row["name"] in names]
        lines: dict[str, Points] = {}
        for row in rows:
            for result in row["contenders"].values():
                for label in labels_of(result) if "ms" in result else ():
                    lines.setdefault(label, []).append((result["peak_mib"], result["ratio"]))
        if rows:
            panels[f"{title}: {shape_of(rows[0])}"] = {label: sorted(each) for label, each in lines.items()}
    if not panels:
        raise ValueError(f"the chart needs one of {', '.join(names[0] for names in PANELS.values())}")
    return panels


def labels_of(result: Json) -> list[str]:
    """The lines of the chart that a result lies on."""
    if result["library"] != OURS:
        return [] if result["library"] == "products" else [result["library"]]
    if "accum_dtype" in result["settings"]:
        return [BF16_SUMS]
    return [FP32_SUMS] if result["settings"] else [DEFAULT, FP32_SUMS]
