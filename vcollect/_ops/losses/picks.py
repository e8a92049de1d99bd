"""The log-probabilities of K ids for each row, and their share of the gradient.

The pass over the whole row takes no label. Before it, the K logits are gathered, and they cross the ranks
beside the row's state. In backward their gradient is formed apart, in full precision, and written over what
the pass has left in their columns. So the one-hot terms are added before any rounding.
"""

from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import memory, picks
from vcollect._backend.picks import Picked
from vcollect._ops.losses.plan import LossPlan
from vcollect._ranks.columns import Coverage
from vcollect._tracing import needs_dispatcher

_STATS_SAVED = backend.saved_fields("logit_stats")


def gather(plan: LossPlan, logits: torch.Tensor, ids: torch.Tensor, **per_row: Any) -> Picked:
    columns, is_split = plan.columns, plan.params["vocab_ranks"] > 1
    shard = picks.Shard(plan.params["ignore_index"], columns.start, columns.width, is_split)
    return picks.gather(logits, ids, shard, plan.dtype, **per_row)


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
    return _with_columns("picks.log_probs", plan, picked, {"saved": _of_student(saved)})


def gradient(
    plan: LossPlan, request: backend.Map, logits: backend.Tensors, params: backend.Params
) -> list[torch.Tensor | None]:
    """`backend.run(request, logits, params)`, where "labels" and "grad_logprob" are [..., K]."""
    ids, upstream = params["labels"], params["grad_logprob"]
    # The logits are gathered first, since the pass may overwrite them.
    picked = gather(plan, logits[0], ids, upstream=upstream)
    inputs = picked.logits, *[gather(plan, teacher, ids).logits for teacher in logits[1:]]
    params = {**params, "labels": None, "grad_logprob": picked.total}
    grads = backend.run(request, logits, params)
    if request.dtypes[0] is None or not plan.columns.width:
        return grads
    of_picks = backend.Map(request.name, request.dims, (plan.dtype, None)[: len(logits)], request.transform)
    tensors = {name: params[name] for name in ("saved", *plan.loss.upstream)}
    dense_term = _run(plan, of_picks, inputs, {"labels": None, "needs_grad_p": False}, tensors)
    tensors = {"saved": _of_student(params["saved"]), "columns": picked.columns, "grad_logprobs": upstream}
    picks.scatter(
        grads[0], picked.columns, dense_term, _with_columns("picks.gradient", plan, picked, tensors)
    )
    return grads


def _of_student(saved: torch.Tensor) -> torch.Tensor:
    return saved if saved.shape[-1] == _STATS_SAVED else saved[..., :_STATS_SAVED]


def _with_columns(name: str, plan: LossPlan, picked: Picked, tensors: backend.Params) -> torch.Tensor:
    """Runs a map of kernels/passes/picks.h, whose second input is no logit and so is not transformed."""
    request = backend.Map(name, (picked.logits.ndim - 1,), (plan.dtype,), plan.loss.transform)
    constants = {"picks": picked.logits.shape[-1], "second_softcap": 0.0, "second_factor": 1.0}
    return _run(plan, request, (picked.logits, picked.columns), constants, tensors)


def _run(
    plan: LossPlan,
    request: backend.Map,
    inputs: backend.Tensors,
    constants: backend.Params,
    tensors: backend.Params,
) -> torch.Tensor:
    """A map's first output. The inputs are new tensors, and so are alike in all the calls of a plan."""
    if plan.of_picks is None or needs_dispatcher((*inputs, *tensors.values())):
        return backend.run(request, inputs, {**plan.params, **constants, **tensors})[0]
    if request not in plan.of_picks:
        plan.of_picks[request] = backend.plan(request, inputs, {**plan.params, **constants})
    return plan.of_picks[request].run(inputs, {name: memory.dense(x) for name, x in tensors.items()})[0]
