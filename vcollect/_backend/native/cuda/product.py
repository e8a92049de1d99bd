"""Runs a loss in the epilogue of `hidden @ weight.T + bias`, by kernels/cuda/product.cuh.

It has no twin. Where `find` gives None, the caller forms the logits with torch and runs the loss's passes.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch

from vcollect._backend import driver, memory, plans
from vcollect._backend.environment import switches
from vcollect._backend.native import job, structs
from vcollect._backend.native.cuda import folded, unplanned
from vcollect._backend.native.cuda import product_tiles as tiles
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import PASSES, TYPE_NAMES, Params
from vcollect._build import Unit
from vcollect._tracing import needs_dispatcher

LOSSES = ("cross_entropy", "logit_stats")

# What is stored for each logit: `Stored` in the kernel. Only bf16 has the range for WEIGHTS.
NOTHING, LOGITS, WEIGHTS, GRADIENT = "Nothing", "Logits", "Weights", "Gradient"

_HEADER = "cuda/product.cuh"
# A row gets a state for each part of its classes. Small parts even out the blocks' work, and large ones save
# memory. The parts depend on the classes alone, and so do a row's bits.
_USUAL_PARTS, _MOST_TILES_PER_PART = 256, 4

_constant = functools.partial(structs.constant, _HEADER)


class Layer(NamedTuple):
    hidden: torch.Tensor
    """[rows, depth], from `as_operand`."""
    weight: torch.Tensor
    bias: torch.Tensor | None
    """Contiguous."""


def kernel(variant: Variant, operand: str, stored: str) -> unplanned.Kernel:
    """`variant` is the loss's, for the type of the logits."""
    if stored == GRADIENT:
        variant = variant._replace(name=f"{variant.name}.gradient")
    described = (
        f"{variant.label}-{operand}-product-{stored.lower()}",
        _HEADER,
        f"product<{operand}, k{stored}>",
    )
    return tiles.kernel(*described, "ProductArguments", variant=variant, job="ProductJob", tensor_maps=3)


def kernels(variant: Variant, operand: str, stored: str) -> list[unplanned.Kernel]:
    """All that a `Product` launches."""
    more = [kernel(variant, operand, NOTHING), *folded.kernels(variant)] if stored == WEIGHTS else []
    return [kernel(variant, operand, stored), *more]


def all_units() -> list[Unit]:
    every = [
        each.unit()
        for name, operand, stored in itertools.product(
            LOSSES, ("bf16", "f16"), (NOTHING, LOGITS, WEIGHTS, GRADIENT)
        )
        if stored != WEIGHTS or operand == "bf16"
        for logits in (operand, "f32")
        for each in kernels(Variant(name, (logits,)), operand, stored)
    ]
    return list(dict.fromkeys(every))


def find(
    name: str, transform: str | None, layer: Layer, dtype: torch.dtype, stored: str, params: Params
) -> "Product | None":
    """For the loss `name` over logits of that dtype. `layer.hidden` need not be an operand yet."""
    weight, device = layer.weight, layer.weight.device
    if name not in LOSSES or weight.dtype not in tiles.OPERAND_DTYPES or not tiles.runs_on(device):
        return None
    if (
        needs_dispatcher((*layer, *params.values()))
        or not tiles.is_operand(weight)
        or weight.shape[1] % tiles.VECTOR
    ):
        return None
    if not 0 < layer.hidden.numel() // weight.shape[1] < tiles.MOST_SIZE:
        return None
    variant = Variant(name, (TYPE_NAMES[dtype],), transform)
    tensors = tuple([each for each, x in params.items() if isinstance(x, torch.Tensor)])
    key = find, variant, weight.dtype, stored, tensors, device, switches()

    def load() -> Product | None:
        own = variant._replace(scheduled=job.is_scheduled(variant, tensors))
        loaded: list[Any] = [
            unplanned.load(x, device) for x in kernels(own, TYPE_NAMES[weight.dtype], stored)
        ]
        return Product(name, dtype, stored, loaded) if all(loaded) else None

    return plans.find_or_make(key, load)


def as_operand(hidden: torch.Tensor) -> torch.Tensor:
    """A copy, unless the kernel can read these rows as they are."""
    return (
        hidden
        if tiles.is_operand(hidden)
        else memory.readable(hidden).clone(memory_format=torch.contiguous_format)
    )


def scratch_width(columns: int) -> int:
    """The stride of stored rows."""
    return structs.round_up(columns, _constant("kPieceColumns"))


class Stored(NamedTuple):
    values: torch.Tensor
    """[rows, classes]."""
    row_data: torch.Tensor | None = None
    """With WEIGHTS, what `Folding.factors` needs."""
    out_of_range: torch.Tensor | None = None


class Product:
    """The loaded kernels for one loss and one kind of stored values."""

    def __init__(self, name: str, dtype: torch.dtype, stored: str, loaded: list[unplanned.Loaded]) -> None:
        self._fields, self._dtype, self._loaded = PASSES[name].state_fields, dtype, loaded
        self.stored = stored

    @property
    def folding(self) -> folded.Folding:
        return folded.Folding(*self._loaded[2:])

    def reduce(self, layer: Layer, params: Params) -> tuple[torch.Tensor, Stored | None]:
        """The states, as [parts, rows, fields]. WEIGHTS are not final until `repair` has run."""
        if self.stored == NOTHING:
            return self._states(self._loaded[0], layer, params), None
        values = _scratch(layer, self._dtype if self.stored == LOGITS else layer.weight.dtype)
        if self.stored == LOGITS:
            return self._states(self._loaded[0], layer, params, Stored(values)), Stored(values)
        # The largest logit of the first tile is seldom far under that of the whole row.
        anchors = self._states(
            self._loaded[1], layer._replace(weight=layer.weight[: _constant("kTileColumns")]), params
        )
        stored = Stored(values, anchors.new_empty(2, len(values)), anchors.new_zeros((), dtype=torch.int32))
        return self._states(self._loaded[0], layer, params, stored, anchors), stored

    def repair(self, layer: Layer, params: Params, stored: Stored, saved: torch.Tensor) -> None:
        """Forms the WEIGHTS again from the `saved` maxima, if any was out of range. It does not wait."""
        _launch(self._loaded[0], layer, params, None, stored, saved, is_retry=True)

    def gradient(self, layer: Layer, params: Params, room: torch.Tensor | None = None) -> torch.Tensor:
        """That of the logits, in the operands' dtype. It lies in any `room`, which is flat."""
        stored = Stored(_scratch(layer, layer.weight.dtype, room))
        _launch(self._loaded[0], layer, params, None, stored)
        return stored.values

    def _states(
        self,
        loaded: unplanned.Loaded,
        layer: Layer,
        params: Params,
        stored: Stored | None = None,
        anchors: torch.Tensor | None = None,
    ) -> torch.Tensor:
        parts = _parts(len(layer.weight))[0]
        states = layer.hidden.new_empty((parts, len(layer.hidden), self._fields), dtype=torch.float32)
        _launch(loaded, layer, params, states, stored, anchors)
        return states


def _launch(
    loaded: unplanned.Loaded,
    layer: Layer,
    params: Params,
    states: torch.Tensor | None,
    stored: Stored | None,
    anchors: torch.Tensor | None = None,
    is_retry: bool = False,
) -> None:
    hidden, weight, bias = layer
    columns, (values, row_data, out_of_range) = len(weight), stored or (None, None, None)
    blocks, shape = tiles.grid(len(hidden), columns, weight.shape[1], _parts(columns)[1], hidden.device.index)
    # Each block of a pair loads half of a tile's classes, which are as many as its rows.
    maps = [tiles.tensor_map(x, _constant("kTileRows")) for x in (hidden, weight)]
    maps.append(
        tiles.tensor_map(values, _constant("kPieceRows"))
        if values is not None and values.itemsize == 2
        else bytes(driver.TENSOR_MAP_BYTES)
    )
    of_weights = anchors, *((None, None) if row_data is None else row_data), out_of_range
    numbers = scratch_width(columns), 0 if anchors is None else anchors.shape[-1], int(is_retry), *shape
    loaded.run(blocks, (bias, states, values, *of_weights, *numbers), params, b"".join(maps))


def _parts(columns: int) -> tuple[int, int]:
    """How many, and the tiles of each."""
    count = -(-columns // _constant("kTileColumns"))
    tiles_per_part = min(-(-count // _USUAL_PARTS), _MOST_TILES_PER_PART)
    return -(-count // tiles_per_part), tiles_per_part


def _scratch(layer: Layer, dtype: torch.dtype, room: torch.Tensor | None = None) -> torch.Tensor:
    rows, columns = len(layer.hidden), len(layer.weight)
    shape = rows, scratch_width(columns)
    whole = (
        layer.hidden.new_empty(shape, dtype=dtype) if room is None else room[: rows * shape[1]].view(shape)
    )
    return whole[:, :columns]
