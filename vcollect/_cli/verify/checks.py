"""Run a case on this rank's shards, and compare every rank with float64 on the whole tensors."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

import vcollect as vc
from vcollect import _backend
from vcollect._catalog.operation import ATOL, RTOL, UNDERFLOW, Case
from vcollect._catalog.tensors import Dims, as_tuple, gradients_of
from vcollect._cli.errors import UsageError
from vcollect._cli.output import dtype_text


class Split(NamedTuple):
    """The groups over which the rows and the columns are split."""

    name: str
    rows: dist.ProcessGroup | None = None
    columns: dist.ProcessGroup | None = None

    def sharding(self, case: Case) -> vc.Sharding:
        inputs = zip(case.inputs, case.operation.input_dims.values(), strict=True)
        return vc.Sharding(
            vocab=self.columns,
            batch=self.rows,
            vocab_size=next((x.shape[dims.columns] for x, dims in inputs if dims.columns is not None), None),
            grad_sync=None if self.rows is None else "sum",
        )

    def take(self, whole: Tensor, dims: Dims) -> Tensor:
        """This rank's part of a tensor."""
        for dim, group in ((dims.rows, self.rows), (dims.columns, self.columns)):
            if dim is not None and group is not None:
                start, stop = vc.shard_range(whole.shape[dim], group)
                whole = whole.narrow(dim, start, stop - start)
        return whole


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
    upstream: tuple[Tensor, ...]
    results: list[Expected]
    gradients: dict[str, Expected]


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
    all_dims = list(case.operation.input_dims.values())
    has_rows = all_dims[0].rows is not None and all_dims[0].rows < case.inputs[0].ndim
    has_columns = any(dims.columns is not None for dims in all_dims)
    return (split.rows is None or has_rows) and (split.columns is None or has_columns)


def compute_reference(case: Case) -> Reference:
    """The results and the gradients in float64, under a random upstream gradient that every rank shares."""
    operation, generator = case.operation, torch.Generator().manual_seed(0)
    exact = operation.exact(case.inputs, lambda result: torch.rand(result.shape, generator=generator) + 0.5)
    # Infinities and NaNs would agree, whatever had been computed.
    if not any(result.isfinite().any() for result in exact.results) and not any(
        gradient.nan_to_num(0, 0, 0).any() for gradient in exact.gradients.values()
    ):
        raise UsageError(
            f"{case.name}: nothing to compare, since {operation.name} has no finite value there, and no "
            "gradient but 0, infinity or NaN"
        )
    inputs, atol = operation.named(case.inputs), ATOL * operation.rows_summed(exact.inputs)
    results = [
        Expected(result, _tolerance(result, dtype, atol))
        for result, dtype in zip(exact.results, operation.result_dtypes(inputs), strict=True)
    ]
    sizes, gradients = operation.gradient_sizes(exact), {}
    for name, gradient in exact.gradients.items():
        form, size = torch.finfo(inputs[name].dtype), sizes.get(name, gradient.abs())
        underflow = max(UNDERFLOW, form.tiny * form.eps)
        gradients[name] = Expected(gradient, form.eps * gradient.abs() + RTOL * size + underflow)
    return Reference(exact.upstream, results, gradients)


def _tolerance(result: Tensor, dtype: torch.dtype, atol: float) -> Tensor:
    if not dtype.is_floating_point:
        return torch.full(result.shape, 0.5)  # ids have to be equal
    return atol + max(RTOL, torch.finfo(dtype).eps) * result.abs()


def check(case: Case, reference: Reference, split: Split, device: torch.device) -> Outcome:
    """Run forward and backward on this rank. Every rank must call this, and gets the same verdict."""
    operation = case.operation
    input_dims, result_dims = operation.input_dims, operation.result_dims
    shards = {
        name: split.take(x, input_dims[name]).to("cpu" if operation.from_host else device, copy=True)
        for name, x in operation.named(case.inputs).items()
    }
    leaves = [shards[name].requires_grad_() for name in reference.gradients]
    results = as_tuple(operation.bind(split.sharding(case))(*shards.values()))
    upstream = [split.take(x, result_dims).to(y) for x, y in zip(reference.upstream, results, strict=True)]
    gradients = gradients_of(results, leaves, upstream)

    def errors(actual: Tensor, expected: Expected, dims: Dims) -> Tensor:
        return compare(actual, split.take(expected.values, dims), split.take(expected.tolerance, dims))

    of_results = [errors(x, y, result_dims) for x, y in zip(results, reference.results, strict=True)]
    of_gradients = [torch.zeros(2, dtype=torch.float64)]
    for (name, expected), gradient in zip(reference.gradients.items(), gradients, strict=True):
        if split.rows is not None and input_dims[name].rows is None:
            # A parameter's gradient covers only this rank's rows, until the caller sums it.
            gradient = gather(gradient.contiguous(), device, split.rows).double().sum(0)
        of_gradients.append(errors(gradient, expected, input_dims[name]))
    worst = torch.cat([torch.stack(of_results).amax(0), torch.stack(of_gradients).amax(0)])
    value_errors, value_shares, gradient_errors, gradient_shares = gather(worst, device).T
    shares = torch.maximum(value_shares, gradient_shares).tolist()
    failed_ranks = [rank for rank, share in enumerate(shares) if not share <= 1]
    first = case.inputs[0]
    widest = max((x.dtype for x in case.inputs if x.is_floating_point()), key=lambda dtype: dtype.itemsize)
    return Outcome(
        operation=operation.name,
        input=case.name,
        shape=tuple(first.shape),
        dtype=dtype_text(first.dtype),
        split=split.name,
        backend=_backend.backend_name(device, widest),
        value=results[0].item() if results[0].ndim == 0 else None,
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


def gather(mine: Tensor, device: torch.device, group: dist.ProcessGroup | None = None) -> Tensor:
    """Every rank's tensor, stacked on the CPU."""
    mine = mine.to(device)  # not through vcollect's own collectives, which are being checked
    everyone = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(everyone, mine, group)
    return torch.stack(everyone).cpu()
