"""The arguments that say which rows count, and for how much: labels, mask and denominator.

Each has a check, which is part of a plan, and a conversion to what a kernel takes, which every call makes.
"""

import numpy as np
import torch

from vcollect._ops import arguments

Denominator = float | torch.Tensor | None


def as_label(ignore_index: int) -> int:
    """One that no int64 can equal becomes the lowest int64."""
    return ignore_index if torch.compiler.is_compiling() or -(2**63) <= ignore_index < 2**63 else -(2**63)


def check_labels(
    name: str, labels: torch.Tensor | None, shape: torch.Size, like: torch.Tensor, takes_picks: bool = False
) -> bool:
    """Returns whether they are K ids for each row. `check_per_row` describes the rest."""
    arguments.tensor(name, labels)
    assert labels is not None
    if labels.is_floating_point() or labels.is_complex() or labels.dtype is torch.bool:
        raise TypeError(f"{name} has dtype {labels.dtype}; expected integer class ids")
    if not takes_picks or labels.ndim != len(shape):
        check_per_row(name, labels, shape, like)
        return False
    arguments.same_device(name, labels, "the logits", like)
    if labels.shape[:-1] != shape[:-1] or not labels.shape[-1]:
        raise ValueError(
            f"{name} has shape {tuple(labels.shape)}; expected {tuple(shape[:-1])}, that of the logits "
            "without their last dimension, and then at least one id"
        )
    return True


def check_per_row(name: str, value: torch.Tensor, shape: torch.Size, like: torch.Tensor) -> None:
    """`shape` is that of the logits, and `like` is on their device."""
    arguments.tensor(name, value)
    arguments.same_device(name, value, "the logits", like)
    if value.shape != shape[:-1]:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected {tuple(shape[:-1])}, that of the logits "
            "without their last dimension, the classes"
        )


def as_number_if_possible(denominator: Denominator, like: torch.Tensor) -> Denominator:
    """Unwraps a numpy scalar, and a CPU tensor where the logits are elsewhere."""
    if isinstance(denominator, (np.integer, np.floating)):
        return float(denominator)
    if not isinstance(denominator, torch.Tensor) or not isinstance(like, torch.Tensor) or like.is_cpu:
        return denominator
    is_number = (
        denominator.numel() == 1 and not denominator.requires_grad and not arguments.is_dtensor(denominator)
    )
    return denominator.item() if denominator.is_cpu and is_number else denominator


def check_denominator(value: Denominator, reduction: str, like: torch.Tensor, dtype: torch.dtype) -> None:
    if value is None:
        return
    if reduction != "mean":
        raise ValueError(f"denominator is given with reduction {reduction!r}; expected 'mean'")
    if not isinstance(value, torch.Tensor):
        expected = f"a positive number that fits a {str(dtype).removeprefix('torch.')}"
        arguments.number("denominator", value, expected, lambda x: 0 <= x <= torch.finfo(dtype).max)
        return
    arguments.tensor("denominator", value)
    if value.numel() != 1 or value.is_complex() or value.requires_grad:
        raise ValueError("denominator is a tensor that is not one real number, or that requires a gradient")
    arguments.same_device("denominator", value, "the logits", like)


def for_plan(denominator: Denominator) -> tuple[torch.Tensor | None, object]:
    """The denominator as a tensor or as an option. A count of tokens changes at every step, so all valid
    numbers share one plan."""
    if isinstance(denominator, torch.Tensor):
        return denominator, None
    is_usual = (
        isinstance(denominator, (int, float))
        and not isinstance(denominator, bool)
        and 0 <= denominator < 1e38
    )
    return None, 1 if is_usual else denominator


def for_kernels(
    labels: torch.Tensor | None,
    mask: torch.Tensor | None,
    denominator: Denominator,
    like: torch.Tensor,
    dtype: torch.dtype,
) -> dict[str, torch.Tensor | float]:
    """The parameters for those of the checked arguments that are given. `dtype` is that of the loss."""
    params: dict[str, torch.Tensor | float] = {}
    if labels is not None:
        params["labels"] = (labels if labels.dtype is torch.int64 else labels.long()).contiguous()
    if mask is not None:
        params["mask"] = (mask if mask.dtype is torch.bool else _as_bytes(mask)).contiguous()
    if isinstance(denominator, torch.Tensor):
        params["denominator"] = denominator.reshape(()).to(dtype)
    elif denominator is not None:
        # A compiled graph takes any number as a tensor, and would take each float as a new constant.
        compiling = torch.compiler.is_compiling()
        params["denominator"] = (
            like.new_full((), float(denominator), dtype=dtype) if compiling else float(denominator)
        )
    return params


def _as_bytes(mask: torch.Tensor) -> torch.Tensor:
    """2 stands for anything but 0 and 1."""
    return (mask != 0).to(torch.uint8) * 2 - (mask == 1).to(torch.uint8)
