"""The log-probabilities of K ids for each row, and their share of the gradient.

The pass over the whole row takes no label. Before it, the K logits are gathered, and they cross the ranks
beside the row's state. In backward their gradient is formed apart, in full precision, and written over what
the pass has left in their columns. So the one-hot terms are added before any rounding.
"""

from typing import NamedTuple

import torch

from vcollect import _backend as backend
from vcollect._ops.losses.plan import LossPlan
from vcollect._ranks.columns import Coverage

_STATS_SAVED = backend.saved_fields("logit_stats")


class Picks(NamedTuple):
    ids: torch.Tensor
    wanted: torch.Tensor
    """False for an id that is ignored."""
    columns: torch.Tensor
    """In this shard. An id that lies elsewhere gets the nearest."""
    here: torch.Tensor


def locate(plan: LossPlan, ids: torch.Tensor) -> Picks:
    local = ids - plan.columns.start if plan.columns.start else ids
    columns = local.clamp(0, max(plan.columns.width - 1, 0))
    here = columns == local if plan.columns.width else torch.zeros_like(ids, dtype=torch.bool)
    return Picks(ids, ids != plan.params["ignore_index"], columns, here)


def row_mask(picks: Picks, mask: torch.Tensor | None, is_split: bool) -> torch.Tensor:
    """A `RowMask` of kernels/passes/loss.h, in which an id that is out of range is a fault."""
    entries = picks.wanted.to(torch.uint8)
    entries = (entries if is_split else entries.where(picks.here, entries * 2)).amax(-1)
    return entries if mask is None else entries * mask


def gather(picks: Picks, logits: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    if not logits.shape[-1]:
        return logits.new_zeros(picks.ids.shape, dtype=dtype)
    return logits.gather(-1, picks.columns).to(dtype)


def with_state(picks: Picks, picked: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """What a rank sends for each row: its state, the logits that it holds, and a checksum of the ids."""
    checksum = picks.ids.cumsum(-1).sum(-1, keepdim=True) % 2**24
    return torch.cat([state, picked.where(picks.here, 0), checksum.to(state.dtype)], -1)


def from_ranks(
    picks: Picks, gathered: torch.Tensor, mask: torch.Tensor, coverage: Coverage
) -> tuple[torch.Tensor, torch.Tensor]:
    """Each rank's states, and the picked logits. A row with a bad id, or with other ids elsewhere, is NaN."""
    count = picks.ids.shape[-1]
    states, picked, checksums = gathered[..., : -count - 1], gathered[..., -count - 1 : -1], gathered[..., -1]
    outside = picks.wanted & ((picks.ids < 0) | (picks.ids >= coverage.widths.sum()))
    faulty = (outside.any(-1) | (checksums != checksums[0]).any(0)) & (mask != 0)
    return states.masked_fill(faulty[..., None], torch.nan), picked.sum(0)


def log_probs(plan: LossPlan, picks: Picks, picked: torch.Tensor, saved: torch.Tensor) -> torch.Tensor:
    request = backend.Map("picks.log_probs", (picked.ndim - 1,), (picked.dtype,), plan.loss.transform)
    (found,) = backend.run(request, (picked,), {**plan.params, "saved": saved[..., :_STATS_SAVED]})
    return found.where(picks.wanted, 0)


def gradient(
    plan: LossPlan, request: backend.Map, logits: backend.Tensors, params: backend.Params
) -> list[torch.Tensor | None]:
    """`backend.run(request, logits, params)`, where "labels" and "grad_logprob" are [..., K]."""
    picks, dtype = locate(plan, params["labels"]), plan.dtype
    upstream = params["grad_logprob"].where(picks.wanted, 0)
    params = {**params, "labels": None, "grad_logprob": upstream.sum(-1)}
    if request.dtypes[0] is None or not plan.columns.width:
        return backend.run(request, logits, params)
    picked = tuple([gather(picks, x, dtype) for x in logits])  # first, since the pass may overwrite them
    grads = backend.run(request, logits, params)

    of_picks = request._replace(dtypes=(dtype, None)[: len(logits)], width=None, overwrite=False)
    dense_term = backend.run(of_picks, picked, {**params, "needs_grad_p": False})[0]
    columns = picks.columns.to(dtype)
    own = {
        "saved": params["saved"][..., :_STATS_SAVED],
        "columns": columns,
        "grad_logprobs": upstream if plan.params["vocab_ranks"] == 1 else upstream.where(picks.here, 0),
        "picks": columns.shape[-1],
        "second_softcap": 0.0,  # the second input is no logit
        "second_factor": 1.0,
    }
    of_one_hot = of_picks._replace(name="picks.gradient", dtypes=(dtype,))
    (one_hot_term,) = backend.run(of_one_hot, (picked[0], columns), {**plan.params, **own})
    grads[0].scatter_(-1, picks.columns, (dense_term + one_hot_term).to(grads[0].dtype))
    return grads
