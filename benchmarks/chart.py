"""Draws the README's chart from the GPU table of docs/benchmarks.md. New results replace that table first.

python benchmarks/peers.py --json > results.json && python benchmarks/chart.py results.json
"""

import argparse
import json
import re
from pathlib import Path
from typing import Any

import matplotlib as mpl
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

DOCS = Path(__file__).resolve().parents[1] / "docs"
SECTION = re.compile(r"(?<=<!-- chart.py: start -->\n).*?(?=<!-- chart.py: end -->)", re.DOTALL)
DTYPES = {"float32": "fp32", "bfloat16": "bf16"}
CEILINGS = {"read": "to read", "copy": "to copy", "host_to_device": "from the host"}
PEER_COLOURS = ("#9aa0a6", "#e69f00", "#009e73", "#56b4e9", "#cc79a7", "#d55e00")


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
    for peer, colour, marker in zip(peers, PEER_COLOURS, "oDs^vP", strict=False):
        found = {row: each[peer] for row, each in shares.items() if peer in each}
        axes.scatter(list(found.values()), list(found), c=colour, marker=marker, ec="#333333", label=peer)
    axes.axvline(1, color="#333333", linewidth=0.8, linestyle="--")
    axes.set(xlim=(0, furthest + 0.11), ylim=(len(shares) - 0.4, -0.6))
    axes.set_xlabel(f"Share of the memory's limit ({title})")
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=4, frameon=False)
    # With no random ids and no date, the same figures give the same file.
    with mpl.rc_context({"svg.hashsalt": "vcollect", "svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="?", type=Path, help="the JSON of `vcollect bench` or peers.py")
    args = parser.parse_args()
    page = DOCS / "benchmarks.md"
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
