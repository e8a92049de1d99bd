"""Checks the arguments of a loss that is fused with the output layer, and chooses its chunks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.sharding import Placement

from . import arguments
from .autograd import is_recorded
from .exchange import raises_on_data
from .linear_chunks import Layer
from .losses import Denominator, Loss
from .losses import plan as loss_plan

_CHUNK_BYTES = {"cpu": 128 << 20}
_GPU_CHUNK_BYTES = 1088 << 20  # of logits and hidden states
# Each chunk costs a pass over the weight's fp32 gradient. At half of _ENOUGH_ROWS, that adds 4% to a KL.
_ENOUGH_ROWS, _MOST_ROWS = 4096, 8192
_USUAL_VOCAB_SIZE = 131072

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]
"""The hidden states, the weight and the bias of a layer."""
PREFIXES = ("", "teacher_")
"""Those of the student's arguments, and of any teacher's."""


class LinearPlan(NamedTuple):
    loss: loss_plan.LossPlan
    dtypes: tuple[torch.dtype, ...]
    """Those of the layers' matrix products."""
    chunk_size: int
    reduce_hidden_grad: bool


def make_plan(
    untraced: bool,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    teacher_hidden: Any,
    teacher_weight: Any,
    teacher_bias: torch.Tensor | None,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator_tensor: torch.Tensor | None,
    has_teacher: bool,
    autocast: torch.dtype | None,
    chunk_size: int | None,
    reduce_hidden_grad: bool,
    reduction: str,
    denominator_number: float | None,
    placement: Placement,
    describe: Callable[..., Loss],
    *options: Any,
) -> LinearPlan:
    """The `make` of `planning.find`."""
    arguments.flag("reduce_hidden_grad", reduce_hidden_grad)
    given = [(hidden, weight, bias), (teacher_hidden, teacher_weight, teacher_bias)][: 1 + has_teacher]
    layers = {
        prefix: Layer(*tensors, _check_layer(prefix, *tensors, hidden, autocast))
        for prefix, tensors in zip(PREFIXES, given, strict=False)
    }
    shapes = {
        f"{prefix}hidden @ {prefix}weight.T": torch.Size((*layer.hidden.shape[:-1], len(layer.weight)))
        for prefix, layer in layers.items()
    }
    dtypes = tuple(layer.dtype for layer in layers.values())
    dtype = backend.state_dtype(*dtypes)
    denominator = denominator_number if denominator_tensor is None else denominator_tensor
    plan = loss_plan.check(
        describe(dtype, *options), shapes, hidden, dtype, labels, mask, reduction, denominator, placement
    )
    reads = loss_plan.plan_reads(plan, 2, None, ("values", "row_status", "saved"), placement)
    plan = plan._replace(reads=reads, raises_on_data=raises_on_data(hidden, untraced))
    rows = _chunk_size(chunk_size, list(layers.values()), plan.columns.vocab_size, placement.vocab_ranks)
    return LinearPlan(plan, dtypes, rows, reduce_hidden_grad)


def facts(
    plan: LinearPlan,
    given: list[Tensors],
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator: Denominator,
    placement: Placement,
) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on."""
    of_vocab, of_batch = loss_plan.facts(plan.loss, given[0], labels, mask, denominator, placement)
    hiddens = {f"{prefix}hidden": tensors[0] for prefix, tensors in zip(PREFIXES, given, strict=False)}
    options = {"chunk_size": plan.chunk_size, "reduce_hidden_grad": plan.reduce_hidden_grad}
    return [{**of_vocab, **options, **hiddens}, of_batch]


def _check_layer(
    prefix: str,
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    like: torch.Tensor,
    autocast: torch.dtype | None,
) -> torch.dtype:
    """Returns the dtype of its matrix product."""
    named = {f"{prefix}hidden": hidden, f"{prefix}weight": weight}
    if bias is not None:
        named[f"{prefix}bias"] = bias
    for name, x in named.items():
        if arguments.is_dtensor(x):
            raise TypeError(f"{name} is a DTensor; expected an ordinary tensor. {_dtensor_advice(name)}")
        arguments.floating(name, x)
        arguments.same_device(name, x, "hidden", like)
    if (
        hidden.ndim == 0
        or weight.ndim != 2
        or hidden.shape[-1] != weight.shape[1]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = ", ".join(f"{name} has shape {tuple(x.shape)}" for name, x in named.items())
        raise ValueError(f"{shapes}; expected [..., H] and [classes, H], and [classes] for a bias")
    dtypes = {x.dtype if autocast is None or x.dtype is torch.float64 else autocast for x in named.values()}
    if len(dtypes) > 1:
        found = ", ".join(f"{name} has dtype {x.dtype}" for name, x in named.items())
        raise TypeError(f"{found}; expected one dtype, as F.linear does")
    return dtypes.pop()


def _dtensor_advice(name: str) -> str:
    """The placements do not tell FSDP2 from tensor parallelism, and each needs another remedy."""
    if name.endswith("hidden"):
        return f"Pass {name}.full_tensor()"
    return (
        f"Under FSDP2, make this call inside the forward of the module that owns it, or pass "
        f'{name}.full_tensor(grad_placements=[Partial("avg")] * {name}.device_mesh.ndim), with '
        'Sharding(batch=group, grad_sync="mean"). Under tensor parallelism, pass '
        f"{name}.to_local(), with Sharding(vocab={name}.device_mesh, vocab_size=len({name}))"
    )


def autocast_dtype(hidden: object) -> torch.dtype | None:
    """What `F.linear` would cast its inputs to, unless they are float64."""
    if not isinstance(hidden, torch.Tensor) or not torch.amp.is_autocast_available(
        kind := hidden.device.type
    ):
        return None
    return torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None


def _chunk_size(given: int | None, layers: list[Layer], vocab_size: int | None, vocab_ranks: int) -> int:
    if given is not None:
        if arguments.integer("chunk_size", given) < 1:
            raise ValueError(f"chunk_size is {given}; expected at least 1")
        return int(given)
    weight = layers[0].weight
    # Ranks that split the vocabulary have to make the same chunks, so their own widths must play no part.
    width = len(weight) if vocab_ranks == 1 else -(-(vocab_size or _USUAL_VOCAB_SIZE) // vocab_ranks)
    row_bytes = sum((width + layer.weight.shape[1]) * layer.dtype.itemsize for layer in layers)
    budget = _CHUNK_BYTES.get(weight.device.type, _GPU_CHUNK_BYTES)
    rows = min(_MOST_ROWS, budget // row_bytes)
    if weight.is_cuda and vocab_ranks == 1 and is_recorded(weight):
        # The weight's gradient is made after the last chunk has gone, so the chunks can have its memory too.
        rows = max(rows, min(_ENOUGH_ROWS, (budget + weight.nbytes) // row_bytes))
    return rows // 256 * 256 or max(rows, 1)  # whole tiles of a matrix product
