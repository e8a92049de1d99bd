"""The loops over the chunks, forward and backward, on tensors that nothing differentiates."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.linear.chunks import Chunk, Inputs, Selection, chunks, may_skip, rows_that_count
from vcollect._ops.linear.gradients import Gradients, total_dtype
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
            types[f"total{index}"] = x.shape, total_dtype(plan, index)
    return types


def forward(
    call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params, upstream_of: UpstreamOf | None = None
) -> Found:
    """The results of `forward_types`, "row_index" if rows were skipped, and any logits that are kept.

    A "total" is an input's gradient, by default for an upstream gradient of 1 in the first output.
    """
    loss, shape = call.plan.loss, inputs[0].shape[:-1]
    index = (
        rows_that_count({**call.plan.params, **params}, len(shape), call.vocab)
        if may_skip(plan, inputs[0])
        else None
    )
    selection, parts = Selection(shape, index), []
    gradients = Gradients(call, plan, inputs, selection) if plan.when in (EARLY, PER_ROW) else None
    upstream: Sequence[Any] = [
        inputs[0].new_ones((), dtype=call.plan.dtype),
        *[None] * (len(loss.upstream) - 1),
    ]
    logits = {}
    for chunk in chunks(plan, inputs, selection):
        if plan.when == LATE and selection.size <= plan.chunk_size:
            logits = {f"logits{side}": x for side, x in enumerate(chunk.logits) if plan.dtypes[side].products}
        own = _of_chunk(params, chunk, len(shape))
        results, kept, coverage = read_rows(call, tuple(chunk.logits), own)
        outputs, row_status = outputs_of(call.plan, results), results["row_status"]
        parts.append({**dict(zip(loss.outputs, outputs, strict=True)), **kept, "row_status": row_status})
        if gradients is not None:
            if upstream_of is not None:
                upstream = upstream_of(selection, chunk, outputs, row_status)
            gradients.add(
                chunk, {**own, **kept, **dict(zip(loss.upstream, upstream, strict=True))}, row_status
            )
    if call.coverages is not None:
        call.coverages.append(coverage)
    # Detached, since autograd forbids changing in place a view that a Function returns.
    found = {
        name: x if name == "classes" else selection.join([part[name] for part in parts]).detach()
        for name, x in parts[0].items()
    }
    found |= logits
    if gradients is not None:
        found |= {f"total{at}": total for at, total in gradients.finish().items()}
    return found if index is None else {**found, "row_index": index}


def backward(call: Call, plan: ChunkPlan, inputs: Inputs, params: backend.Params) -> list[torch.Tensor]:
    """The gradients that are needed. `params` have the labels, what was kept, and the upstream gradients."""
    shape, index = inputs[0].shape[:-1], params.get("row_index")
    if index is None and may_skip(plan, inputs[0]) and (call.plan.params["has_mask"] or "labels" in params):
        index = params["row_status"].reshape(-1).nonzero()[:, 0]
    selection = Selection(shape, index)
    logits = [params.get(f"logits{side}") for side in range(len(plan.dtypes))]
    gradients = Gradients(call, plan, inputs, selection, has_all_logits=any(x is not None for x in logits))
    for chunk in chunks(plan, inputs, selection, logits):
        own = _of_chunk(params, chunk, len(shape))
        gradients.add(chunk, own, own["row_status"])
    return [total.to(inputs[at].dtype) for at, total in gradients.finish().items()]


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
