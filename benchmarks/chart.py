"""Draws the README's chart from the GPU table of docs/benchmarks.md. New results replace that table first.

python benchmarks/peers.py --json > results.json && python benchmarks/chart.py results.json

With --output-layer it writes the page's tables of the output layer, and draws their time against memory.

python benchmarks/output_layer.py '*' --sweep --growth --json layer.json
python benchmarks/chart.py --output-layer layer.json
"""

import argparse
import json
import math
import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from layer_bench import report
from matplotlib.figure import Figure
from matplotlib.ticker import FixedLocator, PercentFormatter

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTION = re.compile(r"(?<=<!-- chart.py: start -->\n).*?(?=<!-- chart.py: end -->)", re.DOTALL)
LAYER_MARKERS = "<!-- chart.py: output layer start -->\n", "<!-- chart.py: output layer end -->"
LAYER_SECTION = re.compile("(?<={}).*?(?={})".format(*LAYER_MARKERS), re.DOTALL)
DTYPES = {"float32": "fp32", "bfloat16": "bf16"}
CEILINGS = {"read": "to read", "copy": "to copy", "host_to_device": "from the host"}
PEER_COLOURS = ("#9aa0a6", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#d55e00")
PEER_MARKERS = "oDs^vP"
OUR_STYLES = {
    report.DEFAULT: {"color": "#0072b2", "marker": "*", "markersize": 13, "linestyle": "", "zorder": 3},
    report.FP32_SUMS: {"color": "#0072b2", "marker": "."},
    report.BF16_SUMS: {"color": "#0072b2", "marker": ".", "linestyle": ":"},
}
TIME_TICKS = (0.25, 0.35, 0.5, 0.7, 1, 1.2, 1.5, 2, 3, 4, 6, 8, 12, 16)


def section_of(results: dict[str, Any]) -> str:
    """The page's text for the JSON of `vcollect bench` or peers.py."""
    rows = results["rows"]
    if not results["device"].startswith("cuda") or any(row["backend"] != "cuda" for row in rows):
        raise ValueError("they are not those of the CUDA kernels")
    if failed := [row["name"] for row in rows if row["status"] != "ok"]:
        raise ValueError(f"{', '.join(failed)} did not run correctly")
    if not any(row["share_of_limit"] for row in rows):
        raise ValueError("no row has a limit")

    times = [{name: t["time_us"] for name, t in row["timings"].items() if t["time_us"]} for row in rows]
    peers = list(dict.fromkeys(name for each in times for name in each if name != "vcollect"))
    lines = [["Row", "Input", "µs", "Of the limit", *(f"Over {peer}" for peer in peers)]]
    for row, each in zip(rows, times, strict=True):
        ours, share = each["vcollect"], row["share_of_limit"]
        cells = [f"`{row['name']}`", f"{DTYPES[row['dtype']]} {'×'.join(map(str, row['shape']))}"]
        cells += [f"{ours:.0f}", f"{share:.0%}" if share else ""]
        lines.append([*cells, *(f"{each[peer] / ours:.3g}×" if peer in each else "" for peer in peers)])
    head, *body = (f"| {' | '.join(line)} |" for line in lines)
    rates = [
        f"{rate['bytes_per_second'] / 1e9:.0f} GB/s {CEILINGS[name]}"
        for name, rate in results["ceilings"].items()
        if rate["bytes_per_second"]
    ]
    setting = f"{results['device_name']}, torch {results['torch']}: {', '.join(rates)}."
    return "\n".join([setting, "", head, "|---" * len(lines[0]) + "|", *body, "", ""])


def shares_in(section: str) -> dict[str, dict[str, float]]:
    """For each row of the table that has a limit, the share of it that vcollect and each peer reach."""
    head, _, *body = (
        [cell.strip(" `") for cell in line.split("|")[1:-1]]
        for line in section.splitlines()
        if line.startswith("|")
    )
    peers = [title.removeprefix("Over ") for title in head[4:]]
    shares = {}
    for name, _, _, share, *ratios in body:
        if share:
            ours = float(share.removesuffix("%")) / 100
            theirs = {peer: ours / float(x[:-1]) for peer, x in zip(peers, ratios, strict=True) if x}
            shares[name] = {"vcollect": ours, **theirs}
    return shares


def draw(shares: dict[str, dict[str, float]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.3 + 0.27 * len(shares)), layout="constrained")
    axes = figure.subplots()
    ours = [each["vcollect"] for each in shares.values()]
    axes.barh(list(shares), ours, height=0.7, color="#c6dbef", edgecolor="#0072b2", label="vcollect")
    furthest = max(1, *(share for each in shares.values() for share in each.values()))
    for place, share in enumerate(ours):
        axes.text(furthest + 0.1, place, f"{share:.0%}", ha="right", va="center")
    peers = dict.fromkeys(name for each in shares.values() for name in each if name != "vcollect")
    for peer, colour, marker in zip(peers, PEER_COLOURS, PEER_MARKERS, strict=False):
        found = {row: each[peer] for row, each in shares.items() if peer in each}
        axes.scatter(list(found.values()), list(found), c=colour, marker=marker, ec="#333333", label=peer)
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, furthest + 0.11), ylim=(len(shares) - 0.4, -0.6))
    axes.set_xlabel(f"Share of the memory's limit ({title})")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    save(figure, path)


def draw_output_layer(results: dict[str, Any], path: Path) -> None:
    panels = report.panels_of(results)
    columns = min(2, len(panels))
    figure = Figure(figsize=(9, 0.9 + 2.9 * math.ceil(len(panels) / columns)), layout="constrained")
    libraries = dict.fromkeys(line for panel in panels.values() for line in panel if line not in OUR_STYLES)
    styles = {
        library: {"color": colour, "marker": marker, "linestyle": ""}
        for library, colour, marker in zip(libraries, PEER_COLOURS, PEER_MARKERS, strict=False)
    }
    styles |= OUR_STYLES
    legend = {}
    for place, (title, lines) in enumerate(panels.items(), 1):
        axes = figure.add_subplot(math.ceil(len(panels) / columns), columns, place)
        for label, points in lines.items():
            (legend[label],) = axes.plot(*zip(*points, strict=True), mec="#333333", mew=0.6, **styles[label])
        axes.axhline(1, color="#333333", linewidth=0.8, linestyle="--")
        axes.set_title(title, fontsize=10)
        axes.set_xscale("log", base=2)
        axes.set_yscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_major_locator(FixedLocator(TIME_TICKS))
        axes.yaxis.set_major_formatter("{x:g}×")
        axes.minorticks_off()
        axes.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(
        f"Peak MiB beyond the inputs, gradients included ({results['device_name']})", fontsize=10
    )
    figure.supylabel("Time over that of the bare matrix products", fontsize=10)
    figure.legend(legend.values(), legend.keys(), loc="outside upper center", ncols=5, frameon=False)
    save(figure, path)


def save(figure: Figure, path: Path) -> None:
    # With no random ids and no date, the same figures give the same file.
    with mpl.rc_context({"svg.hashsalt": "vcollect", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def update_output_layer(files: list[Path], page: Path) -> None:
    text = page.read_text(encoding="utf-8")
    if not LAYER_SECTION.search(text):
        raise ValueError(f"{page.name} lacks the lines {' and '.join(map(str.strip, LAYER_MARKERS))}")
    results = report.merged([json.loads(file.read_bytes()) for file in files])
    section = report.section_of(results)
    draw_output_layer(results, DOCS / "output-layer.svg")
    page.write_text(LAYER_SECTION.sub(lambda _: section, text), encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="?", type=Path, help="the JSON of `vcollect bench` or peers.py")
    parser.add_argument(
        "--output-layer",
        nargs="+",
        type=Path,
        metavar="FILE",
        help="the JSON of output_layer.py; a later file's rows replace an earlier one's",
    )
    args = parser.parse_args()
    page = DOCS / "benchmarks.md"
    if args.output_layer:
        if args.results:
            parser.error("give the results of one benchmark at a time")
        try:
            update_output_layer(args.output_layer, page)
        except (KeyError, TypeError, AttributeError):
            parser.error("these are not the results of a timed run of output_layer.py")
        except (OSError, ValueError) as error:
            parser.error(f"cannot use these results: {error}")
        return
    text = page.read_text(encoding="utf-8")
    (section,) = SECTION.findall(text)
    if args.results:
        try:
            section = section_of(json.loads(args.results.read_bytes()))
        except (KeyError, TypeError, AttributeError):
            parser.error(f"{args.results} is not the output of `vcollect bench --json`")
        except (OSError, ValueError) as error:
            parser.error(f"cannot use the results in {args.results}: {error}")
    draw(shares_in(section), section.partition(":")[0], DOCS / "speed.svg")
    page.write_text(SECTION.sub(lambda _: section, text), encoding="utf-8")


if __name__ == "__main__":
    main()
