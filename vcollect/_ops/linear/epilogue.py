"""Runs a loss's passes in the epilogue of the layer's product, where the backend has a kernel for that."""

import functools
from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import Layer, product
from vcollect._ops.linear.chunks import Chunk
from vcollect._ops.linear.plan import PER_ROW, ChunkPlan
from vcollect._ops.losses.forward import Rows, read_rows
from vcollect._ops.losses.plan import Call

# Storing weights saves a pass over the logits. It costs about six over the hidden states, and launches.
_PASSES_OVER_HIDDEN, _FEWEST_TO_FOLD = 6, 1 << 27


def find(
    call: Call, plan: ChunkPlan, layers: Sequence[Any], stored: str, params: backend.Params
) -> product.Product | None:
    """The kernels for a loss of one `Layer` and at most one id a row."""
    loss = call.plan.loss
    if len(layers) > 1 or call.plan.has_picks:
        return None
    dtype = plan.dtypes[0].logits
    return product.find(
        loss.passes[0], loss.transform, layers[0], dtype, stored, {**call.plan.params, **params}
    )


def to_store(call: Call, plan: ChunkPlan, rows: int, depth: int) -> str:
    """For a gradient that is formed with no second product, from chunks of that many rows."""
    smoothing = call.plan.params.get("label_smoothing", 0)
    can_fold = (
        plan.dtypes[0].products is torch.bfloat16  # fp16 lacks the range
        and not plan.needs[2]
        and not isinstance(smoothing, torch.Tensor)
        and smoothing == 0
        and (plan.when == PER_ROW or "entropy" not in call.plan.loss.outputs)
    )
    saved = rows * (call.plan.columns.width - _PASSES_OVER_HIDDEN * depth)
    return product.WEIGHTS if can_fold and saved >= _FEWEST_TO_FOLD else product.LOGITS


def read(
    call: Call, kernels: product.Product, chunk: Chunk, params: backend.Params
) -> tuple[Rows, product.Stored | None]:
    """`read_rows` of a chunk whose logits do not exist, and what the product has stored of them."""
    layer, (first,), every = operands(chunk), call.plan.reads, {**call.plan.params, **params}
    states, stored = kernels.reduce(layer, every)
    request: Any = first.planned.request
    merge = functools.partial(backend.merge, request.name, states, every, request.results)
    reads = (first._replace(planned=backend.Planned(request, lambda *_: merge())),)
    rows = read_rows(call._replace(plan=call.plan._replace(reads=reads)), (), params)
    if stored is not None and kernels.stored == product.WEIGHTS:
        kernels.repair(layer, every, stored, rows[1]["saved"])
    return rows, stored


def operands(chunk: Chunk) -> Layer:
    (layer,) = chunk.layers
    return layer._replace(hidden=product.as_operand(layer.hidden))
