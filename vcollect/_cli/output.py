"""Tables and JSON for stdout, progress for stderr."""

import json
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch


def print_table(header: Sequence[str], rows: Sequence[Sequence[str]], *, numeric: range = range(0)) -> None:
    """Print aligned columns. Those in `numeric` are aligned to the right."""
    lines = [header, *rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    for line in lines:
        cells = (
            cell.rjust(widths[i]) if i in numeric else cell.ljust(widths[i]) for i, cell in enumerate(line)
        )
        print("  ".join(cells).rstrip())


def print_json(report: dict[str, Any]) -> None:
    """Print strict JSON, in which a number that is not finite becomes "NaN", "Infinity" or "-Infinity"."""
    print(json.dumps(_strict(report), indent=2, allow_nan=False))


def _strict(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    return value


def progress(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def shape_text(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def dtype_text(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def error_text(error: BaseException) -> str:
    """An exception's type and the first line of its message."""
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}" if first_line else type(error).__name__
