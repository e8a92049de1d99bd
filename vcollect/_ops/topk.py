"""The k largest logits of each row, over a vocabulary that may be split across ranks.

Each rank finds its own k best. One all-gather carries them to every rank, which takes the k best of those.
"""

import math
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._backend.topk import NO_ID, largest
from vcollect._ranks import checks
from vcollect._ranks.columns import Columns, Coverage, columns_of, gather_with_columns
from vcollect._ranks.headers import Mesh
from vcollect._ranks.sharding import Placement, Sharding, resolve

from . import arguments, dtensor_logits, schedules
from .exchange import raises_on_data
from .linear.layers import check_layer, dense_chunks
from .linear.logits import LinearLogits, Logits, data_of
from .schedules import Scheduled

_MAX_SHARD_WIDTH = 1 << 31  # a shard's own ids cross the ranks in 32 bits


def topk(
    logits: Logits,
    k: int,
    *,
    log_probs: bool = False,
    temperature: Scheduled = 1.0,
    sharding: Sharding | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest of `logits / temperature` in each row, and their classes. There is no gradient.

    Equal logits come in the order of their ids, so every split of the vocabulary gives the same answer. NaN
    comes first, as in `torch.topk`. A padded column is never chosen.

    Args:
        logits: [..., classes]: this rank's shard, a DTensor, or a `LinearLogits`.
        k: From 1 to the size of the whole vocabulary. A shard may be narrower.
        log_probs: Whether the values are log-probabilities: the log-softmax over the whole vocabulary.
        temperature: A positive number, or a 0-d tensor.
        sharding: How the logits are split. A split vocabulary costs one collective.

    Returns:
        The values, largest first, and their global int64 ids, both [..., k] and the same on every rank of
        `sharding.vocab`. The values are float32, or float64 for float64 logits. Only the collective can show
        that the shards do not tile the vocabulary, or have fewer than k classes in all. That raises on the
        CPU and under `checked()`, and otherwise gives values of NaN and ids of -1.
    """
    if dtensor_logits.has_dtensor(logits):
        split = dtensor_logits.split_logits({"logits": logits}, sharding, "none")
        (local,) = split.locals
        values, ids = topk(local, k, log_probs=log_probs, temperature=temperature, sharding=split.sharding)
        return split.per_row(values), split.per_row(ids)

    mesh, placement = resolve(sharding)
    call = checks.validate(
        "topk",
        mesh,
        data_of(logits),
        lambda: _check(logits, k, log_probs, temperature, placement),
        lambda checked: _facts(checked, logits, placement),
    )
    vocab, coverage = mesh[0], None
    if isinstance(logits, LinearLogits):
        best = _best_of_layer(logits, call, placement)
    else:
        checks.expect_shards("logits", logits, (-1,), vocab)
        best = _best_of_shard(logits.detach(), call)
    if vocab is not None:
        best, coverage = _best_across_ranks(best, call, vocab)
        if raises_on_data(best.values):
            _raise_any_fault(coverage, call.k, mesh)
    return _finish(best, call.temperature), best.ids


class _Call(NamedTuple):
    """The arguments, once checked."""

    k: int
    log_probs: bool
    temperature: Scheduled
    columns: Columns
    dtype: torch.dtype
    """That of the logits."""


class _Best(NamedTuple):
    """The k best of some columns."""

    values: torch.Tensor
    """The logits as they are: dividing by the temperature first could round different ones to a tie."""
    ids: torch.Tensor
    state: torch.Tensor | None
    """For log-probabilities, [..., 2]: the maximum and the sum of the pass "logsumexp"."""


def _check(logits: Logits, k: int, log_probs: bool, temperature: Scheduled, placement: Placement) -> _Call:
    if isinstance(logits, LinearLogits):
        dtype = check_layer("logits", logits).logits
    else:
        arguments.floating("logits", logits)
        dtype = logits.dtype
    if logits.ndim == 0:
        raise ValueError("logits is a scalar; expected the classes on the last dimension")
    k = arguments.integer("k", k)
    if k < 1:
        raise ValueError(f"k is {k}; expected at least 1")
    columns = columns_of(placement, logits.shape[-1])
    classes = columns.width if placement.vocab_ranks == 1 else columns.vocab_size
    if classes is not None and k > classes:
        raise ValueError(_past_the_vocabulary(k, classes))
    if placement.vocab_ranks > 1 and columns.width > _MAX_SHARD_WIDTH:
        raise ValueError(f"logits has {columns.width} classes on this rank; expected at most 2**31")
    arguments.flag("log_probs", log_probs)
    return _Call(k, log_probs, schedules.temperature(temperature, data_of(logits)), columns, dtype)


def _past_the_vocabulary(k: int, classes: int) -> str:
    return f"k is {k}; expected at most the {classes} classes of the vocabulary"


def _facts(call: _Call, logits: Logits, placement: Placement) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on."""
    common: checks.Facts = {
        "k": call.k,
        "log_probs": call.log_probs,
        "temperature": call.temperature,
        "the dtype of logits": call.dtype,
        "the device type": logits.device.type,
        "vocab_size": placement.vocab_size,
    }
    of_vocab = {**common, "the shape of the rows": tuple(logits.shape[:-1])}
    if isinstance(logits, LinearLogits):
        of_vocab |= {
            "scale": float(logits.scale),
            "softcap": float(logits.softcap or 0),
            "hidden": logits.hidden,
        }
    return [of_vocab, common]


def _best_of_shard(logits: torch.Tensor, call: _Call) -> _Best:
    """Its ids count from the shard's first column."""
    real = logits[..., : call.columns.width]
    values, ids = largest(real, call.k)
    if not call.log_probs:
        return _Best(values, ids, None)
    request = backend.Reduction("logsumexp", (real.ndim - 1,), ("state",))
    state = backend.run(request, (real,), _logsumexp_params(call.temperature, values.dtype))["state"]
    return _Best(values, ids, state)


def _best_of_layer(layer: LinearLogits, call: _Call, placement: Placement) -> _Best:
    # `map` lets go of each chunk before the next is made.
    chunks = list(map(lambda chunk: _best_of_shard(chunk, call), dense_chunks(layer, placement)))  # noqa: C417

    def join(parts: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat(parts).view(*layer.shape[:-1], parts[0].shape[-1])

    states = [chunk.state for chunk in chunks if chunk.state is not None]
    values, ids = join([chunk.values for chunk in chunks]), join([chunk.ids for chunk in chunks])
    return _Best(values, ids, join(states) if states else None)


def _logsumexp_params(temperature: Scheduled, dtype: torch.dtype) -> backend.Params:
    rate = math.log2(math.e) / temperature
    if isinstance(rate, torch.Tensor):
        return {"rate": rate.to(dtype), "inverse_rate": (1 / rate).to(dtype)}
    return {"rate": rate, "inverse_rate": 1 / rate}


def _best_across_ranks(local: _Best, call: _Call, vocab: ProcessGroup) -> tuple[_Best, Coverage]:
    k, dtype = call.k, local.values.dtype
    # One message carries all. The ids go as the bits of floats, which are only ever copied.
    id_dtype = torch.int64 if dtype is torch.float64 else torch.int32
    fields = [local.values, local.ids.to(id_dtype).view(dtype)]
    if local.state is not None:
        fields.append(local.state)
    gathered, coverage = gather_with_columns(torch.cat(fields, -1), call.columns, vocab)

    # Ties go to the earlier candidate. So the shards are lined up by their starts, and the slots that fill up
    # a shard narrower than k go last, after any real -inf.
    slots = torch.arange(k, device=gathered.device)
    is_real = slots < coverage.widths[:, None]
    order = torch.where(is_real, coverage.starts[:, None] + slots, torch.inf).flatten().argsort()
    candidates = gathered[..., :k].movedim(0, -2).flatten(-2).index_select(-1, order)
    values, places = largest(candidates, k)

    local_ids = gathered[..., k : 2 * k].view(id_dtype).movedim(0, -2)
    ids = (local_ids + coverage.starts.long()[:, None]).flatten(-2).gather(-1, order[places])
    state = None
    if local.state is not None:
        params = _logsumexp_params(call.temperature, dtype)
        state = backend.merge("logsumexp", gathered[..., 2 * k :], params, ("state",))["state"]
    is_sound = coverage.fits() & (coverage.widths.sum() >= k)
    return _Best(values.where(is_sound, torch.nan), ids.where(is_sound, NO_ID), state), coverage


def _raise_any_fault(coverage: Coverage, k: int, mesh: Mesh) -> None:
    """It waits for the device. The ranks of `vocab` all find the same, and checks tell those of `batch`."""
    message = coverage.coverage_error()
    if message is None and k > coverage.classes():
        message = _past_the_vocabulary(k, coverage.classes())
    error = None if message is None else ValueError(message)
    if checks.active():
        checks.share_error("topk", mesh, coverage.starts, error)
    if error is not None:
        raise error


def _finish(best: _Best, temperature: Scheduled) -> torch.Tensor:
    if best.state is None:
        is_one = not isinstance(temperature, torch.Tensor) and temperature == 1
        return best.values if is_one else best.values / temperature
    top, total = best.state[..., :1], best.state[..., 1:]
    log_total = total.where(total < torch.inf, torch.nan).log()  # a row with +inf has no softmax
    # The maximum is taken off first, so that logits far from 0 lose no digits.
    return (best.values - top) / temperature - log_total
