"""What each collective or message checks and computes, with no notion of threads or of who arrives when.

Each public function takes one rank's arguments, raises if they are wrong in themselves, and returns that
rank's `Share` of the collective. Ranks and roots are numbered within the group.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from ._agreement import Description
from ._faults import unsupported

Tensors = Sequence[Tensor]

_FOLDS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "SUM": torch.add,
    "AVG": torch.add,
    "PREMUL_SUM": torch.add,
    "PRODUCT": torch.mul,
    "MIN": torch.minimum,
    "MAX": torch.maximum,
    "BAND": torch.bitwise_and,
    "BOR": torch.bitwise_or,
    "BXOR": torch.bitwise_xor,
}


class Reduction(NamedTuple):
    """The name of a ``ReduceOp``, and the factor that PREMUL_SUM applies to this rank's input."""

    op: str
    factor: float | Tensor | None = None


@dataclass(slots=True)
class Share:
    """One rank's part in a collective. `Description` explains ``terms`` and ``details``."""

    name: str
    terms: dict[str, object]
    inputs: Tensors
    outputs: Tensors
    # From every rank's inputs to the values of every rank's outputs, which may come in any shape.
    combine: Callable[[Sequence[Tensors]], Sequence[Tensors]]
    details: dict[str, object] = field(default_factory=dict)
    # What a trace describes, where that is not the inputs or else the outputs.
    subject: Tensors = ()

    @property
    def description(self) -> Description:
        return Description(self.name, self.terms, self.details)


def send(tensor: Tensor, destination: int, tag: int) -> Share:
    """``destination`` is a global rank, for reports."""
    return _message("send", [tensor], [], {"dst": destination, "tag": tag})


def recv(tensor: Tensor, source: int | None, tag: int) -> Share:
    """``source`` is a global rank, for reports, or None for any."""
    return _message("recv", [], [tensor], {"src": "any" if source is None else source, "tag": tag})


def _message(name: str, inputs: Tensors, outputs: Tensors, details: dict[str, object]) -> Share:
    (tensor,) = inputs or outputs
    terms = _layout(name, [tensor])
    # Shapes may differ: torch's own pipelining receives a scalar into a vector.
    del terms["shape"]
    return Share(name, {"numel": tensor.numel()} | terms, inputs, outputs, lambda sent: sent, details)


def barrier() -> Share:
    return Share("barrier", {}, [], [], lambda sent: sent)


def broadcast(tensors: Tensors, rank: int, size: int, root: int) -> Share:
    terms = _layout("broadcast", tensors) | _root("broadcast", root, size)
    inputs, outputs = (tensors, ()) if rank == root else ((), tensors)
    return Share(
        "broadcast",
        terms,
        inputs,
        outputs,
        lambda sent: [() if r == root else sent[root] for r in range(size)],
    )


def all_reduce(tensors: Tensors, size: int, reduction: Reduction) -> Share:
    terms = _layout("all_reduce", tensors) | _op("all_reduce", reduction, tensors)
    inputs = _premultiply(tensors, reduction)
    return Share("all_reduce", terms, inputs, tensors, lambda sent: [_fold(sent, reduction.op)] * size)


def reduce(tensors: Tensors, rank: int, size: int, root: int, reduction: Reduction) -> Share:
    terms = _layout("reduce", tensors) | _op("reduce", reduction, tensors) | _root("reduce", root, size)

    def combine(sent: Sequence[Tensors]) -> Sequence[Tensors]:
        return _only_to(root, size, _fold(sent, reduction.op))

    return Share("reduce", terms, _premultiply(tensors, reduction), tensors if rank == root else (), combine)


def all_gather(outputs: Tensors, tensor: Tensor, rank: int, size: int) -> Share:
    terms = _ragged_layout("all_gather", "output", outputs, tensor, rank, size)
    return Share("all_gather", terms, [tensor], outputs, lambda sent: [[each[0] for each in sent]] * size)


def all_gather_coalesced(outputs: Sequence[Tensors], inputs: Tensors, size: int) -> Share:
    name = "all_gather_coalesced"
    terms = _layout(name, inputs)
    for column, tensor in zip(zip(*outputs, strict=True), inputs, strict=True):
        _check_list(name, "output", column, tensor, size)
    flat = [output for row in outputs for output in row]
    return Share(name, terms, inputs, flat, lambda sent: [[t for row in sent for t in row]] * size)


def all_gather_single(outputs: Tensors, inputs: Tensors, size: int) -> Share:
    terms = _layout("all_gather_single", inputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_fits("all_gather_single", "output", output, tensor, size * tensor.numel())
    return Share("all_gather_single", terms, inputs, outputs, lambda sent: [_stack(sent)] * size)


def gather(outputs: Tensors, tensor: Tensor, rank: int, size: int, root: int) -> Share:
    terms = _layout("gather", [tensor]) | _root("gather", root, size)
    if rank == root:
        _check_list("gather", "output", outputs, tensor, size)
    return Share("gather", terms, [tensor], outputs, lambda sent: _only_to(root, size, [s[0] for s in sent]))


def gather_single(output: Tensor, tensor: Tensor, rank: int, size: int, root: int) -> Share:
    terms = _layout("gather_single", [tensor]) | _root("gather_single", root, size)
    if rank == root:
        _check_fits("gather_single", "output", output, tensor, size * tensor.numel())
    outputs = [output] if rank == root else []
    return Share("gather_single", terms, [tensor], outputs, lambda sent: _only_to(root, size, _stack(sent)))


def scatter(output: Tensor, inputs: Tensors, rank: int, size: int, root: int) -> Share:
    terms = _layout("scatter", [output]) | _root("scatter", root, size)
    if rank == root:
        _check_list("scatter", "input", inputs, output, size)
    return Share("scatter", terms, inputs, [output], lambda sent: [[piece] for piece in sent[root]])


def reduce_scatter(output: Tensor, inputs: Tensors, rank: int, size: int, reduction: Reduction) -> Share:
    terms = _ragged_layout("reduce_scatter", "input", inputs, output, rank, size)
    terms |= _op("reduce_scatter", reduction, inputs)

    def combine(sent: Sequence[Tensors]) -> Sequence[Tensors]:
        flat = [[piece.view(-1) for piece in pieces] for pieces in sent]
        return [[total] for total in _fold(flat, reduction.op)]

    return Share("reduce_scatter", terms, _premultiply(inputs, reduction), [output], combine)


def reduce_scatter_single(outputs: Tensors, inputs: Tensors, size: int, reduction: Reduction) -> Share:
    name = "reduce_scatter_single"
    terms = _layout(name, inputs) | _op(name, reduction, inputs)
    for output, tensor in zip(outputs, inputs, strict=True):
        _check_fits(name, "input", tensor, output, size * output.numel())

    def combine(sent: Sequence[Tensors]) -> Sequence[Tensors]:
        totals = [total.view(size, total.numel() // size) for total in _fold(sent, reduction.op)]
        return [[total[r] for total in totals] for r in range(size)]

    return Share(name, terms, _premultiply(inputs, reduction), outputs, combine)


def all_to_all(outputs: Tensors, inputs: Tensors, size: int, name: str = "all_to_all") -> Share:
    if len(inputs) != size or len(outputs) != size:
        raise ValueError(
            f"{name}: got {len(inputs)} inputs and {len(outputs)} outputs, expected {size} of each"
        )
    # The pieces may have any sizes. Whether each fits its receiver shows when the ranks meet.
    terms = _layout(name, inputs[:1])
    del terms["shape"]
    for tensor in (*inputs, *outputs):
        _check_fits(name, "piece", tensor, inputs[0], tensor.numel())
    counts: dict[str, object] = {
        "sends": [t.numel() for t in inputs],
        "expects": [t.numel() for t in outputs],
    }
    return Share(name, terms, inputs, outputs, lambda sent: list(zip(*sent, strict=True)), counts)


def all_to_all_single(
    output: Tensor, tensor: Tensor, output_splits: Sequence[int], input_splits: Sequence[int], size: int
) -> Share:
    outputs = _split_rows("output", output, output_splits, size)
    inputs = _split_rows("input", tensor, input_splits, size)
    share = all_to_all(outputs, inputs, size, "all_to_all_single")
    share.subject = [tensor]
    return share


def _fold(sent: Sequence[Tensors], op: str) -> Tensors:
    """Reduce in rank order, whatever the order of arrival, so that every run gives the same bits."""
    totals = [functools.reduce(_FOLDS[op], column) for column in zip(*sent, strict=True)]
    if op == "AVG":
        return [torch.div(t, len(sent), rounding_mode="trunc" if _is_integral(t) else None) for t in totals]
    return totals


def _premultiply(tensors: Tensors, reduction: Reduction) -> Tensors:
    if reduction.factor is None:
        return tensors
    return [tensor.detach().clone().mul_(reduction.factor) for tensor in tensors]


def _stack(sent: Sequence[Tensors]) -> Tensors:
    return [torch.stack(column) for column in zip(*sent, strict=True)]


def _only_to(root: int, size: int, values: Tensors) -> Sequence[Tensors]:
    return [values if rank == root else () for rank in range(size)]


def _split_rows(role: str, tensor: Tensor, splits: Sequence[int], size: int) -> Tensors:
    if tensor.dim() == 0:
        raise ValueError(f"all_to_all_single: the {role} is a scalar, expected at least one dimension")
    rows = len(tensor)
    pieces = list(splits) or [rows // size] * size
    if len(pieces) != size or sum(pieces) != rows:
        how = f"as {pieces}" if splits else "evenly"
        raise ValueError(f"all_to_all_single: the {role}'s {rows} rows do not split {how} over {size} ranks")
    return tensor.detach().split(pieces)


def _is_integral(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex())


def _layout(name: str, tensors: Tensors) -> dict[str, object]:
    device = tensors[0].device if tensors else None
    for tensor in tensors:
        if tensor.layout != torch.strided:
            raise unsupported(f"{name} of a {tensor.layout} tensor")
        if not (tensor.is_cpu or tensor.is_cuda):
            raise unsupported(f"{name} on the device {tensor.device}")
        if hasattr(tensor, "placements"):
            raise TypeError(f"{name}: got a DTensor, expected a plain tensor such as its to_local()")
        if tensor.device != device:
            raise ValueError(f"{name}: got tensors on {device} and {tensor.device}, expected one device")
    return {
        "shape": tuple([tensor.shape for tensor in tensors]),
        "dtype": tuple([tensor.dtype for tensor in tensors]),
        "device": device,
    }


def _ragged_layout(
    name: str, role: str, pieces: Tensors, own: Tensor, rank: int, size: int
) -> dict[str, object]:
    """The terms for a list of one piece per rank. NCCL lets their sizes differ, if all ranks know them."""
    terms = _layout(name, [own])
    if len(pieces) != size or all(piece.numel() == own.numel() for piece in pieces):
        _check_list(name, role, pieces, own, size)
        return terms
    for member, piece in enumerate(pieces):
        _check_fits(name, role, piece, own, (own if member == rank else piece).numel())
    return terms | {"shape": tuple(piece.shape for piece in pieces)}


def _op(name: str, reduction: Reduction, tensors: Tensors) -> dict[str, object]:
    if reduction.op not in _FOLDS:
        raise unsupported(f"ReduceOp.{reduction.op}")
    for tensor in tensors if reduction.op in ("BAND", "BOR", "BXOR") else ():
        if not _is_integral(tensor):
            raise ValueError(f"{name}: ReduceOp.{reduction.op} got {tensor.dtype}, expected an integer dtype")
    return {"op": reduction.op}


def _root(name: str, root: int, size: int) -> dict[str, object]:
    if not 0 <= root < size:
        raise ValueError(f"{name}: the root is {root}, expected a rank from 0 to {size - 1}")
    return {"root": root}


def _check_list(name: str, role: str, tensors: Tensors, like: Tensor, size: int) -> None:
    if len(tensors) != size:
        raise ValueError(f"{name}: got {len(tensors)} {role} tensors, expected one per rank, {size}")
    for tensor in tensors:
        _check_fits(name, role, tensor, like, like.numel())


def _check_fits(name: str, role: str, tensor: Tensor, like: Tensor, numel: int) -> None:
    if (tensor.numel(), tensor.dtype, tensor.device) != (numel, like.dtype, like.device):
        raise ValueError(
            f"{name}: the {role} has {tensor.numel()} elements of {tensor.dtype} on {tensor.device}, "
            f"expected {numel} of {like.dtype} on {like.device}"
        )
