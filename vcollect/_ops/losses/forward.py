"""The forward pass of a loss: for each of its passes, one read of the logits and one collective."""

import torch

from vcollect import _backend as backend
from vcollect._ops.losses import picks
from vcollect._ops.losses.plan import Call, LossPlan, without_padding
from vcollect._ranks import collectives
from vcollect._ranks.columns import Coverage, gather_with_columns

Rows = tuple[backend.Results, dict[str, torch.Tensor], Coverage | None]
"""The results of the last pass over the whole vocabulary, the parameters that backward takes from forward,
and the columns of each rank of `vocab` if they travelled."""


def read_rows(call: Call, logits: backend.Tensors, params: backend.Params) -> Rows:
    """Runs the passes on this rank's logits. `params` are those that the plan does not have."""
    plan, vocab = call.plan, call.vocab
    kept, coverage = {}, None
    if plan.is_padded:
        logits = without_padding(logits, plan)
    if plan.has_picks:
        return _read_with_picks(call, logits, params)
    for read in plan.reads:
        results = read.planned.run(logits, params)
        name = read.planned.request.name
        if vocab is not None:
            # Where the shards lie matters only to class ids and to padding, and is sent once.
            has_ids = plan.loss.labels_name is not None or "argmax" in plan.loss.outputs
            if coverage is None and (has_ids or plan.columns.vocab_size is not None):
                states, coverage = gather_with_columns(results["state"], plan.columns, vocab)
            else:
                states = collectives.gather(results["state"], vocab)
            results = backend.merge(name, states, {**plan.params, **params}, read.results)
        if name != plan.loss.passes[-1]:
            kept[f"{name}_saved"] = results["saved"]
            params = {**params, **kept}
    if "saved" in results:
        kept["saved"] = results["saved"]
        if coverage is not None and "classes" not in plan.params:
            kept["classes"] = coverage.widths.sum().to(plan.dtype)  # only the collective has told them
    return results, kept, coverage


def _read_with_picks(call: Call, logits: backend.Tensors, params: backend.Params) -> Rows:
    plan, (read,), coverage = call.plan, call.plan.reads, None
    picked = picks.gather(plan, plan.steps, logits[0], ids := params["labels"], params.get("mask"))
    params = {**params, "labels": None, "mask": picked.row_mask}
    results = read.planned.run(logits, params)
    if call.vocab is not None:
        message = picks.with_state(ids, picked, results["state"])
        gathered, coverage = gather_with_columns(message, plan.columns, call.vocab)
        states, picked = picks.from_ranks(ids, picked, gathered, coverage)
        results = backend.merge(read.planned.request.name, states, {**plan.params, **params}, read.results)
    results["picked"] = picks.log_probs(plan, picked, results["saved"])
    return results, {"saved": results["saved"]}, coverage


def outputs_of(plan: LossPlan, results: backend.Results) -> tuple[torch.Tensor, ...]:
    """The loss's outputs for each row."""
    if len(plan.loss.values) == 1:
        return (results["values"],)
    values, place_of = results["values"], plan.loss.values.index
    # Detached, since autograd forbids changing in place a view that a Function returns.
    outputs = [values[place_of(name)].detach() for name in plan.loss.outputs[int(plan.has_picks) :]]
    return (results["picked"], *outputs) if plan.has_picks else tuple(outputs)


def average_over_batch(call: Call, totals: torch.Tensor, params: backend.Params) -> backend.Results:
    """The "loss" and "divisor" of all ranks' rows, from the totals of this rank's."""
    if call.batch is not None:
        totals = collectives.total(totals.double(), call.batch)
    loss, divisor = backend.average(totals.to(call.plan.dtype), params)
    scale = call.plan.gradient_scale
    return {"loss": loss, "divisor": divisor if scale == 1 else divisor / scale}
