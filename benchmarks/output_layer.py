"""Times the output layer with its loss: vcollect, plain torch and other libraries, beside the bare products.

python benchmarks/output_layer.py --json results.json   # every row
python benchmarks/output_layer.py mean '*/small' --peers liger
python benchmarks/output_layer.py --sweep --growth

Only the kernels of the other libraries are imported, so they need few of their dependencies:

pip install transformers && pip install --no-deps liger-kernel unsloth_zoo verl trl cut-cross-entropy
"""

import argparse
import dataclasses
import fnmatch
import json
import sys
from pathlib import Path
from typing import Any

import torch
from layer_bench import rows, scaling
from layer_bench.contenders import Contender, Fused
from layer_bench.inputs import Size
from layer_bench.peers import PEERS

ON_A_CPU = Size(tokens=40, hidden=32, classes=131)


def positive(text: str) -> int:
    if (number := int(text)) < 1:
        raise argparse.ArgumentTypeError(f"{text} is not positive")
    return number


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"rows: {' '.join(row.name for row in rows.ROWS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("rows", nargs="*", help="names, their parts before the slash, or patterns")
    add("--sweep", action="store_true", help="compare with not fusing over many shapes; rows run if named")
    add("--growth", action="store_true", help="measure memory at ten times the tokens; rows run if named")
    for dimension in Size._fields:
        add(f"--{dimension}", type=positive, help="replaces that of every shape")
    add("--chunk-size", type=positive, help="run vcollect at this chunk_size alone")
    add("--rounds", type=positive, default=5)
    add("--peers", nargs="+", choices=[*PEERS, "none"], default=list(PEERS), help="by default, all")
    add("--no-errors", action="store_true", help="do not compare the gradients with float64")
    add("--warm", action="store_true", help="only compile: call the peers once, or with none, vcollect")
    add("--json", type=Path, metavar="FILE", help="write the results here, after each row")
    add(
        "--device", choices=["cuda", "cpu"], default="cuda", help="cpu only checks the script, at a tiny size"
    )
    args = parser.parse_args()
    if args.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch sees no GPU")
    for pattern in args.rows:
        if not any(matches(row, pattern) for row in rows.ROWS):
            parser.error(f"no row matches {pattern!r}; --help lists them")
    patterns = args.rows or ([] if args.sweep or args.growth else ["*"])
    args.rows = [row for row in rows.ROWS if any(matches(row, pattern) for pattern in patterns)]
    args.peers = [name for name in PEERS if name in args.peers]
    return args


def matches(row: rows.Row, pattern: str) -> bool:
    return fnmatch.fnmatchcase(row.name, pattern) or row.name.partition("/")[0] == pattern


def resized(size: Size, args: argparse.Namespace) -> Size:
    given = {name: value for name in Size._fields if (value := getattr(args, name))}
    return (ON_A_CPU if args.device == "cpu" else size)._replace(**given)


def load_peers(names: list[str], results: dict[str, Any]) -> list[Contender]:
    """Those that import, at each of their settings. The results get each one's version or failure."""
    contenders: list[Contender] = []
    for peer in (PEERS[name] for name in names):
        try:
            peer.load()
            results["peers"][peer.library] = {"version": peer.version()}
        except Exception as error:
            results["peers"][peer.library] = {"failure": rows.reason_of(error)}
            print(f"{peer.library} is missing: {rows.reason_of(error)}", flush=True)
        else:
            contenders += [peer(**settings) for settings in peer.choices]
    return contenders


def main() -> int:
    args = parse_arguments()
    device = torch.device(args.device)
    device_name = torch.cuda.get_device_name() if device.type == "cuda" else "CPU"
    results: dict[str, Any] = {"device": args.device, "device_name": device_name, "torch": torch.__version__}
    results |= {"rounds": args.rounds, "peers": {}, "rows": [], "sweep": [], "growth": []}

    def record(part: str, result: dict[str, Any], *lines: str) -> None:
        print(*lines, sep="\n", flush=True)
        results[part].append(result)
        if args.json:
            args.json.write_text(json.dumps(results), encoding="utf-8")
        torch.cuda.empty_cache()  # blocks of one shape would fragment the memory for the next

    print(f"{device_name}, torch {torch.__version__}, bf16. Shapes are tokens×hidden×classes.", flush=True)
    if args.rows:
        peers = load_peers(args.peers, results)
        references = None if args.no_errors or args.warm else rows.References()
        print("ms, multiple of the products, peak MiB, error of the hidden and weight gradients", flush=True)
        for row in args.rows:
            row = dataclasses.replace(row, size=resized(row.size, args))
            contenders = row.contenders(peers, args.chunk_size)
            if args.warm:
                contenders = [c for c in contenders if (c in peers if args.peers else isinstance(c, Fused))]
            result = rows.run_row(row, contenders, device, 0 if args.warm else args.rounds, references)
            record("rows", result, *rows.lines_of(result))
        del references

    fused = Fused(chunk_size=args.chunk_size)
    if args.sweep:
        print(scaling.SWEEP_HEADING, flush=True)
        for size in dict.fromkeys(resized(size, args) for size in scaling.POINTS):
            try:
                point = scaling.run_point(size, fused, device, args.rounds)
            except Exception as error:
                point = {"size": size, "failure": rows.reason_of(error)}
            record("sweep", point, scaling.line_of_point(point))
        print(f"T: over {scaling.SLOWER} times the time of not fusing. M: more memory.", flush=True)
    if args.growth:
        print(scaling.GROWTH_HEADING, flush=True)
        for growth in scaling.run_growth(resized(rows.LARGE, args), fused, device):
            record("growth", growth, scaling.line_of_growth(growth))

    everyone = [result for row in results["rows"] for result in row["contenders"].values()]
    ours = [result for result in everyone if result["library"] == Fused.library] + results["sweep"]
    return int(any("failure" in result for result in ours))


if __name__ == "__main__":
    sys.exit(main())
