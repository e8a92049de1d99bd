"""Chooses the rows that a call works on, and cuts them into chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._backend import Layer
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.linear.rows import Rows, rows_of, run_of
from vcollect._ops.losses.plan import Call
from vcollect._ops.products import TILE, linear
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

    def rows_at(self, place: slice) -> Rows:
        """Among all rows."""
        return place if self.numbers is None else self.numbers[place]

    def spread(self, x: torch.Tensor) -> torch.Tensor:
        """From [size, ...] to the shape of all rows, with zeros in the others."""
        if self.numbers is not None:
            x = x.new_zeros(math.prod(self.shape), *x.shape[1:]).index_copy(0, self.numbers, x)
        return x if len(self.shape) == 1 else x.view((*self.shape, *x.shape[1:]))

    def join(self, parts: Sequence[torch.Tensor]) -> torch.Tensor:
        """`spread`, from a part for each chunk."""
        return self.spread(parts[0] if len(parts) == 1 else torch.cat(list(parts)))


def may_skip(plan: ChunkPlan, like: torch.Tensor) -> bool:
    """Counting the rows takes their values, which a fake tensor lacks and a CUDA graph cannot wait for."""
    if not plan.skip_ignored or like.is_meta or _tracing.is_traced(like):
        return False
    return not (like.is_cuda and torch.cuda.is_current_stream_capturing())


def with_row_index(call: Call, plan: ChunkPlan, like: torch.Tensor, params: backend.Params) -> backend.Params:
    """Adds the "row_index" of the rows that count, if the others are skipped."""
    if not may_skip(plan, like):
        return params
    index = _rows_that_count({**call.plan.params, **params}, like.ndim - 1, call.vocab)
    return params if index is None else {**params, "row_index": index}


def _rows_that_count(
    params: backend.Params, row_dims: int, vocab: ProcessGroup | None
) -> torch.Tensor | None:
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
    """Some rows by some of this rank's classes. Padding is left out."""

    place: slice
    """Among the selected rows."""
    rows: Rows
    """Among all rows."""
    columns: slice
    layers: list[Any]
    """For each of the logits its `Layer`, cut to the chunk, or for dense logits the chunk's rows of them."""

    def cut(self, columns: slice) -> "Chunk":
        """Of a chunk with all the classes, and no dense logits."""
        layers = [Layer(h, w[columns], None if b is None else b[columns]) for h, w, b in self.layers]
        return self._replace(columns=columns, layers=layers)


def layers_of(plan: ChunkPlan, inputs: Inputs, width: int) -> list[Any]:
    """For each of the logits its `Layer`, whose hidden states are still as they were given, or the tensor."""
    layers = []
    for side, (products, _) in enumerate(plan.dtypes):
        hidden, weight, bias = inputs[3 * side : 3 * side + 3]
        if products is None:
            layers.append(hidden)
        else:
            bias = None if bias is None else bias[:width].to(products).contiguous()
            layers.append(Layer(hidden, run_of(weight, slice(0, width)).to(products), bias))
    return layers


def chunk_size(plan: ChunkPlan, rows: int) -> int:
    """A small last chunk would cost as much as any other in passes over the weight and its gradient."""
    if not plan.evens_chunks or rows <= plan.chunk_size or plan.chunk_size % TILE:
        return plan.chunk_size
    count = -(-(rows - plan.chunk_size // 4) // plan.chunk_size)
    return -(-rows // (count * TILE)) * TILE


def chunks(layers: Sequence[Any], selection: Selection, size: int, width: int) -> Iterator[Chunk]:
    """`layers` are from `layers_of`. No rows make one empty chunk."""
    for start in range(0, max(selection.size, 1), size):
        place = slice(start, min(start + size, selection.size))
        rows = selection.rows_at(place)
        own = [
            x._replace(hidden=rows_of(x.hidden, rows).to(x.weight.dtype))
            if isinstance(x, Layer)
            else rows_of(x, rows)
            for x in layers
        ]
        yield Chunk(place, rows, slice(0, width), own)


def logits_of(plan: ChunkPlan, chunk: Chunk) -> list[torch.Tensor]:
    """By torch's products."""
    sides = zip(chunk.layers, plan.dtypes, strict=True)
    return [linear(*x, dtypes.logits) if isinstance(x, Layer) else x for x, dtypes in sides]


def params_of(chunk: Chunk, params: backend.Params, row_dims: int) -> dict[str, Any]:
    """The parameters, with a chunk's rows of those that have rows, and without any logits that were kept."""
    own = {name: x for name, x in params.items() if not name.startswith("logits")}
    for name, x in params.items():
        has_rows = (
            name in ("labels", "mask", "row_status") or name.endswith("saved") or name.startswith("grad_")
        )
        if has_rows and x is not None:
            own[name] = rows_of(x, chunk.rows, row_dims)
    return own
