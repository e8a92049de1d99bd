"""Draws a short trace in Chrome's format, as docs/trace.svg shows one.

python benchmarks/draw_trace.py TRACE.json PICTURE.svg
"""

import json
import sys
from pathlib import Path

STEP, TRACK, MARGIN = 62, 34, 56
COLOURS = {"all_gather": "#cfe2f3", "all_reduce": "#fce5cd", "reduce_scatter": "#d9ead3"}


def draw(events: list[dict]) -> str:
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    rows = {tid: TRACK * row + 4 for row, tid in enumerate(tracks)}
    shapes = [f'<text x="{MARGIN / 2}" y="{rows[tid] + 19}">{name}</text>' for tid, name in tracks.items()]
    calls = [event for event in events if event["ph"] == "X"]
    for call in calls:
        x, y = MARGIN + STEP * call["ts"] // call["dur"], rows[call["tid"]]
        name = call["name"].removesuffix("_single")
        colour = COLOURS.get(name, "#eeeeee")
        shapes.append(f'<rect x="{x}" y="{y}" width="{STEP - 2}" height="{TRACK - 4}" fill="{colour}"/>')
        for offset, line in (
            (12, name.replace("_", "-")),
            (25, f"{call['args']['bytes sent'] / 2**20:.0f} MiB"),
        ):
            shapes.append(f'<text x="{x + STEP // 2 - 1}" y="{y + offset}" font-size="9">{line}</text>')
    width = MARGIN + STEP * (1 + max(call["ts"] // call["dur"] for call in calls))
    frame = f'width="{width}" height="{TRACK * len(tracks) + 4}"'
    style = 'font-family="sans-serif" font-size="12" text-anchor="middle"'
    start = f'<svg xmlns="http://www.w3.org/2000/svg" {frame} {style}>\n<rect {frame} fill="white"/>'
    return "\n".join([start, *shapes, "</svg>\n"])


if __name__ == "__main__":
    trace, picture = map(Path, sys.argv[1:])
    picture.write_text(draw(json.loads(trace.read_text())["traceEvents"]))
