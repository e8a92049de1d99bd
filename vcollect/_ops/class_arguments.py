"""Checks the arguments of a loss over rows of logits, and runs it, on ordinary tensors or DTensors."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch.distributed import ProcessGroup

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.columns import columns_of
from vcollect._ranks.sharding import Sharding, gradient_scale, mesh_of

from . import arguments, class_loss, dtensors
from .autograd import is_recorded
from .class_loss import Call, Loss

REDUCTIONS = ("mean", "sum", "none")
Denominator = float | torch.Tensor | None


class Checked(NamedTuple):
    call: Call
    selector: torch.Tensor | None
    """int64 labels, or a mask of bytes in which 2 stands for anything but 0 and 1."""
    denominator: torch.Tensor | None


def run(
    name: str,
    loss: Callable[[], Loss],
    logits: dict[str, torch.Tensor],
    selector: torch.Tensor | None,
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
) -> tuple[torch.Tensor, ...]:
    """The results of `name`. `loss` checks its own options, and `logits` go by their arguments' names."""
    tensors = list(logits.values())
    if any(arguments.is_dtensor(x) for x in tensors):
        split = dtensors.Split(
            logits, sharding, reduction, rows=("target" if len(tensors) == 1 else "mask", selector)
        )
        results = run(
            name,
            loss,
            dict(zip(logits, split.locals, strict=True)),
            split.rows,
            reduction,
            dtensors.whole(denominator),
            split.sharding,
        )
        return tuple(split.per_row(x) if reduction == "none" else split.replicated(x) for x in results)

    mesh = mesh_of(sharding)

    def check_all() -> Checked:
        for argument, x in logits.items():
            arguments.floating(argument, x)
        shapes = {argument: x.shape for argument, x in logits.items()}
        arguments.same_device(next(iter(logits)), tensors[0], list(logits)[-1], tensors[-1])
        dtype = backend.state_dtype(*[x.dtype for x in tensors])
        return check(loss(), shapes, tensors[0], dtype, selector, reduction, denominator, sharding, *mesh)

    checked = checks.validate(
        name,
        mesh,
        tensors[0],
        check_all,
        lambda found: facts(found, tensors, tensors[0].shape[:-1], sharding),
    )
    for argument, x in logits.items():
        checks.expect_shards(argument, x, (-1,), mesh[0])
    return class_loss.compute(checked.call, tensors, checked.selector, checked.denominator)


def check(
    loss: Loss,
    shapes: dict[str, torch.Size],
    like: torch.Tensor,
    dtype: torch.dtype,
    selector: torch.Tensor | None,
    reduction: str,
    denominator: Denominator,
    sharding: Sharding | None,
    vocab: ProcessGroup | None,
    batch: ProcessGroup | None,
) -> Checked:
    """Checks what every loss takes. `shapes` are those of the logits, and `like` is on their device."""
    arguments.choice("reduction", reduction, REDUCTIONS)
    (name, shape), (other_name, other) = next(iter(shapes.items())), list(shapes.items())[-1]
    if not shape or not other:
        raise ValueError(
            f"{other_name if shape else name} is a scalar; expected the classes on the last dimension"
        )
    padded = sharding is not None and sharding.vocab_size is not None and vocab is None
    if shape[:-1] != other[:-1] or (shape[-1] != other[-1] and not padded):
        raise ValueError(
            f"{name} has shape {tuple(shape)} and {other_name} {tuple(other)}; expected one shape"
        )
    columns = columns_of(sharding, vocab, min(shape[-1], other[-1]))
    if vocab is None and columns.width == 0:
        raise ValueError(
            f"{name} has shape {tuple(shape)}; expected at least one class on the last dimension"
        )
    if loss.ignore_index is not None:
        selector = _labels(selector, shape, like)
    elif selector is not None:
        selector = _mask(selector, shape, like)
    call = Call(loss, reduction, dtype, columns, vocab, batch, gradient_scale(sharding, vocab, batch))
    return Checked(call, selector, _denominator(denominator, reduction, like, dtype))


def facts(
    checked: Checked, tensors: Sequence[torch.Tensor | None], rows: Sequence[int], sharding: Sharding | None
) -> list[checks.Facts]:
    """What the ranks of `vocab`, and of `batch`, have to agree on. `tensors` are the floating inputs."""
    call, loss = checked.call, checked.call.loss
    common: checks.Facts = {
        "the dtypes": [None if x is None else x.dtype for x in tensors],
        "the device type": [None if x is None else x.device.type for x in tensors],
        "temperature": loss.temperature,
        "label_smoothing" if loss.ignore_index is not None else "beta or reverse": (
            loss.option,
            loss.swapped,
        ),
        "ignore_index": loss.ignore_index,
        "reduction": call.reduction,
        "denominator": None if checked.denominator is None else checked.denominator.item(),
        "vocab_size": call.columns.vocab_size,
        "grad_sync": None if sharding is None else sharding.grad_sync,
        "which gradients are needed": [x is not None and is_recorded(x) for x in tensors],
    }
    chosen = "mask" if loss.ignore_index is None else "target"
    return [{**common, "the shape of the rows": tuple(rows), chosen: checked.selector}, common]


def _per_row(name: str, value: torch.Tensor, shape: torch.Size, like: torch.Tensor) -> None:
    arguments.tensor(name, value)
    arguments.same_device(name, value, "the logits", like)
    if value.shape != shape[:-1]:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected {tuple(shape[:-1])}, that of the logits "
            "without their last dimension, the classes"
        )


def _labels(target: torch.Tensor | None, shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    arguments.tensor("target", target)
    assert target is not None
    if target.is_floating_point() or target.is_complex() or target.dtype is torch.bool:
        raise TypeError(f"target has dtype {target.dtype}; expected integer class ids")
    _per_row("target", target, shape, like)
    return target.long()


def _mask(mask: torch.Tensor, shape: torch.Size, like: torch.Tensor) -> torch.Tensor:
    _per_row("mask", mask, shape, like)
    if mask.dtype is torch.bool:
        return mask.to(torch.uint8)
    return (mask != 0).to(torch.uint8) * 2 - (mask == 1).to(torch.uint8)


def _denominator(
    value: Denominator, reduction: str, like: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor | None:
    if value is None:
        return None
    if reduction != "mean":
        raise ValueError(f"denominator is given with reduction {reduction!r}; expected 'mean'")
    if isinstance(value, torch.Tensor):
        arguments.tensor("denominator", value)
        if value.numel() != 1 or value.is_complex() or value.requires_grad:
            raise ValueError(
                "denominator is a tensor that is not one real number, or that requires a gradient"
            )
        if value.device == like.device or value.device.type != "cpu":
            arguments.same_device("denominator", value, "the logits", like)
            return value.reshape(()).to(dtype)
        value = value.item()
    number = arguments.number("denominator", value, "a positive number", lambda x: 0 <= x < torch.inf)
    return like.new_full((), number, dtype=dtype)
