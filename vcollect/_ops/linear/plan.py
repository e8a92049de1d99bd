"""Checks the arguments of a loss over `LinearLogits`, and plans its chunks and its gradient."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from vcollect import _backend as backend
from vcollect import _tracing
from vcollect._ops import arguments, schedules
from vcollect._ops.autograd import is_recorded
from vcollect._ops.exchange import raises_on_data
from vcollect._ops.linear import layers
from vcollect._ops.linear.layers import Dtypes, prefix_of
from vcollect._ops.linear.logits import LinearLogits, Logits, data_of
from vcollect._ops.losses import Denominator, Loss
from vcollect._ops.losses import plan as loss_plan
from vcollect._ranks import checks
from vcollect._ranks.sharding import Placement

__all__ = ["EARLY", "LATE", "PER_ROW", "ChunkPlan", "facts", "make", "plan_reads", "prefix_of", "take_apart"]

EARLY = "early"
"""The loss is reduced, so each chunk's gradient is formed while its logits are there. Backward scales it."""
PER_ROW = "per row"
"""Only the hidden states are trained. Forward forms the gradient of each row's first output, and backward
scales the rows. If another output gets a gradient too, backward goes on as for LATE."""
LATE = "late"
"""Backward forms the gradient, and computes the logits again unless they were kept whole. fp16 always waits
for backward, since its gradient underflows without the loss scale."""

_SETTINGS = (
    "scale",
    "softcap",
    "round_logits",
    "skip_ignored",
    "accum_dtype",
    "chunk_size",
    "reduce_hidden_grad",
)
_RESULTS = "values", "row_status", "saved"


class ChunkPlan(NamedTuple):
    dtypes: tuple[Dtypes, ...]
    """For each of the logits, in the order of the kernels."""
    needs: tuple[bool, ...]
    """Which get a gradient, of the three tensors that `tensors_of` gives for each."""
    when: str | None
    """EARLY, PER_ROW, LATE, or None for no gradient."""
    chunk_size: int
    skip_ignored: bool
    accum_dtype: torch.dtype
    reduce_hidden_grad: bool
    # A stored graph may lack the rest.
    whole_size: int = 0
    """Up to this many rows, an EARLY call keeps all the logits instead, and so needs no accumulator."""
    usual_width: int = 0
    """The classes of a rank, as all ranks reckon them."""
    evens_chunks: bool = False
    """Whether the chunks may differ a little from `chunk_size`, so that the last is not a small one."""
    packs_hidden_grad: bool = False
    """Whether a gradient that backward has yet to scale takes no more memory than the result will."""


class LinearPlan(NamedTuple):
    loss: loss_plan.LossPlan
    chunks: ChunkPlan


def tensors_of(logits: Logits) -> tuple[Any, Any, Any]:
    """The hidden states, weight and bias. Dense logits take the place of the first."""
    return (
        (logits.hidden, logits.weight, logits.bias)
        if isinstance(logits, LinearLogits)
        else (logits, None, None)
    )


def take_apart(logits: Sequence[Logits]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    """The six tensors that `make` takes, and its `settings`."""
    tensors = *tensors_of(logits[0]), *(tensors_of(logits[1]) if len(logits) > 1 else (None, None, None))
    settings = [
        tuple([getattr(x, name) for name in _SETTINGS]) if isinstance(x, LinearLogits) else () for x in logits
    ]
    # A plan depends on these too: on the types since 1, 1.0 and True are equal, but not all are valid.
    types = tuple([type(value) for each in settings for value in each])
    return tensors, (tuple(settings), types, layers.autocast_dtype(tensors[0]))


def make(untraced: bool, *given: Any) -> LinearPlan:
    """The `make` of `planning.find`: the six tensors, then as `plan_for_logits` with `settings` first."""
    labels, mask, denominator_tensor, (settings, _, _), names, has_formula, reduction, number = given[6:14]
    placement, describe, *options = given[14:]
    logits = [
        LinearLogits(*given[3 * index : 3 * index + 3], **dict(zip(_SETTINGS, each, strict=True)))
        if each
        else given[3 * index]
        for index, each in enumerate(settings)
    ]
    named = loss_plan.by_name(logits, names)
    labelled = {_name_of_data(name, x): data_of(x) for name, x in named.items()}
    for name, x in labelled.items():
        arguments.floating(name, x)
    (first_name, like), last = next(iter(labelled.items())), list(labelled.items())[-1]
    arguments.same_device(*last, first_name, like)
    dtypes = {
        name: layers.check_layer(name, x) if isinstance(x, LinearLogits) else Dtypes(None, x.dtype)
        for name, x in named.items()
    }

    dtype = backend.state_dtype(*[each.logits for each in dtypes.values()])
    loss = _with_transform(describe, dtype, [schedules.placed(option, like) for option in options], logits)
    shapes = {_name_of_logits(name, x): x.shape for name, x in named.items()}
    denominator = number if denominator_tensor is None else denominator_tensor
    plan = loss_plan.check(loss, shapes, like, dtype, labels, mask, reduction, denominator, placement, True)
    plan = plan_reads(plan)._replace(raises_on_data=raises_on_data(like, untraced))

    needs = tuple(
        [
            isinstance(x, torch.Tensor)
            and is_recorded(x)
            and not (name == "teacher" and isinstance(each, LinearLogits))
            for name, each in zip(names, logits, strict=True)
            for x in tensors_of(each)
        ]
    )
    linear = [(x, dtypes[name]) for name, x in named.items() if isinstance(x, LinearLogits)]
    first, ordered = linear[0][0], tuple([dtypes[name] for name in names])
    sizes = layers.sizes(linear, placement, any(needs[1::3]), has_formula)
    chunks = ChunkPlan(
        ordered,
        needs,
        _when(plan, ordered, needs, has_formula),
        sizes.chunk,
        first.skip_ignored or linear[-1][0].skip_ignored,
        first.accum_dtype,
        first.reduce_hidden_grad,
        sizes.whole,
        sizes.usual_width,
        evens_chunks=all([x.chunk_size is None for x, _ in linear]),  # noqa: C419 (for torch.compile)
        packs_hidden_grad=True,
    )
    return LinearPlan(plan, chunks)


def plan_reads(plan: loss_plan.LossPlan) -> loss_plan.LossPlan:
    """Adds the passes over a chunk."""
    return plan._replace(reads=loss_plan.plan_reads(plan, 2, None, _RESULTS))


def _name_of_data(name: str, logits: Logits) -> str:
    return f"{prefix_of(name)}hidden" if isinstance(logits, LinearLogits) else name


def _name_of_logits(name: str, logits: Logits) -> str:
    prefix = prefix_of(name)
    return f"{prefix}hidden @ {prefix}weight.T" if isinstance(logits, LinearLogits) else name


def _with_transform(
    describe: Callable[..., Loss], dtype: torch.dtype, options: Sequence[Any], logits: Sequence[Logits]
) -> Loss:
    loss, params = describe(dtype, *options), layers.transform_params(logits)
    if not params:
        return loss
    options_of_all = {**loss.options, "scale and softcap": tuple(params.values())}
    return loss._replace(params={**loss.params, **params}, options=options_of_all, transform="softcap")


def _when(
    plan: loss_plan.LossPlan, dtypes: Sequence[Dtypes], needs: Sequence[bool], has_formula: bool
) -> str | None:
    if not any(needs):
        return None
    if _tracing.loses_backward() or _tracing.in_transform() or _tracing.in_forward_ad():
        return LATE  # whose inputs all pass through `autograd.apply`, which deals with these
    for index, each in enumerate(dtypes):
        if any(needs[3 * index : 3 * index + 3]) and (
            each.products is None or each.products is torch.float16
        ):
            return LATE
    # A compiled graph cannot run a formula inside the loop, and gives zeros for a gradient that is not used.
    compiling, loss = torch.compiler.is_compiling(), plan.loss
    if plan.reduction != "none" and not (has_formula and compiling):
        return EARLY
    has_logprob = loss.outputs[0] == "logprob" and not plan.has_picks and "kl" not in loss.outputs
    is_frozen = not any(needs[1::3]) and not any(needs[2::3])
    return PER_ROW if is_frozen and (len(loss.values) == 1 or (has_logprob and not compiling)) else LATE


def facts(
    plan: LinearPlan,
    named: Mapping[str, Logits],
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator: Denominator,
    placement: Placement,
) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on."""
    chunks, student = plan.chunks, dict(zip("hwb", tensors_of(next(iter(named.values()))), strict=True))
    of_vocab, of_batch = loss_plan.facts(plan.loss, student, labels, mask, denominator, placement)
    hiddens = {_name_of_data(name, x): x.hidden for name, x in named.items() if isinstance(x, LinearLogits)}
    options = {
        "round_logits": [each.logits for each in chunks.dtypes],
        "chunk_size": chunks.chunk_size,
        "skip_ignored": chunks.skip_ignored,
        "reduce_hidden_grad": chunks.reduce_hidden_grad,
        "when the gradient is formed": chunks.when,
    }
    return [{**of_vocab, **options, **hiddens}, of_batch]
