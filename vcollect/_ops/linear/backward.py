"""The loop of a backward that forms the gradient, on tensors that nothing differentiates."""

import torch

from vcollect import _backend as backend
from vcollect._backend import product
from vcollect._ops.linear import blocks, epilogue, unscaled
from vcollect._ops.linear.chunks import (
    Chunk,
    Inputs,
    Selection,
    chunk_size,
    chunks,
    layers_of,
    logits_of,
    may_skip,
    params_of,
)
from vcollect._ops.linear.gradients import Gradients
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.linear.totals import Totals
from vcollect._ops.losses.plan import Call


def backward(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params, may_overwrite: bool = False
) -> list[torch.Tensor]:
    """The gradients that are needed. `params` have the labels, what was kept, and the upstream gradients."""
    shape, index, width = inputs[0].shape[:-1], params.get("row_index"), call.plan.columns.width
    if index is None and may_skip(plan, inputs[0]) and (call.plan.params["has_mask"] or "labels" in params):
        index = params["row_status"].reshape(-1).nonzero()[:, 0]
    selection = Selection(shape, index)
    size = chunk_size(plan, selection.size)
    if by_blocks := size < selection.size and blocks.suits(call, plan, selection.size):
        size = selection.size
    totals = Totals(plan, inputs, selection, width, is_final=True, has_all_rows=selection.size <= size)
    gradients = Gradients(call, plan, totals)
    for chunk in chunks(layers_of(plan, inputs, width), selection, size, width):
        own = params_of(chunk, params, len(shape))
        if not _add_if_kept(call, plan, gradients, chunk, params, own, may_overwrite):
            _add_again(call, plan, gradients, chunk, own, by_blocks)
    found = totals.by_name()
    return [
        found[unscaled.names(at)[0]].to(inputs[at].dtype) for at, needed in enumerate(plan.needs) if needed
    ]


def _add_if_kept(
    call: Call,
    plan: ChunkPlan,
    gradients: Gradients,
    chunk: Chunk,
    kept: backend.Params,
    params: backend.Params,
    may_overwrite: bool,
) -> bool:
    """It returns False, and does nothing, unless forward has kept logits that this backward can use."""
    if "logits_row_data" in kept:
        if (kernels := epilogue.find(call, plan, chunk.layers, product.WEIGHTS, params)) is not None:
            gradients.add_weights(
                chunk, kernels, product.Stored(kept["logits0"], kept["logits_row_data"]), params
            )
        return kernels is not None
    logits = [kept.get(f"logits{side}", x) for side, x in enumerate(chunk.layers)]
    if is_kept := all(isinstance(x, torch.Tensor) for x in logits):
        gradients.add_logits(chunk, logits, params, may_overwrite=may_overwrite)
    return is_kept


def _add_again(
    call: Call, plan: ChunkPlan, gradients: Gradients, chunk: Chunk, params: backend.Params, by_blocks: bool
) -> None:
    kernels, width = epilogue.find(call, plan, chunk.layers, product.GRADIENT, params), chunk.columns.stop
    if kernels is not None:
        chunk = chunk._replace(layers=[epilogue.operands(chunk)])
    lends = by_blocks and kernels is not None and gradients.totals.dtype(1) is plan.dtypes[0].products
    for columns, borrows in blocks.blocks(plan, chunk, lends) if by_blocks else [(chunk.columns, False)]:
        block = chunk.cut(columns) if by_blocks else chunk
        if kernels is None:
            gradients.add_logits(block, logits_of(plan, block), params)
            continue
        room = gradients.totals.of_classes(1, slice(columns.stop, width))[0][1].view(-1) if borrows else None
        every = gradients.params_for(block, params)
        gradients.add_gradient(block, kernels.gradient(block.layers[0], every, room), params["row_status"])
