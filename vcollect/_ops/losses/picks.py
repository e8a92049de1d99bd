"""The log-probabilities of K ids for each row, and their share of the gradient.

The pass over the whole row takes no label. Before it, the K logits are gathered, and they cross the ranks
beside the row's state. In backward their gradient is formed apart, in full precision, and written over what
the pass has left in their columns. So the one-hot terms are added before any rounding.

That makes several small steps, whose checks would take longer than their kernels. So a caller that knows its
tensors to be like those of an earlier call passes that call's `Steps`, and each goes straight to its kernel.
"""

import functools
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import picks
from vcollect._backend.picks import Picked
from vcollect._ops.losses.backward import Steps
from vcollect._ops.losses.plan import LossPlan
from vcollect._ranks.columns import Coverage

_STATS_SAVED = backend.saved_fields("logit_stats")
_NO_SECOND_LOGIT = {"second_softcap": 0.0, "second_factor": 1.0}


def gather(
    plan: LossPlan,
    steps: Steps | None,
    logits: torch.Tensor,
    ids: torch.Tensor,
    mask: torch.Tensor | None = None,
    upstream: torch.Tensor | None = None,
    step: str = "gather",
) -> Picked:
    if steps is not None and (run := steps.get(step)) is not None:
        return run(logits, ids, mask, upstream)
    columns, is_split = plan.columns, plan.params["vocab_ranks"] > 1
    shard = picks.Shard(plan.params["ignore_index"], columns.start, columns.width, is_split)
    run = functools.partial(picks.gather, shard, plan.dtype)
    if steps is not None:
        run = steps[step] = picks.plan_gather(shard, plan.dtype, logits, ids, mask, upstream) or run
    return run(logits, ids, mask, upstream)


def with_state(ids: torch.Tensor, picked: Picked, state: torch.Tensor) -> torch.Tensor:
    """What a rank sends for each row: its state, the logits that it holds, and a checksum of the ids."""
    checksum = ids.cumsum(-1).sum(-1, keepdim=True) % 2**24
    return torch.cat([state, picked.logits, checksum.to(state.dtype)], -1)


def from_ranks(
    ids: torch.Tensor, picked: Picked, gathered: torch.Tensor, coverage: Coverage
) -> tuple[torch.Tensor, Picked]:
    """Each rank's states, and all picked logits. A row with a bad id, or with other ids elsewhere, is NaN."""
    count = ids.shape[-1]
    states, logits, checksums = gathered[..., : -count - 1], gathered[..., -count - 1 : -1], gathered[..., -1]
    outside = (picked.columns != picks.IGNORED) & ((ids < 0) | (ids >= coverage.widths.sum()))
    faulty = (outside.any(-1) | (checksums != checksums[0]).any(0)) & (picked.row_mask != 0)
    return states.masked_fill(faulty[..., None], torch.nan), picked._replace(logits=logits.sum(0))


def log_probs(plan: LossPlan, picked: Picked, saved: torch.Tensor) -> torch.Tensor:
    return _with_columns("picks.log_probs", plan, plan.steps, picked, {"saved": _of_student(saved)})


def gradient(
    plan: LossPlan,
    request: backend.Map,
    logits: backend.Tensors,
    params: backend.Params,
    steps: Steps | None = None,
) -> list[torch.Tensor | None]:
    """`backend.run(request, logits, params)`, where "labels" and "grad_logprob" are [..., K]."""
    ids, upstream, saved = params["labels"], params["grad_logprob"], params["saved"]
    # The logits are gathered first, since the pass may overwrite them.
    picked = gather(plan, steps, logits[0], ids, None, upstream)
    inputs: backend.Tensors = (picked.logits,)
    if len(logits) > 1:
        inputs += (gather(plan, steps, logits[1], ids, step="gather the teacher's").logits,)
    params = {**params, "labels": None, "grad_logprob": picked.total}
    tensors = {name: params[name] for name in ("saved", *plan.loss.upstream)}
    grads = _map(steps, "whole rows", request, logits, params, tensors)
    if request.dtypes[0] is None or not plan.columns.width:
        return grads
    of_picks = backend.Map(request.name, request.dims, (plan.dtype, None)[: len(logits)], request.transform)
    dense_term = _map(steps, "dense term", of_picks, inputs, {**params, "needs_grad_p": False}, tensors)[0]
    tensors = {"saved": _of_student(saved), "columns": picked.columns, "grad_logprobs": upstream}
    one_hot_term = _with_columns("picks.gradient", plan, steps, picked, tensors)
    if steps is not None and "scatter" not in steps:
        steps["scatter"] = picks.plan_scatter(grads[0], picked.columns) or picks.scatter
    scatter = picks.scatter if steps is None else steps["scatter"]
    scatter(grads[0], picked.columns, dense_term.contiguous(), one_hot_term.contiguous())
    return grads


def _of_student(saved: torch.Tensor) -> torch.Tensor:
    return (saved if saved.shape[-1] == _STATS_SAVED else saved[..., :_STATS_SAVED]).contiguous()


def _with_columns(
    name: str, plan: LossPlan, steps: Steps | None, picked: Picked, tensors: backend.Params
) -> torch.Tensor:
    """Runs a map of kernels/passes/picks.h, whose second input is no logit and so is not transformed."""
    inputs = picked.logits, picked.columns
    if steps is not None and (run := steps.get(name)) is not None:
        return run(inputs, tensors)[0]
    request = backend.Map(name, (picked.logits.ndim - 1,), (plan.dtype,), plan.loss.transform)
    constants = {**plan.params, **_NO_SECOND_LOGIT, "picks": picked.logits.shape[-1]}
    return _map(steps, name, request, inputs, constants, tensors)[0]


def _map(
    steps: Steps | None,
    step: str,
    request: backend.Map,
    inputs: backend.Tensors,
    params: backend.Params,
    tensors: backend.Params,
) -> list[Any]:
    """`tensors` are the parameters that change from call to call. They replace any among `params`."""
    if steps is None:
        return backend.run(request, inputs, {**params, **tensors})
    if (run := steps.get(step)) is None:
        constants = {name: x for name, x in params.items() if name not in tensors}
        run = steps[step] = backend.plan(request, inputs, constants).run
    return run(inputs, tensors)
