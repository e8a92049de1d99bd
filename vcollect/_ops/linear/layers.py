"""Checks a `LinearLogits`, and settles what follows from it alone: its dtypes, transform and chunks."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from vcollect import _backend as backend
from vcollect._ops import arguments
from vcollect._ops.linear.logits import LinearLogits, Logits
from vcollect._ops.linear.rows import rows_of
from vcollect._ops.products import TILE, linear
from vcollect._ranks.sharding import Placement

_CHUNK_BYTES = {"cpu": 128 << 20}
_GPU_CHUNK_BYTES = 608 << 20  # of logits and hidden states
_MOST_ROWS = 8192
# The product of so many rows takes longer than the pass over the accumulator that runs beside it.
_ENOUGH_TO_HIDE = 2048
_USUAL_VOCAB_SIZE = 131072


class Dtypes(NamedTuple):
    products: torch.dtype | None
    """That of the operands, which under autocast is not the tensors' own. None for logits that exist."""
    logits: torch.dtype


def prefix_of(name: str) -> str:
    """What comes before "hidden", "weight" and "bias" in a message about the argument `name`."""
    return "teacher_" if name == "teacher" else ""


def autocast_dtype(hidden: object) -> torch.dtype | None:
    """What `F.linear` would cast its inputs to, unless they are float64."""
    if not isinstance(hidden, torch.Tensor) or hidden.device.type == "meta":
        return None
    kind = hidden.device.type
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def check_layer(name: str, layer: LinearLogits) -> Dtypes:
    """`name` is that of the argument."""
    dtype = _check_tensors(prefix_of(name), layer)
    check_options(layer, [dtype])
    return Dtypes(dtype, dtype if layer.round_logits else backend.state_dtype(dtype))


def check_options(layer: LinearLogits, products: Sequence[torch.dtype] = arguments.FLOAT_DTYPES) -> None:
    """`products` are the dtypes that the products may have."""
    for option in ("round_logits", "skip_ignored", "reduce_hidden_grad"):
        arguments.flag(option, getattr(layer, option))
    for option, value in (("scale", layer.scale), ("softcap", 1 if layer.softcap is None else layer.softcap)):
        arguments.number(option, value, "a positive number, from 1e-15 to 1e15", lambda x: 1e-15 <= x <= 1e15)
    if layer.accum_dtype is not torch.float32 and layer.accum_dtype not in products:
        own = f"{products[0]} as the products have" if len(products) == 1 else "the dtype of the products"
        raise ValueError(f"accum_dtype is {layer.accum_dtype}; expected torch.float32, or {own}")
    if layer.chunk_size is not None and arguments.integer("chunk_size", layer.chunk_size) < 1:
        raise ValueError(f"chunk_size is {layer.chunk_size}; expected at least 1")


def _check_tensors(prefix: str, layer: LinearLogits) -> torch.dtype:
    """Returns the dtype of the products."""
    hidden, weight, bias = layer.hidden, layer.weight, layer.bias
    named = {f"{prefix}hidden": hidden, f"{prefix}weight": weight}
    if bias is not None:
        named[f"{prefix}bias"] = bias
    for name, x in named.items():
        arguments.floating(name, x)
        arguments.same_device(name, x, f"{prefix}hidden", hidden)
    if (
        hidden.ndim == 0
        or weight.ndim != 2
        or hidden.shape[-1] != weight.shape[1]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = ", ".join(f"{name} has shape {tuple(x.shape)}" for name, x in named.items())
        raise ValueError(f"{shapes}; expected [..., H] and [classes, H], and [classes] for a bias")
    autocast = autocast_dtype(hidden)
    dtypes = [x.dtype if autocast is None or x.dtype is torch.float64 else autocast for x in named.values()]
    if dtypes.count(dtypes[0]) != len(dtypes):
        found = ", ".join(f"{name} has dtype {x.dtype}" for name, x in named.items())
        raise TypeError(f"{found}; expected one dtype, as F.linear does")
    return dtypes[0]


def transform_params(logits: Sequence[Logits]) -> dict[str, float]:
    """The parameters of `Softcap` in kernels/transforms.h, or none if it would change no logit."""
    params, is_needed = {}, False
    for index, place in enumerate(("first", "second")):
        scale, softcap = 1.0, 0.0
        if index < len(logits) and isinstance(layer := logits[index], LinearLogits):
            scale, softcap = (
                arguments.constant(float(layer.scale)),
                arguments.constant(float(layer.softcap or 0)),
            )
        params[f"{place}_softcap"], params[f"{place}_factor"] = softcap, scale / (softcap or 1)
        is_needed = is_needed or scale != 1 or softcap != 0
    return params if is_needed else {}


class Sizes(NamedTuple):
    """As in `ChunkPlan`."""

    chunk: int
    whole: int
    usual_width: int


def sizes(
    layers: Sequence[tuple[LinearLogits, Dtypes]],
    placement: Placement,
    is_trained: bool = False,
    has_formula: bool = False,
) -> Sizes:
    """The student's layer comes first. `is_trained` says whether its weight gets a gradient."""
    weight, ranks = layers[0][0].weight, placement.vocab_ranks
    # Ranks that split the vocabulary have to make the same chunks, so their own weights must play no part.
    width = weight.shape[0] if ranks == 1 else math.ceil((placement.vocab_size or _USUAL_VOCAB_SIZE) / ranks)
    has_own_accumulator = is_trained and ranks == 1
    for layer, _ in layers:
        if layer.chunk_size is not None:
            return Sizes(int(layer.chunk_size), int(layer.chunk_size) if has_own_accumulator else 0, width)
    of_logits = of_hidden = 0
    for layer, (products, logits) in layers:
        assert products is not None
        # The gradient of wide logits is rounded into a buffer of its own.
        of_logits += width * (products.itemsize + (0 if logits is products else logits.itemsize))
        of_hidden += layer.weight.shape[1] * products.itemsize
    of_logits, budget = max(of_logits, 1), _CHUNK_BYTES.get(weight.device.type, _GPU_CHUNK_BYTES)
    rows, of_weight = budget // (of_logits + of_hidden), weight.numel() * weight.element_size()
    if weight.is_cuda and has_own_accumulator:
        # Each chunk costs a pass over the accumulator, so beside a large one the chunks are large too.
        classes, depth = [int(arguments.constant(size)) for size in weight.shape]
        is_hidden = backend.accumulate.suits(classes, depth, layers[0][1].products, weight.device)
        enough = _ENOUGH_TO_HIDE * (2 if has_formula else 1)  # whose small kernels each chunk launches again
        rows = max(rows, min(of_weight // of_logits, enough if is_hidden else _MOST_ROWS))
    rows = min(rows, _MOST_ROWS)
    rows = rows // (2 * TILE) * (2 * TILE) or rows // TILE * TILE or max(rows, 1)
    saved_bytes = weight.numel() * layers[0][0].accum_dtype.itemsize - of_weight + 2 * rows * of_hidden
    return Sizes(rows, rows + max(saved_bytes, 0) // of_logits if has_own_accumulator else 0, width)


def dense_chunks(layer: LinearLogits, placement: Placement) -> Iterator[torch.Tensor]:
    """The finished logits, as [rows, classes], with no gradient. No rows make one empty chunk."""
    dtypes, params = check_layer("logits", layer), transform_params([layer])
    weight = layer.weight.detach().to(dtypes.products)
    bias = None if layer.bias is None else layer.bias.detach().to(dtypes.products)
    count, size = math.prod(layer.hidden.shape[:-1]), sizes([(layer, dtypes)], placement).chunk
    for start in range(0, max(count, 1), size):
        hidden = rows_of(layer.hidden.detach(), slice(start, min(start + size, count))).to(dtypes.products)
        logits = linear(hidden, weight, bias, dtypes.logits)
        if params:
            request = backend.Map(
                "scale.forward", (1,), (wide := backend.state_dtype(logits.dtype),), "softcap"
            )
            (logits,) = backend.run(request, (logits,), {**params, "factor": logits.new_ones((), dtype=wide)})
        yield logits
