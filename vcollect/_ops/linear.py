"""Losses fused with the output layer: the public functions and their checks."""

from collections.abc import Callable
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.sharding import Sharding, resolve

from . import arguments, linear_chunks
from .autograd import is_recorded
from .cross_entropy import cross_entropy_loss
from .divergences import kl_loss
from .exchange import raises_on_data
from .linear_chunks import Layer
from .losses import Denominator, Loss, row_arguments
from .losses import plan as loss_plan
from .losses.plan import Call, LossPlan

_CHUNK_BYTES = {"cpu": 128 << 20}
_GPU_CHUNK_BYTES = 1088 << 20  # of logits and hidden states
# Each chunk costs a pass over the weight's fp32 gradient. At half of _ENOUGH_ROWS, that adds 4% to a KL.
_ENOUGH_ROWS, _MOST_ROWS = 4096, 8192
_USUAL_VOCAB_SIZE = 131072

Tensors = tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]


def linear_cross_entropy(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    target: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    chunk_size: int | None = None,
    reduce_hidden_grad: bool = True,
    ignore_index: int = -100,
    label_smoothing: float = 0.0,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`cross_entropy(F.linear(hidden, weight, bias), target)`, without the whole logits ever existing.

    The arguments not listed are those of `cross_entropy`.

    Args:
        hidden: [..., H], the same on every rank of `sharding.vocab`.
        weight: [classes, H], this rank's rows of the output layer.
        target: [...], global class ids.
        bias: [classes].
        chunk_size: How many rows have their logits at once, the same on every rank of `sharding.vocab`. By
            default, those that take about 1 GiB on a GPU, and if `weight` is whole and trained, up to its
            size more. A split vocabulary with no `vocab_size` is taken to have 131072 classes.
        reduce_hidden_grad: Whether to sum the gradient of `hidden` across `sharding.vocab`. Pass False if
            `hidden` has already been through `replicate`, or the like.
    """
    return _untraced(
        "linear_cross_entropy",
        lambda dtype: cross_entropy_loss(dtype, ignore_index, label_smoothing),
        {"": (hidden, weight, bias)},
        0,
        target,
        None,
        chunk_size,
        reduce_hidden_grad,
        reduction,
        denominator,
        sharding,
    )


def linear_kl_div(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    teacher_hidden: torch.Tensor,
    teacher_weight: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    teacher_bias: torch.Tensor | None = None,
    chunk_size: int | None = None,
    reduce_hidden_grad: bool = True,
    temperature: float = 1.0,
    reverse: bool = False,
    mask: torch.Tensor | None = None,
    reduction: str = "mean",
    denominator: Denominator = None,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`kl_div_with_logits` of two output layers, without the whole logits of either ever existing.

    **The teacher gets no gradient**, even if it requires one. Its H and dtype may differ from the student's.
    The other arguments are those of `linear_cross_entropy` and `kl_div_with_logits`.
    """
    return _untraced(
        "linear_kl_div",
        lambda dtype: kl_loss(dtype, temperature, reverse),
        {"": (hidden, weight, bias), "teacher_": (teacher_hidden, teacher_weight, teacher_bias)},
        0 if reverse is True else 1,  # KL(p ‖ q) takes p first
        None,
        mask,
        chunk_size,
        reduce_hidden_grad,
        reduction,
        denominator,
        sharding,
    )


def _untraced(*args: Any) -> torch.Tensor:
    """`_run`, at one break of a compiled graph. Traced, it breaks at many places, and crashes torch 2.11."""
    # Not as a decorator, which would import the compiler along with vcollect.
    return (torch.compiler.disable(_run) if torch.compiler.is_compiling() else _run)(*args)


def _run(
    name: str,
    describe: Callable[[torch.dtype], Loss],
    given: dict[str, Tensors],
    student_index: int,
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    chunk_size: int | None,
    reduce_hidden_grad: bool,
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
) -> torch.Tensor:
    """`given` has the student's tensors, then any teacher's, by the prefix of their arguments' names.

    `student_index` is the place of the student's logits among those that the loss takes.
    """
    (mesh, placement), hidden = resolve(sharding), given[""][0]
    denominator = row_arguments.beside(denominator, hidden)

    def check() -> tuple[LossPlan, list[Layer], int]:
        arguments.flag("reduce_hidden_grad", reduce_hidden_grad)
        layers = [_check_layer(prefix, *tensors, hidden) for prefix, tensors in given.items()]
        shapes = {
            f"{prefix}hidden @ {prefix}weight.T": torch.Size((*x.shape[:-1], len(weight)))
            for prefix, (x, weight, _) in given.items()
        }
        dtype = backend.state_dtype(*[layer.dtype for layer in layers])
        plan = loss_plan.check(
            describe(dtype), shapes, hidden, dtype, labels, mask, reduction, denominator, placement
        )
        reads = loss_plan.plan_reads(plan, 2, None, ("values", "row_status", "saved"), placement)
        plan = plan._replace(reads=reads, raises_on_data=raises_on_data(hidden))
        return plan, layers, _chunk_size(chunk_size, layers, plan.columns.vocab_size, mesh[0])

    def facts(found: tuple[LossPlan, list[Layer], int]) -> list[checks.Facts]:
        of_vocab, of_batch = loss_plan.facts(found[0], given[""], labels, mask, denominator, placement)
        return [
            {
                **of_vocab,
                "chunk_size": found[2],
                "reduce_hidden_grad": reduce_hidden_grad,
                **{f"{prefix}hidden": x for prefix, (x, _, _) in given.items()},
            },
            of_batch,
        ]

    plan, layers, rows = checks.validate(name, mesh, hidden, check, facts)
    for prefix, (_, weight, _) in given.items():
        checks.expect_shards(f"{prefix}weight", weight, (0,), mesh[0])
    per_call = row_arguments.for_kernels(labels, mask, denominator, hidden, plan.dtype)
    job = linear_chunks.Job(
        Call(name, plan, *mesh), layers[1:], student_index, per_call, rows, reduce_hidden_grad
    )
    return linear_chunks.compute(job, layers[0])


def _check_layer(
    prefix: str, hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, like: torch.Tensor
) -> Layer:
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
    dtypes = {_linear_dtype(x) for x in named.values()}
    if len(dtypes) > 1:
        found = ", ".join(f"{name} has dtype {x.dtype}" for name, x in named.items())
        raise TypeError(f"{found}; expected one dtype, as F.linear does")
    return Layer(hidden, weight, bias, dtypes.pop())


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


def _linear_dtype(x: torch.Tensor) -> torch.dtype:
    """The dtype in which `F.linear` takes x."""
    kind = x.device.type
    cast = (
        x.dtype is not torch.float64
        and torch.amp.is_autocast_available(kind)
        and torch.is_autocast_enabled(kind)
    )
    return torch.get_autocast_dtype(kind) if cast else x.dtype


def _chunk_size(
    given: int | None, layers: list[Layer], vocab_size: int | None, vocab: ProcessGroup | None
) -> int:
    if given is not None:
        if arguments.integer("chunk_size", given) < 1:
            raise ValueError(f"chunk_size is {given}; expected at least 1")
        return int(given)
    weight = layers[0].weight
    # Ranks that split the vocabulary have to make the same chunks, so their own widths must play no part.
    width = len(weight) if vocab is None else -(-(vocab_size or _USUAL_VOCAB_SIZE) // vocab.size())
    row_bytes = sum((width + layer.weight.shape[1]) * layer.dtype.itemsize for layer in layers)
    budget = _CHUNK_BYTES.get(weight.device.type, _GPU_CHUNK_BYTES)
    rows = min(_MOST_ROWS, budget // row_bytes)
    if weight.is_cuda and vocab is None and is_recorded(weight):
        # The weight's gradient is made after the last chunk has gone, so the chunks can have its memory too.
        rows = max(rows, min(_ENOUGH_ROWS, (budget + weight.nbytes) // row_bytes))
    return rows // 256 * 256 or max(rows, 1)  # whole tiles of a matrix product
