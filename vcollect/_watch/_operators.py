"""Describes a call of a ``c10d::`` operator in the terms of virtual ranks.

Every collective and message of a native process group goes through one of these operators, whether Python,
DDP's reducer or a functional collective makes it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from vcollect.virtual import _collectives as shares
from vcollect.virtual._agreement import Description

Arguments = SimpleNamespace
"""An operator's arguments by their names in its schema, with the caller's ``rank`` in the group, its ``size``
and its ``members``."""

_REDUCE_OPS = {op.value: name for name, op in dist.ReduceOp.RedOpType.__members__.items()}


def _op(a: Arguments) -> shares.Reduction:
    return shares.Reduction(_REDUCE_OPS[a.reduce_op.op()])


def _first(lists: list[list[torch.Tensor]]) -> list[torch.Tensor]:
    """Only the root of a gather or a scatter has a list."""
    return lists[0] if lists else []


# For each operator, its name in reports, and the rank's share in it.
OPERATORS: dict[str, tuple[str, Callable[[Arguments], shares.Share]]] = {
    "barrier": ("barrier", lambda a: shares.barrier()),
    "monitored_barrier_": ("monitored_barrier", lambda a: shares.barrier()),
    "broadcast_": ("broadcast", lambda a: shares.broadcast(a.tensors, a.rank, a.size, a.root_rank)),
    "allreduce_": ("all_reduce", lambda a: shares.all_reduce(a.tensors, a.size, _op(a))),
    "allreduce_coalesced_": ("all_reduce", lambda a: shares.all_reduce(a.tensors, a.size, _op(a))),
    "reduce_": ("reduce", lambda a: shares.reduce(a.tensors, a.rank, a.size, a.root_rank, _op(a))),
    "allgather_": (
        "all_gather",
        lambda a: shares.all_gather(a.output_tensors[0], a.input_tensors[0], a.rank, a.size),
    ),
    "allgather_coalesced_": (
        "all_gather_coalesced",
        lambda a: shares.all_gather_coalesced(a.output_lists, a.input_list, a.size),
    ),
    "_allgather_base_": (
        "all_gather_single",
        lambda a: shares.all_gather_single([a.output_tensor], [a.input_tensor], a.size),
    ),
    "allgather_into_tensor_coalesced_": (
        "all_gather_single",
        lambda a: shares.all_gather_single(a.outputs, a.inputs, a.size),
    ),
    "gather_": (
        "gather",
        lambda a: shares.gather(_first(a.output_tensors), a.input_tensors[0], a.rank, a.size, a.root_rank),
    ),
    "scatter_": (
        "scatter",
        lambda a: shares.scatter(a.output_tensors[0], _first(a.input_tensors), a.rank, a.size, a.root_rank),
    ),
    "reduce_scatter_": (
        "reduce_scatter",
        lambda a: shares.reduce_scatter(a.output_tensors[0], a.input_tensors[0], a.rank, a.size, _op(a)),
    ),
    "_reduce_scatter_base_": (
        "reduce_scatter_single",
        lambda a: shares.reduce_scatter_single([a.output_tensor], [a.input_tensor], a.size, _op(a)),
    ),
    "reduce_scatter_tensor_coalesced_": (
        "reduce_scatter_single",
        lambda a: shares.reduce_scatter_single(a.outputs, a.inputs, a.size, _op(a)),
    ),
    "alltoall_": ("all_to_all", lambda a: shares.all_to_all(a.output_tensors, a.input_tensors, a.size)),
    "alltoall_base_": (
        "all_to_all_single",
        lambda a: shares.all_to_all_single(
            a.output, a.input, a.output_split_sizes, a.input_split_sizes, a.size
        ),
    ),
    "send": ("send", lambda a: shares.send(a.tensors[0], a.members[a.dst], a.tag)),
    "recv_": ("recv", lambda a: shares.recv(a.tensors[0], a.members[a.src], a.tag)),
    "recv_any_source_": ("recv", lambda a: shares.recv(a.tensors[0], None, a.tag)),
}


def operators() -> list[str]:
    """The operators of this torch that take a process group, including any that `OPERATORS` lacks."""
    names = [name[6:] for name in torch._C._dispatch_get_all_op_names() if name.startswith("c10d::")]
    return [name for name in names if "." not in name and "process_group" in _defaults(name)]


@functools.cache
def _defaults(operator: str) -> dict[str, Any]:
    schema = getattr(torch.ops.c10d, operator).default._schema
    return {argument.name: argument.default_value for argument in schema.arguments}


def name_arguments(operator: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
    """The dispatcher leaves out the last arguments if they have their default values."""
    defaults = _defaults(operator)
    return Arguments(**defaults | dict(zip(defaults, args, strict=False)) | kwargs)


def tensors_in(values: Any) -> list[torch.Tensor]:
    """The tensors in nested lists. Every operator has its outputs first."""
    if isinstance(values, (list, tuple)):
        return [tensor for value in values for tensor in tensors_in(value)]
    return [values] if isinstance(values, torch.Tensor) else []


def describe(operator: str, arguments: Arguments) -> Description | None:
    """None for a call that virtual ranks refuse: one with bad arguments, or with sparse tensors."""
    try:
        name, share_of = OPERATORS[operator]
        share = share_of(arguments)
    except (ValueError, TypeError, LookupError, NotImplementedError):
        return None
    return Description(name, {label: _portable(term) for label, term in share.terms.items()}, share.details)


def name_only(operator: str) -> Description:
    return Description(OPERATORS[operator][0] if operator in OPERATORS else operator.strip("_"), {}, {})


def _portable(term: object) -> object:
    """A term in a form that JSON can carry, and that is the same on every rank that agrees."""
    if isinstance(term, torch.Size):
        return list(term)
    if isinstance(term, tuple):
        return tuple(map(_portable, term))
    if isinstance(term, torch.device):
        return term.type  # each real rank has its own GPU
    return str(term) if isinstance(term, torch.dtype) else term
