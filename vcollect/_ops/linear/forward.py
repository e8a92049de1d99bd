"""The loop of forward over the chunks, on tensors that nothing differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import product
from vcollect._ops.linear import epilogue, totals, unscaled
from vcollect._ops.linear.chunks import (
    Chunk,
    Inputs,
    Selection,
    chunk_size,
    chunks,
    layers_of,
    logits_of,
    params_of,
)
from vcollect._ops.linear.gradients import Gradients
from vcollect._ops.linear.plan import EARLY, LATE, PER_ROW, ChunkPlan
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
            total, scales, _ = unscaled.names(index)
            types[total] = x.shape, totals.unscaled_dtype(plan, index, x)
            if totals.is_packed(plan, index, x):
                types[scales] = rows, torch.float32
    return types


def forward(
    call: Call,
    plan: ChunkPlan,
    inputs: Inputs,
    params: backend.Params,
    upstream_of: UpstreamOf | None = None,
    has_fixed_results: bool = False,
) -> Found:
    """The results of `forward_types`. Unless it `has_fixed_results`, as an operator does, a weight's total
    may be two halves, and a LATE call with one chunk keeps its "logits".

    `params` have any "row_index". A "total" is an input's gradient, by default for an upstream gradient of 1
    in the first output.
    """
    loss, shape, width = call.plan.loss, inputs[0].shape[:-1], call.plan.columns.width
    selection, layers = Selection(shape, params.get("row_index")), layers_of(plan, inputs, width)
    size = chunk_size(plan, selection.size)
    gradients, keeps = None, not has_fixed_results and plan.when == LATE and selection.size <= size
    if plan.when in (EARLY, PER_ROW):
        sums = totals.Totals(plan, inputs, selection, width, is_final=False, may_halve=not has_fixed_results)
        gradients = Gradients(call, plan, sums)
    to_store = product.NOTHING
    if keeps or gradients is not None:
        to_store = epilogue.to_store(call, plan, min(selection.size, size), inputs[0].shape[-1])
    kernels = epilogue.find(call, plan, layers, to_store, params) if selection.size else None
    upstream: Sequence[Any] = [None] * len(loss.upstream)
    if gradients is not None and upstream_of is None:
        upstream = [inputs[0].new_ones((), dtype=call.plan.dtype), *upstream[1:]]
    parts, whole = [], {}
    for chunk in chunks(layers, selection, size, width):
        own, stored = params_of(chunk, params, len(shape)), None
        if kernels is None:
            logits = logits_of(plan, chunk)
            results, kept, coverage = read_rows(call, tuple(logits), own)
        else:
            (results, kept, coverage), stored = epilogue.read(call, kernels, chunk, own)
            logits = [] if stored is None else [stored.values]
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
    return found | whole | ({} if gradients is None else gradients.totals.by_name())
