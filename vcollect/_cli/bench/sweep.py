"""The rows of `vcollect bench --sweep`: one amount of data in many shapes, to find those that run slowly."""

from collections.abc import Iterator

import torch

from vcollect._cli.bench import work
from vcollect._cli.bench.rows import Row

LOWEST_SHARE = 0.75
"""A row under this share of its limit is reported as a cliff."""

INPUTS = {"cuda": (2**30, torch.bfloat16), "cpu": (2**26, torch.float32)}
"""The bytes of each input, and its dtype."""

WIDTHS = (8, 9, 32, 65, 128, 255, 1024, 4097, 16384, 50257, 2**18, 2**20 - 1, 2**20)
LEADING_SIZES = (2, 3, 8, 33, 128, 512)
VOCABULARIES = (32000, 50257)
SEQUENCES = 4

BYTES_BESIDE_A_ROW = 2 * (8 + 8)
"""The least that a cross-entropy moves in its two passes beside the logits: a label, a maximum and a sum."""


def sweep_rows(device_type: str) -> tuple[Row, ...]:
    size, dtype = INPUTS[device_type]
    elements = size // dtype.itemsize
    return (*_widths(elements, dtype), *_leading_sizes(elements, dtype), *_views(elements, dtype))


def _widths(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    shapes = {width: (elements // width, width) for width in WIDTHS}
    for width, shape in shapes.items():
        yield Row(f"logsumexp/width-{width}", work.logsumexp(1), shape, dtype, passes=1 + 1 / width)
    for width, shape in shapes.items():
        passes = 3 + BYTES_BESIDE_A_ROW / (width * dtype.itemsize)
        yield Row(f"cross_entropy/width-{width}", work.CROSS_ENTROPY, shape, dtype, passes, "copy")


def _leading_sizes(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    for size in LEADING_SIZES:
        even = elements // size // 64 * 64
        for name, columns in ((f"{size}", even), (f"{size}-odd", even + 1)):
            shape, passes = (size, columns), 1 + 1 / size
            yield Row(f"logsumexp/leading-{name}", work.logsumexp(0), shape, dtype, passes, "copy")


def _views(elements: int, dtype: torch.dtype) -> Iterator[Row]:
    """`logits[:, :-1]` of [sequences, tokens, classes], as in next-token prediction."""
    for classes in VOCABULARIES:
        shape = (SEQUENCES, elements // SEQUENCES // classes, classes)
        yield Row(f"logsumexp/view-{classes}", work.logsumexp(2), shape, dtype, is_view=True)
        yield Row(f"cross_entropy/view-{classes}", work.CROSS_ENTROPY, shape, dtype, 3, "copy", is_view=True)
        yield Row(
            f"kl_div_with_logits/view-{classes}", work.KL_OF_LOGITS, shape, dtype, 5, "copy", is_view=True
        )
