"""Cuts a call's rows into chunks, and forms the logits of one at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.linear.rows import Rows, rows_of
from vcollect._ops.products import linear
from vcollect._ranks import collectives

Inputs = Sequence[Any]
"""Three tensors for each of the logits, as `plan.tensors_of` gives them."""


class Selection(NamedTuple):
    """The rows that are worked on."""

    shape: torch.Size
    """That of all rows."""
    numbers: torch.Tensor | None
    """None for all rows."""

    @property
    def size(self) -> int:
        return math.prod(self.shape) if self.numbers is None else self.numbers.shape[0]

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """From [size, ...] to the shape of all rows, with zeros in the others."""
        if self.numbers is not None:
            x = x.new_zeros(math.prod(self.shape), *x.shape[1:]).index_copy(0, self.numbers, x)
        return x.view((*self.shape, *x.shape[1:]))

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """`spread`, from a part for each chunk."""
        return self.spread(parts[0] if len(parts) == 1 else torch.cat(list(parts)))


def may_skip(plan: ChunkPlan, like: torch.Tensor) -> bool:
    """Counting the rows takes their values, which a fake tensor lacks and a CUDA graph cannot wait for."""
    if not plan.skip_ignored or like.is_meta or _tracing.is_traced(like):
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


def rows_that_count(params: backend.Params, row_dims: int, vocab: ProcessGroup | None) -> torch.Tensor | None:
    """Their numbers, unless there are neither labels nor a mask. It waits for the device."""
    counts = None if params.get("mask") is None else params["mask"] != 0
    if (labels := params["labels"]) is not None:
        wanted = labels != params["ignore_index"]
        wanted = wanted.any(-1) if wanted.ndim > row_dims else wanted
        counts = wanted if counts is None else counts & wanted
    if counts is None or vocab is None:
        return None if counts is None else counts.reshape(-1).nonzero()[:, 0]
    # Ranks that chose other rows would merge the states of different tokens.
    counts = counts.reshape(-1)
    places = torch.arange(1, len(counts) + 1, device=counts.device)
    summary = torch.stack([counts.sum(), (places * counts).sum(), (places * places * counts).sum()])
    first, *others = collectives.gather(summary, vocab, sizes_agree=True).tolist()
    if any(other != first for other in others):
        raise ValueError(
            "the ranks of vocab disagree on which rows count; expected the same labels and mask on all"
        )
    return (~counts).to(torch.uint8).argsort(stable=True)[: first[0]]


class Chunk(NamedTuple):
    place: slice
    """Among the selected rows."""
    rows: Rows
    """Among all rows."""
    hiddens: list[Any]
    weights: list[Any]
    logits: list[torch.Tensor]


def chunks(
    plan: ChunkPlan, inputs: Inputs, selection: Selection, kept: Sequence[Any] = (None, None)
) -> Iterator[Chunk]:
    """Each chunk's logits go when the next chunk is asked for. No rows make one empty chunk.

    `kept` has the logits that forward has formed, if there is only one chunk.
    """
    weights, biases = (
        [
            None if x is None else x.to(each.products)
            for x, each in zip(inputs[first::3], plan.dtypes, strict=True)
        ]
        for first in (1, 2)
    )
    biases = [None if bias is None else bias.contiguous() for bias in biases]
    for start in range(0, max(selection.size, 1), plan.chunk_size):
        place = slice(start, min(start + plan.chunk_size, selection.size))
        chunk = Chunk(
            place, place if selection.numbers is None else selection.numbers[place], [], weights, []
        )
        for side, (products, dtype) in enumerate(plan.dtypes):
            part = rows_of(inputs[3 * side], chunk.rows)
            chunk.hiddens.append(None if products is None else part.to(products))
            if products is not None and (part := kept[side]) is None:
                part = linear(chunk.hiddens[side], weights[side], biases[side], dtype)  # type: ignore[arg-type]
            chunk.logits.append(part)
        del part
        yield chunk
        chunk.logits.clear()
