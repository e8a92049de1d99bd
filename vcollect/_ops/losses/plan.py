"""Checks the arguments that every loss takes, and plans its passes."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ops import arguments, schedules
from vcollect._ops.autograd import Mode, is_recorded
from vcollect._ops.exchange import raises_on_data
from vcollect._ops.losses import row_arguments
from vcollect._ops.losses.backward import Gradient, Steps
from vcollect._ops.losses.loss import Loss
from vcollect._ops.losses.row_arguments import Denominator
from vcollect._ranks import checks
from vcollect._ranks.columns import Columns, Coverage, columns_of
from vcollect._ranks.sharding import Placement, gradient_scale

REDUCTIONS = ("mean", "sum", "none")
_MOST_CLASSES = 2**24  # as many as a float32 can number


class Read(NamedTuple):
    """One pass over this rank's logits."""

    planned: backend.Planned
    results: tuple[str, ...]
    """What is wanted of the whole rows. With a split vocabulary, the merge of its states gives this."""


class LossPlan(NamedTuple):
    loss: Loss
    reduction: str
    dtype: torch.dtype
    columns: Columns
    gradient_scale: int
    is_padded: bool
    """Whether any logits have more than `columns.width` columns."""
    has_picks: bool
    """Whether the labels are K ids for each row."""
    per_row: bool
    """Whether the passes give each row's outputs, and leave any reduction to `formula.reduce`."""
    params: dict[str, Any]
    """Those that are the same for every call."""
    reads: tuple[Read, ...] = ()
    raises_on_data: bool = False
    mode: Mode | None = None
    gradient: Gradient | None = None
    """For a call that is recorded."""
    steps: Steps | None = None
    """Those of `picks` in forward, for untraced calls."""


class Call(NamedTuple):
    """A plan, and the ranks that this call runs it on."""

    name: str
    plan: LossPlan
    vocab: ProcessGroup | None
    batch: ProcessGroup | None
    coverages: list[Coverage | None] | None = None
    """Given if `formula.finish` follows the passes. They leave it what it needs to explain a fault."""


def by_name(logits: Sequence[Any], names: Sequence[str]) -> dict[str, Any]:
    """For messages, in the order of the public functions' arguments: the student before the teacher."""
    return {name: logits[names.index(name)] for name in sorted(names)}


def plan_for_logits(
    untraced: bool,
    first: torch.Tensor,
    second: torch.Tensor | None,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator_tensor: torch.Tensor | None,
    logit_names: tuple[str, ...],
    has_formula: bool,
    reduction: str,
    denominator_number: float | None,
    placement: Placement,
    describe: Callable[..., Loss],
    *options: Any,
) -> LossPlan:
    """The `make` of `planning.find`."""
    named = by_name((first, second), logit_names)
    for name, x in named.items():
        arguments.floating(name, x)
    names, logits = list(named), tuple([named[name] for name in logit_names])
    arguments.same_device(names[0], named[names[0]], names[-1], named[names[-1]])
    dtype = backend.state_dtype(*[x.dtype for x in logits])
    denominator = denominator_number if denominator_tensor is None else denominator_tensor
    shapes = {name: x.shape for name, x in named.items()}
    loss = describe(dtype, *[schedules.placed(option, first) for option in options])
    per_row = has_formula or reduction == "none"
    plan = check(loss, shapes, first, dtype, labels, mask, reduction, denominator, placement, per_row)

    raises, recorded = raises_on_data(first, untraced), is_recorded(*logits)
    if per_row:
        results = ["values"]
    elif placement.batch_ranks > 1:
        results = ["totals"]
    else:
        results = ["loss", "divisor"] if raises or recorded else ["loss"]
    results += ["saved"] * (recorded or plan.has_picks) + ["row_status"] * (raises or has_formula)
    inputs = without_padding(logits, plan) if untraced else None
    reads = plan_reads(plan, first.ndim, inputs, tuple(results))
    plan = plan._replace(
        reads=reads, raises_on_data=raises, mode=Mode(untraced, recorded), steps={} if untraced else None
    )
    if not recorded:
        return plan
    needed = [x.requires_grad for x in logits]
    request = gradient_request(plan, [x.dtype for x in logits], first.ndim, needed)
    value_shapes = [first.shape[:-1] if per_row else ()] * len(loss.upstream)
    if labels is not None and plan.has_picks:
        value_shapes[0] = labels.shape
    constants = {**plan.params, "needs_grad_p": needed[loss.p_index]}
    values_as = tuple([(shape, dtype, first.device) for shape in value_shapes])
    return plan._replace(gradient=Gradient(request, constants, values_as))


def gradient_request(
    plan: LossPlan,
    dtypes: Sequence[torch.dtype],
    ndim: int,
    needed: Sequence[bool],
    *,
    overwrite: bool = False,
) -> backend.Map:
    """The one pass that gives the gradient of each of the logits that is `needed`."""
    wanted = tuple([dtype if needed[index] else None for index, dtype in enumerate(dtypes)])
    loss, width = plan.loss, plan.columns.width if plan.is_padded else None
    return backend.Map(f"{loss.passes[-1]}.gradient", (ndim - 1,), wanted, loss.transform, width, overwrite)


def plan_reads(
    plan: LossPlan, ndim: int, inputs: backend.Tensors | None, results: tuple[str, ...]
) -> tuple[Read, ...]:
    """The passes that give `results` from logits of `ndim` dimensions. `backend.plan` describes `inputs`."""
    loss, reads = plan.loss, []
    for name in loss.passes:
        wanted = results if name == loss.passes[-1] else ("saved",)
        local = ("state",) if plan.params["vocab_ranks"] > 1 else wanted
        request = backend.Reduction(name, (ndim - 1,), local, None, loss.transform)
        reads.append(Read(backend.plan(request, inputs, plan.params), wanted))
    return tuple(reads)


def check(
    loss: Loss,
    shapes: Mapping[str, torch.Size],
    like: torch.Tensor,
    dtype: torch.dtype,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    reduction: str,
    denominator: Denominator,
    placement: Placement,
    per_row: bool,
) -> LossPlan:
    """A plan with no reads yet. `shapes` are those of the logits, and `like` is on their device."""
    arguments.choice("reduction", reduction, REDUCTIONS)
    shape, columns = _check_shapes(shapes, placement)
    has_picks = False
    if loss.labels_name is not None:
        has_picks = row_arguments.check_labels(loss.labels_name, labels, shape, like, loss.takes_picks)
    if (has_picks or "argmax" in loss.outputs) and (
        columns.vocab_size or columns.start + columns.width
    ) > _MOST_CLASSES:
        raise ValueError(f"argmax and several ids for each row take at most {_MOST_CLASSES} classes")
    if mask is not None:
        row_arguments.check_per_row("mask", mask, shape, like)
    row_arguments.check_denominator(denominator, reduction, like, dtype)
    # What is not here, a call gives or its forward pass finds.
    params = {
        "vocab_start": columns.start,
        "shard_width": columns.width,
        "vocab_ranks": placement.vocab_ranks,
        "by_row_count": reduction == "mean" and denominator is None,
        "has_mask": mask is not None or has_picks,
        "mask_is_bool": mask is not None and mask.dtype is torch.bool and not has_picks,
        **{name: x.to(dtype) if isinstance(x, torch.Tensor) else x for name, x in loss.params.items()},
    }
    is_smoothed = isinstance(smoothing := params.get("label_smoothing"), torch.Tensor) or smoothing
    if placement.vocab_ranks == 1 or columns.vocab_size is not None or not is_smoothed:
        params["classes"] = columns.vocab_size or columns.width
    if denominator is None or per_row:
        params["denominator"] = 1.0
    if labels is None:
        params["labels"] = None
    if mask is None and not has_picks:
        params["mask"] = None
    if per_row:
        params["divisor"] = None
    is_padded = any([each[-1] != columns.width for each in shapes.values()])  # noqa: C419 (for torch.compile)
    return LossPlan(
        loss, reduction, dtype, columns, gradient_scale(placement), is_padded, has_picks, per_row, params
    )


def _check_shapes(shapes: Mapping[str, torch.Size], placement: Placement) -> tuple[torch.Size, Columns]:
    (name, shape), (other_name, other) = next(iter(shapes.items())), list(shapes.items())[-1]
    if not shape or not other:
        raise ValueError(
            f"{other_name if shape else name} is a scalar; expected the classes on the last dimension"
        )
    padded = placement.vocab_size is not None and placement.vocab_ranks == 1
    if shape[:-1] != other[:-1] or (shape[-1] != other[-1] and not padded):
        raise ValueError(
            f"{name} has shape {tuple(shape)} and {other_name} {tuple(other)}; expected one shape"
        )
    columns = columns_of(placement, min(shape[-1], other[-1]))
    if placement.vocab_ranks == 1 and columns.width == 0:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; expected at least one class on the last dimension"
        )
    return shape, columns


def without_padding(logits: backend.Tensors, plan: LossPlan) -> backend.Tensors:
    return tuple([x[..., : plan.columns.width] for x in logits]) if plan.is_padded else logits


def facts(
    plan: LossPlan,
    named: Mapping[str, torch.Tensor | None],
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator: Denominator,
    placement: Placement,
) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on. The first of `named` has the rows."""
    floats = list(named.values())
    assert floats[0] is not None
    per_call = row_arguments.for_kernels(labels, mask, denominator, floats[0], plan.dtype)
    given = None if denominator is None else torch.as_tensor(per_call["denominator"], dtype=plan.dtype).item()
    common: checks.Facts = {
        "the dtypes": [None if x is None else x.dtype for x in floats],
        "the device type": [None if x is None else x.device.type for x in floats],
        **plan.loss.options,
        "reduction": plan.reduction,
        "denominator": given,
        "vocab_size": plan.columns.vocab_size,
        "grad_sync": placement.grad_sync,
        "which gradients are needed": [x is not None and is_recorded(x) for x in floats],
    }
    per_row = {plan.loss.labels_name or "ids": per_call.get("labels"), "mask": per_call.get("mask")}
    return [{**common, "the shape of the rows": tuple(floats[0].shape[:-1]), **per_row}, common]
