"""Warnings about calls that work on virtual ranks, and that real backends can get wrong without a word."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _torch_internals
from ._call import Call
from ._faults import warn_at


def check_arguments(call: Call) -> None:
    share = call.share
    # Backends pack the list of these two into a buffer of their own.
    inputs = () if share.name == "reduce_scatter" else share.inputs
    outputs = () if share.name == "all_gather" else share.outputs
    if not all(map(_is_contiguous, (*inputs, *outputs))):
        _warn(
            call,
            "got a non-contiguous tensor. Real backends reject it, or use the wrong elements",
            "Pass a contiguous copy",
        )
    if share.terms.get("op") in ("MIN", "MAX"):
        with _torch_internals.Unobserved():
            # Looking at a tensor on the GPU would make the host wait.
            found = any(t.is_cpu and t.is_floating_point() and t.isnan().any() for t in call.sent.tensors)
        if found:
            _warn(
                call,
                f"got a NaN, which real backends can drop in ReduceOp.{share.terms['op']}",
                "Reduce `isnan()` separately, or use `nan_to_num` first",
            )


def check_layouts(calls: Sequence[Call]) -> None:
    """Look at matched calls together: gloo pairs the elements of these in the order of memory."""
    if calls[0].share.name not in ("all_reduce", "reduce", "broadcast"):
        return
    for tensors in zip(*(call.share.inputs or call.share.outputs for call in calls), strict=False):
        plain = [tensor.is_contiguous() for tensor in tensors]
        if not all(plain) and any(plain) and all(map(_is_contiguous, tensors)):
            _warn(
                calls[plain.index(False)],
                "got a channels-last tensor on some ranks only. Real backends pair the wrong elements",
                "Give it one memory format on all ranks",
            )


class InputWatch:
    """Notices a write to an input between a call and its wait, when a real backend may still read it."""

    def __init__(self, call: Call, *, overlaps: bool) -> None:
        self._call = call
        self._overlaps = overlaps
        self._versions = _torch_internals.versions(call.share.inputs)

    def check(self) -> None:
        call, inputs = self._call, self._call.share.inputs
        # Other work in flight writes without changing the version.
        hidden_writes = self._overlaps and all(tensor.is_cpu for tensor in inputs)
        if (
            call.by_torch
            or call.is_fake
            or (not hidden_writes and _torch_internals.versions(inputs) == self._versions)
        ):
            return
        # Views share a version, so only the values tell whether this part of the memory was written.
        with _torch_internals.Unobserved():
            intact = all(map(_same_bits, inputs, call.sent.open()))
        if not intact:
            _warn(
                call,
                "had its input changed before wait(). Real backends may send the old or new values",
                "Wait first, or pass a copy",
            )


def _is_contiguous(tensor: Tensor) -> bool:
    return (
        tensor.is_contiguous()
        or tensor.is_contiguous(memory_format=torch.channels_last)
        or tensor.is_contiguous(memory_format=torch.channels_last_3d)
    )


def _same_bits(tensor: Tensor, copy: Tensor) -> bool:
    fresh = tensor.clone(memory_format=torch.contiguous_format)
    return fresh.numel() == copy.numel() == 0 or torch.equal(*(_bytes(t) for t in (fresh, copy)))


def _bytes(contiguous: Tensor) -> Tensor:
    return contiguous.view(-1).view(torch.uint8)


def _warn(call: Call, problem: str, remedy: str) -> None:
    warn_at(call.site, f"{call.share.name} {problem}. {remedy}")
