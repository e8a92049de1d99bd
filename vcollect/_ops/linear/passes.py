"""The loops over the chunks, forward and backward, on tensors that nothing differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import product
from vcollect._ops.linear import blocks, epilogue, totals
from vcollect._ops.linear.chunks import Chunk, Inputs, Selection, chunks, layers_of, logits_of, may_skip
from vcollect._ops.linear.gradients import Gradients
from vcollect._ops.linear.plan import EARLY, LATE, PER_ROW, ChunkPlan
from vcollect._ops.linear.rows import rows_of
from vcollect._ops.losses.forward import outputs_of, read_rows
from vcollect._ops.losses.plan import Call

Found = dict[str, torch.Tensor]
UpstreamOf = Callable[[Selection, Chunk, Sequence[torch.Tensor], torch.Tensor], Sequence[torch.Tensor]]
"""Gives the gradients of a chunk's outputs, from those and its rows' status."""


def kept_names(call: Call) -> list[str]:
    """What a backward that computes the logits again takes from forward."""
    saved = [f"{name}_saved" for name in call.plan.loss.passes[:-1]]
    return [*saved, "saved", "row_status", *["classes"] * ("classes" not in call.plan.params)]


def forward_types(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params
) -> dict[str, tuple[Sequence[int], torch.dtype]]:
    """The shape and dtype of each result of `forward`."""
    loss, rows = call.plan.loss, inputs[0].shape[:-1]
    shapes: dict[str, Sequence[int]] = dict.fromkeys((*loss.outputs, *kept_names(call)), rows)
    if call.plan.has_picks:
        shapes["logprob"] = params["labels"].shape
    for name in loss.passes:
        shapes["saved" if name == loss.passes[-1] else f"{name}_saved"] = (*rows, backend.saved_fields(name))
    if "classes" in shapes:
        shapes["classes"] = ()
    types = {name: (shape, call.plan.dtype) for name, shape in shapes.items()}
    for index, x in enumerate(inputs):
        if plan.needs[index] and plan.when in (EARLY, PER_ROW):
            types[f"total{index}"] = x.shape, totals.dtype_of(plan, index, x)
            if totals.is_packed(plan, index, x):
                types["scales"] = rows, torch.float32
    return types


def forward(
    call: Call,
    plan: ChunkPlan,
    inputs: Inputs,
    params: backend.Params,
    upstream_of: UpstreamOf | None = None,
    may_keep: bool = False,
) -> Found:
    """The results of `forward_types`, and if it `may_keep` them, the logits of a LATE call with one chunk.

    `params` have any "row_index". A "total" is an input's gradient, by default for an upstream gradient of 1
    in the first output.
    """
    loss, shape, width = call.plan.loss, inputs[0].shape[:-1], call.plan.columns.width
    selection, layers = Selection(shape, params.get("row_index")), layers_of(plan, inputs, width)
    gradients, keeps = None, may_keep and plan.when == LATE and selection.size <= plan.chunk_size
    if plan.when in (EARLY, PER_ROW):
        gradients = Gradients(call, plan, inputs, selection, is_final=False, has_all_rows=False)
    to_store = product.NOTHING
    if keeps or gradients is not None:
        to_store = epilogue.to_store(call, plan, min(selection.size, plan.chunk_size))
    kernels = epilogue.find(call, plan, layers, to_store, params) if selection.size else None
    upstream: Sequence[Any] = [None] * len(loss.upstream)
    if gradients is not None and upstream_of is None:
        upstream = [inputs[0].new_ones((), dtype=call.plan.dtype), *upstream[1:]]
    parts, whole = [], {}
    for chunk in chunks(layers, selection, plan.chunk_size, width):
        own, stored = _of_chunk(params, chunk, len(shape)), None
        if kernels is None:
            logits = logits_of(plan, chunk)
            results, kept, coverage = read_rows(call, logits, own)
        else:
            (results, kept, coverage), stored = epilogue.read(call, kernels, chunk, own)
            logits = () if stored is None else (stored.values,)
        outputs, kept = outputs_of(call.plan, results), {**kept, "row_status": results["row_status"]}
        parts.append({**dict(zip(loss.outputs, outputs, strict=True)), **kept})
        if keeps:
            whole = {f"logits{side}": x for side, x in enumerate(logits) if plan.dtypes[side].products}
            if stored is not None and stored.row_data is not None:
                whole["logits_row_data"] = stored.row_data
        if gradients is not None:
            if upstream_of is not None:
                upstream = upstream_of(selection, chunk, outputs, kept["row_status"])
            own |= {**kept, **dict(zip(loss.upstream, upstream, strict=True))}
            if kernels is not None and stored is not None and stored.row_data is not None:
                gradients.add_weights(chunk, kernels, stored, own)
            else:
                gradients.add_logits(chunk, logits, own)
        del logits, stored  # before the next chunk's are made
    if call.coverages is not None:
        call.coverages.append(coverage)
    # Detached, since autograd forbids changing in place a view that a Function returns.
    found = {
        name: x if name == "classes" else selection.join([part[name] for part in parts]).detach()
        for name, x in parts[0].items()
    }
    return found | whole | ({} if gradients is None else gradients.finish())


def backward(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params, may_overwrite: bool = False
) -> list[torch.Tensor]:
    """The gradients that are needed. `params` have the labels, what was kept, and the upstream gradients."""
    found = _totals(call, plan, inputs, params, may_overwrite)
    return [found.pop(f"total{at}").to(inputs[at].dtype) for at, needed in enumerate(plan.needs) if needed]


def _totals(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params, may_overwrite: bool
) -> Found:
    shape, index, width = inputs[0].shape[:-1], params.get("row_index"), call.plan.columns.width
    if index is None and may_skip(plan, inputs[0]) and (call.plan.params["has_mask"] or "labels" in params):
        index = params["row_status"].reshape(-1).nonzero()[:, 0]
    selection, layers = Selection(shape, index), layers_of(plan, inputs, width)
    by_blocks = blocks.suits(call, plan, selection.size)
    size = selection.size if by_blocks else plan.chunk_size
    gradients = Gradients(call, plan, inputs, selection, is_final=True, has_all_rows=selection.size <= size)
    for chunk in chunks(layers, selection, size, width):
        own = _of_chunk(params, chunk, len(shape))
        if _add_kept(call, plan, gradients, chunk, params, own, may_overwrite):
            continue
        kernels = epilogue.find(call, plan, chunk.layers, product.GRADIENT, own)
        if kernels is not None:
            chunk = chunk._replace(layers=[epilogue.operands(chunk)])
        if not by_blocks:
            _add_again(plan, gradients, kernels, chunk, own, None)
            continue
        may_borrow = kernels is not None and gradients.unwritten_room(0) is not None
        for columns, borrows in blocks.blocks(plan, size, width, inputs[0].shape[-1], may_borrow):
            room = gradients.unwritten_room(columns.stop) if borrows else None
            _add_again(plan, gradients, kernels, chunk.cut(columns), own, room)
    return gradients.finish()


def _add_kept(
    call: Call,
    plan: ChunkPlan,
    gradients: Gradients,
    chunk: Chunk,
    params: backend.Params,
    own: backend.Params,
    may_overwrite: bool,
) -> bool:
    """Whether forward has kept what this backward can use."""
    if "logits_row_data" in params:
        if (kernels := epilogue.find(call, plan, chunk.layers, product.WEIGHTS, own)) is not None:
            gradients.add_weights(
                chunk, kernels, product.Stored(params["logits0"], params["logits_row_data"]), own
            )
        return kernels is not None
    logits = [params.get(f"logits{side}", x) for side, x in enumerate(chunk.layers)]
    if is_kept := all(isinstance(x, torch.Tensor) for x in logits):
        gradients.add_logits(chunk, logits, own, may_overwrite=may_overwrite)
    return is_kept


def _add_again(
    plan: ChunkPlan,
    gradients: Gradients,
    kernels: product.Product | None,
    chunk: Chunk,
    params: backend.Params,
    room: torch.Tensor | None,
) -> None:
    if kernels is None:
        gradients.add_logits(chunk, logits_of(plan, chunk), params)
    else:
        grad = kernels.gradient(chunk.layers[0], gradients.params_for(chunk, params), room)
        gradients.add_gradient(chunk, grad, params["row_status"])


def _of_chunk(params: backend.Params, chunk: Chunk, row_dims: int) -> dict[str, Any]:
    """The parameters, with a chunk's rows of those that have rows."""
    own = {name: x for name, x in params.items() if not name.startswith("logits")}
    for name, x in params.items():
        has_rows = (
            name in ("labels", "mask", "row_status") or name.endswith("saved") or name.startswith("grad_")
        )
        if has_rows and x is not None:
            own[name] = rows_of(x, chunk.rows, row_dims)
    return own
