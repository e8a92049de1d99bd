"""Run a case on this rank's shards, and compare every rank with float64 on the whole tensors."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import vcollect as vc
from vcollect import _backend
from vcollect._cli.errors import UsageError
from vcollect._cli.output import dtype_text

RTOL = 1e-5
ATOL = 3e-6  # for one row
UNDERFLOW = 1e-36  # near the smallest normal fp32, where a kernel's exp may give 0
MASKED = -1e4  # a logit or log-probability at or below this stands for a probability of 0


class Dims(NamedTuple):
    """The dimensions of a tensor that are split with the rows and with the columns, where it has them."""

    rows: int | None = None
    columns: int | None = None


class Split(NamedTuple):
    """The groups over which the rows and the columns are split."""

    name: str
    rows: dist.ProcessGroup | None = None
    columns: dist.ProcessGroup | None = None

    @property
    def sharding(self) -> vc.Sharding:
        return vc.Sharding(
            vocab=self.columns, batch=self.rows, grad_sync=None if self.rows is None else "sum"
        )

    def take(self, whole: Tensor, dims: Dims) -> Tensor:
        """This rank's part of a tensor."""
        for dim, group in ((dims.rows, self.rows), (dims.columns, self.columns)):
            if dim is not None and group is not None:
                start, stop = vc.shard_range(whole.shape[dim], group)
                whole = whole.narrow(dim, start, stop - start)
        return whole


@dataclass(frozen=True)
class Case:
    """Whole CPU inputs, and one function of them in two forms. Each floating-point input gets a gradient.

    A value may be off by `atol + rtol * |value|`, and a gradient by `eps * |gradient| + RTOL * size`, with
    the eps of its dtype. The size is the gradient's own unless that is a difference of larger terms: then
    `gradient_sizes` gives it, from the float64 inputs, the float64 gradients and the upstream gradient.
    """

    operation: str
    name: str
    inputs: tuple[Tensor, ...]
    dims: tuple[Dims, ...]
    result_dims: Dims
    sharded: Callable[..., Tensor]  # (split, *shards)
    reference: Callable[..., Tensor]  # (*inputs in float64)
    atol: float = ATOL
    gradient_sizes: Callable[[Sequence[Tensor], Sequence[Tensor], Tensor], Sequence[Tensor]] | None = None
    rtol: float | Tensor = RTOL


@dataclass(frozen=True)
class Outcome:
    """One case on one split, at its worst over the ranks. The fields are the keys of the JSON."""

    operation: str
    input: str
    shape: tuple[int, ...]
    dtype: str
    split: str
    backend: str
    value: float | None
    value_error: float
    gradient_error: float
    share_of_tolerance: float
    failed_ranks: list[int]
    ok: bool


class Expected(NamedTuple):
    """A float64 reference and the error allowed in each of its elements."""

    values: Tensor
    tolerance: Tensor


class Reference(NamedTuple):
    upstream: Tensor
    value: Expected
    gradients: list[Expected]


def make_splits() -> list[Split]:
    """By rows, by columns, and by both if the ranks can form a grid. Every rank must call this."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    splits = [Split("rows", rows=dist.group.WORLD), Split("columns", columns=dist.group.WORLD)]
    height = max(n for n in range(1, math.isqrt(ranks) + 1) if ranks % n == 0)
    if height > 1:
        grid = torch.arange(ranks).view(height, -1)
        down = [dist.new_group(members) for members in grid.T.tolist()]
        across = [dist.new_group(members) for members in grid.tolist()]
        row, column = divmod(rank, ranks // height)
        splits.append(Split("both", rows=down[column], columns=across[row]))
    return splits


def applies(split: Split, case: Case) -> bool:
    dims = case.dims[0]
    return (split.rows is None or dims.rows is not None) and (
        split.columns is None or dims.columns is not None
    )


def compute_reference(case: Case) -> Reference:
    """The value and the gradients in float64, under a random upstream gradient that every rank shares."""
    inputs = [x.detach().double().requires_grad_() if x.is_floating_point() else x for x in case.inputs]
    value = case.reference(*inputs)
    upstream = torch.rand(value.shape, generator=torch.Generator().manual_seed(0)) + 0.5
    upstream = upstream.to(case.inputs[0].dtype).double()  # a 16-bit result must receive it unchanged
    gradients = torch.autograd.grad(value, [x for x in inputs if x.requires_grad], upstream)
    value, inputs = value.detach(), [x.detach() for x in inputs]
    # Infinities and NaNs would agree, whatever had been computed.
    if not value.isfinite().any() and not any(g.nan_to_num(0, 0, 0).any() for g in gradients):
        raise UsageError(
            f"{case.name}: nothing to compare, since {case.operation} has no finite value there, and no "
            "gradient but 0, infinity or NaN"
        )
    sizes = case.gradient_sizes(inputs, gradients, upstream) if case.gradient_sizes else map(abs, gradients)
    formats = [torch.finfo(x.dtype) for x in case.inputs if x.is_floating_point()]
    expected = [
        Expected(gradient, form.eps * gradient.abs() + RTOL * size + max(UNDERFLOW, form.tiny * form.eps))
        for gradient, size, form in zip(gradients, sizes, formats, strict=True)
    ]
    return Reference(upstream, Expected(value, case.atol + case.rtol * value.abs()), expected)


def check(case: Case, reference: Reference, split: Split, device: torch.device) -> Outcome:
    """Run forward and backward on this rank. Every rank must call this, and gets the same verdict."""
    shards = [
        split.take(x, dims).to(device, copy=True) for x, dims in zip(case.inputs, case.dims, strict=True)
    ]
    leaves = [shard.requires_grad_() for shard in shards if shard.is_floating_point()]
    leaf_dims = [dims for shard, dims in zip(shards, case.dims, strict=True) if shard.requires_grad]
    value = case.sharded(split, *shards)
    gradients = torch.autograd.grad(value, leaves, split.take(reference.upstream, case.result_dims).to(value))

    def errors(actual: Tensor, expected: Expected, dims: Dims) -> Tensor:
        return compare(actual, split.take(expected.values, dims), split.take(expected.tolerance, dims))

    of_value = errors(value, reference.value, case.result_dims)
    of_gradients = torch.stack(list(map(errors, gradients, reference.gradients, leaf_dims))).amax(0)
    value_errors, value_shares, gradient_errors, gradient_shares = gather(
        torch.cat([of_value, of_gradients]), device
    ).T
    shares = torch.maximum(value_shares, gradient_shares).tolist()
    failed_ranks = [rank for rank, share in enumerate(shares) if not share <= 1]
    first = case.inputs[0]
    return Outcome(
        operation=case.operation,
        input=case.name,
        shape=tuple(first.shape),
        dtype=dtype_text(first.dtype),
        split=split.name,
        backend=_serving_backend(leaves),
        value=value.item() if value.ndim == 0 else None,
        value_error=value_errors.max().item(),
        gradient_error=gradient_errors.max().item(),
        share_of_tolerance=max(shares),
        failed_ranks=failed_ranks,
        ok=not failed_ranks,
    )


def compare(actual: Tensor, expected: Tensor, tolerance: Tensor) -> Tensor:
    """The largest error (relative where the expected value exceeds 1) and the largest share of the tolerance.

    Neither is ever NaN. An infinity or a NaN on either side must be the same on the other, or both are inf.
    So they are if the shapes differ.
    """
    if actual.shape != expected.shape:
        return torch.full((2,), math.inf, dtype=torch.float64)
    if actual.numel() == 0:
        return torch.zeros(2, dtype=torch.float64)
    actual = actual.detach().cpu()
    rounded = expected.to(actual.dtype)  # what is too large for the result's dtype must come out infinite
    same_special = (actual.isinf() & (actual == rounded)) | (actual.isnan() & expected.isnan())
    error = (actual.double() - expected).abs()
    measures = [error / expected.abs().clamp(min=1), error / tolerance]
    return torch.stack(
        [measure.nan_to_num(math.inf, math.inf).masked_fill(same_special, 0).max() for measure in measures]
    )


def gather(mine: Tensor, device: torch.device) -> Tensor:
    """Every rank's tensor, stacked on the CPU."""
    mine = mine.to(device)  # not through vcollect's own collectives, which are being checked
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, mine)
    return torch.stack(everyone).cpu()


def _serving_backend(tensors: Sequence[Tensor]) -> str:
    widest = max((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)
    return _backend.backend_name(tensors[0].device, widest)
