"""The rows of `vcollect bench --sweep`: one amount of data in many shapes, to find those that run slowly."""

from collections.abc import Iterator

import torch

from vcollect._catalog import CrossEntropy, KLDivWithLogits, LogSumExp
from vcollect._cli.bench.rows import Mode, Row

LOWEST_SHARE = 0.75
"""A row under this share of its limit is reported as a cliff."""

INPUTS = {"cuda": (2**30, torch.bfloat16), "cpu": (2**26, torch.float32)}
"""The bytes of each input, and its dtype."""

WIDTHS = (8, 9, 32, 65, 128, 255, 1024, 4097, 16384, 50257, 2**18, 2**20 - 1, 2**20)
LEADING_SIZES = (2, 3, 8, 33, 128, 512)
VOCABULARIES = (32000, 50257)
SEQUENCES = 4


def sweep_rows(device_type: str) -> tuple[Row, ...]:
    size, dtype = INPUTS[device_type]
    elements = size // dtype.itemsize
    return (*_widths(elements, dtype), *_leading_sizes(elements, dtype), *_views(elements, dtype))


def _widths(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    shapes = {width: (elements // width, width) for width in WIDTHS}
    for width, shape in shapes.items():
        yield Row(f"logsumexp/width-{width}", LogSumExp(1), shape, dtype, is_narrow=True)
    for width, shape in shapes.items():
        yield Row(
            f"cross_entropy/width-{width}",
            CrossEntropy(),
            shape,
            dtype,
            "copy",
            Mode.BACKWARD,
            is_narrow=True,
        )


def _leading_sizes(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    for size in LEADING_SIZES:
        even = elements // size // 64 * 64
        for name, columns in ((f"{size}", even), (f"{size}-odd", even + 1)):
            yield Row(
                f"logsumexp/leading-{name}", LogSumExp(0), (size, columns), dtype, "copy", is_narrow=True
            )


def _views(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    """`logits[:, :-1]` of [sequences, tokens, classes], as in next-token prediction."""
    for classes in VOCABULARIES:
        shape = (SEQUENCES, elements // SEQUENCES // classes, classes)
        yield Row(f"logsumexp/view-{classes}", LogSumExp(2), shape, dtype, is_view=True)
        for loss in (CrossEntropy(), KLDivWithLogits()):
            yield Row(f"{loss.name}/view-{classes}", loss, shape, dtype, "copy", Mode.BACKWARD, is_view=True)
