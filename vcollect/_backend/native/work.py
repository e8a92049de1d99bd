"""What a native pass has to do for a request, in terms that both devices share."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vcollect._backend import layout, plans
from vcollect._backend.layout import Layout
from vcollect._backend.native import structs, variants
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import PASSES, TYPE_NAMES, Tensors
from vcollect._backend.requests import OF_ALL_ROWS, Map, Reduction, result_types

Allocation = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]
"""The shape, strides and dtype of a new tensor."""
Allocations = list[tuple[Any, Allocation]]
"""For each wanted result its name, or for each wanted output its index, in the order of a Job."""


class Work(NamedTuple):
    variant: Variant
    layout: Layout
    addresses: tuple[int | None, ...]
    """Of the inputs and then of any outputs, modulo `plans.ALIGNMENT`. An unwanted output has None."""
    results: tuple[str, ...] = ()
    """Of a reduction, in the order of a Job."""
    value_dtype: torch.dtype = torch.float32
    merges: bool = False

    @property
    def wants_totals(self) -> bool:
        return not OF_ALL_ROWS.isdisjoint(self.results)

    @property
    def present(self) -> list[bool]:
        return [address is not None for address in self.addresses]


def of_reduction(request: Reduction, inputs: Tensors) -> tuple[Work, Allocations] | None:
    """The work and its results. None if no native kernel takes such tensors."""
    first, types = inputs[0], result_types(request, inputs)
    if request.merges:
        variant = variants.merging_variant(request.name) if first.dtype is torch.float32 else None
        rows = first.shape[1:-1].numel()
        described = layout.describe((rows, len(first)), [(1, rows)], (1,), columns=False)
    else:
        variant = variants.variant_for(request.name, [x.dtype for x in inputs], request.transform)
        strides = [x.stride() for x in inputs]
        described = layout.describe(first.shape, strides, request.dims, columns=PASSES[request.name].columns)
    value_dtype = request.dtype or torch.float32
    if variant is None or value_dtype not in TYPE_NAMES or not fits_a_job(described):
        return None
    assert value_dtype is torch.float32 or not variant.spec.saved_fields, "a loss is never narrower"
    names = [field.name for field in structs.read("job.h", "Results").fields if field.name in types]
    work = Work(variant, described, _addresses(inputs), tuple(names), value_dtype, request.merges)
    return work, [(name, contiguous(*types[name])) for name in names]


def of_map(request: Map, inputs: Tensors) -> tuple[Work, Allocations] | None:
    """The work and its outputs. None if no native kernel takes such tensors."""
    dtypes = [*[x.dtype for x in inputs], *request.dtypes]
    variant = variants.variant_for(request.name, dtypes, request.transform)
    addresses, strides = list(_addresses(inputs)), [x.stride() for x in inputs]
    outputs: Allocations = []
    for index, (like, dtype) in enumerate(zip(inputs, request.dtypes, strict=False)):
        is_new = dtype is not None and not request.overwrite
        strides.append((torch.empty_like(like, device="meta") if is_new else like).stride())
        addresses.append(0 if is_new else None if dtype is None else addresses[index])
        if dtype is not None:
            outputs.append((index, (tuple(like.shape), strides[-1], dtype)))
    shape = inputs[0].shape if request.width is None else (*inputs[0].shape[:-1], request.width)
    described = layout.describe(shape, strides, request.dims, columns=PASSES[request.name].columns)
    if variant is None or not fits_a_job(described):
        return None
    return Work(variant, described, tuple(addresses)), outputs


def fits_a_job(described: Layout) -> bool:
    return described.ndim <= structs.constant("job.h", "kMaxDims")


def _addresses(tensors: Tensors) -> tuple[int | None, ...]:
    return tuple(x.data_ptr() % plans.ALIGNMENT for x in tensors)


def contiguous(shape: Sequence[int], dtype: torch.dtype) -> Allocation:
    return tuple(shape), torch.empty(tuple(shape), device="meta").stride(), dtype
