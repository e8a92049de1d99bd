"""Runs an operation on the local shards of DTensors, and wraps its result. Nothing large is ever gathered."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vcollect._ranks import checks
from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import Sharding, mesh_of, range_of

from . import arguments
from .arguments import is_dtensor

Dims = list[int | None]
"""For each dimension of the mesh, the dimension of the tensor that it splits, or None if it replicates."""


def whole(x: Any) -> Any:
    """An ordinary value for a small argument that may be a DTensor."""
    return x.full_tensor() if is_dtensor(x) else x


def reduce(
    x: Any, dim: int | Sequence[int], keepdim: bool, group: Group | None, run: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`run(local, group)` reduces `dim`. Splits of the other dimensions stay."""
    with agreed(_groups_to_check(x)):
        dims = arguments.dims(dim, x.ndim or 1)
        ranks = _group_over("x", x, dims, group)
    return _wrap_reduced(run(x.to_local(), ranks), x, dims, keepdim)


def normalise(x: Any, dim: int, group: Group | None, run: Callable[..., torch.Tensor]) -> torch.Tensor:
    """`run(local, group)` works along `dim`, and keeps the shape."""
    with agreed(_groups_to_check(x)):
        ranks = _group_over("x", x, (arguments.dim(dim, x.ndim or 1),), group)
    return wrap(run(x.to_local(), ranks), x, split_dims("x", x), x.shape)


def merge(
    values: Any, lse: Any, dim: int, run: Callable[..., tuple[torch.Tensor, torch.Tensor]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """`run(values, lse, group)` reduces `dim` of both."""
    with agreed(_groups_to_check(values, lse)):
        _check_alike({"values": values, "lse": lse})
        arguments.vectors_of("values", values, "lse", lse)
        dims = (arguments.dim(dim, lse.ndim),)
        ranks = _group_over("lse", lse, dims, None)
    merged, total = run(values.to_local(), lse.to_local(), ranks)
    return _wrap_reduced(merged, values, dims, False), _wrap_reduced(total, lse, dims, False)


class Rows:
    """How the rows of a call lie on the ranks. It cuts per-row arguments to match, and wraps the results.

    Args:
        like: A DTensor on the mesh.
        dims: Which dimension of the rows each dimension of the mesh splits.
        shape: That of all the mesh's rows.
        groups: The ranks that share an error under `checked()`.
    """

    def __init__(self, like: Any, dims: Dims, shape: torch.Size, groups: list[ProcessGroup]) -> None:
        self._like, self._row_dims, self._shape, self._groups = like, dims, shape, groups

    def local_rows(self, name: str, x: Any) -> Any:
        """This rank's part of x, whose shape starts with the rows'. An ordinary tensor is taken to be whole.

        Anything but a tensor is returned as it is.
        """
        mesh, shape = self._like.device_mesh, self._shape
        with agreed(self._groups):
            if isinstance(x, torch.Tensor) and x.shape[: len(shape)] != shape:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; expected {tuple(shape)}, "
                    "that of all the DTensor's rows"
                )
            if is_dtensor(x) and x.device_mesh != mesh:
                raise ValueError(
                    f"{name} is on the mesh {x.device_mesh}; expected that of the logits, {mesh}"
                )
        return self.cut(x, self._row_dims) if isinstance(x, torch.Tensor) else x

    def cut(self, x: Any, dims: Dims) -> torch.Tensor:
        """This rank's part of x, a DTensor on the mesh or a whole ordinary tensor, split by `dims`."""
        spread: Any = x if is_dtensor(x) else self.replicated(x)
        return spread.redistribute(placements=placements(dims)).to_local()

    def replicated(self, local: torch.Tensor) -> torch.Tensor:
        """A result that every rank holds whole."""
        return wrap(local, self._like, [None] * len(self._row_dims), local.shape)

    def per_row(self, local: torch.Tensor) -> torch.Tensor:
        """A result for this rank's rows, which may have more dimensions after theirs."""
        return wrap(local, self._like, self._row_dims, (*self._shape, *local.shape[len(self._shape) :]))


class Split(Rows):
    """The DTensor inputs of a loss, as local shards and a `Sharding`.

    Only the first `batch_dims` dimensions may carry the batch's split; by default, all but the last.
    """

    def __init__(
        self,
        inputs: dict[str, Any],
        sharding: Sharding | None,
        reduction: str,
        *,
        batch_dims: int | None = None,
    ) -> None:
        groups = _groups_to_check(*inputs.values(), sharding=sharding)
        with agreed(groups):
            _check_alike(inputs)
            name, first = next(iter(inputs.items()))
            self._dims = split_dims(name, first)
            row_dims = [None if dim == first.ndim - 1 else dim for dim in self._dims]
            super().__init__(first, row_dims, first.shape[:-1], groups)
            self._check_shapes(inputs, batch_dims)
            self.sharding = self._sharding(name, sharding, reduction)
        self.locals = [x.to_local() for x in inputs.values()]

    def _check_shapes(self, inputs: dict[str, Any], batch_dims: int | None) -> None:
        name, first = next(iter(inputs.items()))
        for other, x in inputs.items():
            if x.shape != first.shape and any(dim is not None for dim in self._dims):
                shapes = f"{name} has shape {tuple(first.shape)} and {other} {tuple(x.shape)}"
                raise ValueError(f"{shapes}; expected one shape")
        if batch_dims is not None and any(dim in range(batch_dims, first.ndim - 1) for dim in self._dims):
            raise ValueError(
                f"{name} has the placements {first.placements}; "
                "expected splits of only its first and last dimensions"
            )

    def _sharding(self, name: str, given: Sharding | None, reduction: str) -> Sharding:
        outer = mesh_of(given)[1]
        given, first = given or Sharding(), self._like
        if given.vocab is not None or given.vocab_start is not None:
            raise ValueError(
                f"{name} is a DTensor, so sharding may give only vocab_size, grad_sync, and a batch that "
                "lies outside its mesh"
            )
        vocab = _group_over(name, first, (first.ndim - 1,), None)
        batch = None if reduction == "none" else _group_over(name, first, tuple(range(first.ndim - 1)), None)
        if outer is not None:
            _check_outer(name, first, outer, batch)
            batch = outer
        start = None if vocab is None else range_of(first.shape[-1], vocab.rank(), vocab.size())[0]
        # A mesh that splits the rows explains "mean", also where this call has no use for that split.
        unused = batch is None and any(dim in range(first.ndim - 1) for dim in self._dims)
        grad_sync = "sum" if unused else given.grad_sync or "sum"
        return dataclasses.replace(given, vocab=vocab, batch=batch, vocab_start=start, grad_sync=grad_sync)

    def pointwise(self, local: torch.Tensor) -> torch.Tensor:
        whole = all(dim is None for dim in self._dims)  # and then it may have been broadcast
        return wrap(local, self._like, self._dims, local.shape if whole else self._like.shape)


def _groups_to_check(*inputs: Any, sharding: Sharding | None = None) -> list[ProcessGroup]:
    """With checks on, the groups of the inputs' mesh, and any `batch`."""
    mesh = next(x for x in inputs if is_dtensor(x)).device_mesh
    if not checks.active() or mesh.get_coordinate() is None:
        return []
    outer = mesh_of(sharding)[1] if isinstance(sharding, Sharding) else None
    return [group for group in (*mesh.get_all_groups(), outer) if group is not None and group.size() > 1]


@contextlib.contextmanager
def agreed(groups: list[ProcessGroup]) -> Iterator[None]:
    """An error inside is raised on every rank of `groups`."""
    if not groups:
        yield
        return
    try:
        yield
    except (TypeError, ValueError, IndexError) as error:
        checks.share_error("DTensor input", groups, None, error)
    checks.share_error("DTensor input", groups, None, None)


def _check_outer(name: str, x: Any, outer: ProcessGroup, inner: ProcessGroup | None) -> None:
    """`outer` splits the batch among copies of the mesh of x, as FSDP does around tensor parallelism."""
    if not torch.compiler.is_compiling():
        shared = set(dist.get_process_group_ranks(outer)) & set(x.device_mesh.mesh.flatten().tolist())
        if len(shared) > 1:
            raise ValueError(
                f"batch and the mesh of {name} share the ranks {sorted(shared)}; expected a group outside "
                "the mesh, or none, since the placements say how the mesh splits the rows"
            )
    if inner is not None:
        raise ValueError(
            f"both batch and the mesh of {name} split the rows; expected one of them. Pass "
            f"{name}.to_local(), with one batch group over both"
        )


def _check_alike(inputs: dict[str, Any]) -> None:
    name, first = next((name, x) for name, x in inputs.items() if is_dtensor(x))
    for other, x in inputs.items():
        if not is_dtensor(x):
            raise TypeError(f"{name} is a DTensor and {other} is {type(x).__name__}; expected two DTensors")
        if x.device_mesh != first.device_mesh or split_dims(other, x) != split_dims(name, first):
            raise ValueError(
                f"{name} has the placements {first.placements} on {first.device_mesh}, and {other} "
                f"{x.placements} on {x.device_mesh}; expected the same"
            )


def split_dims(name: str, x: Any) -> Dims:
    from torch.distributed.tensor import Replicate, Shard

    if x.device_mesh.get_coordinate() is None:
        raise ValueError(f"the mesh of {name} does not contain this rank")
    for placement in x.placements:
        if not isinstance(placement, (Shard, Replicate)) or is_strided(placement):
            raise ValueError(
                f"{name} has the placement {placement!r}; expected Shard or Replicate. Redistribute it first"
            )
    return [placement.dim % x.ndim if isinstance(placement, Shard) else None for placement in x.placements]


def is_strided(placement: Any) -> bool:
    """Whether it splits the shards of a later mesh dimension, as FSDP2 does over tensor parallelism."""
    from torch.distributed.tensor.placement_types import _StridedShard

    return isinstance(placement, _StridedShard)


def _group_over(name: str, x: Any, dims: tuple[int, ...], given: Group | None) -> Any:
    """The group that splits any of `dims`, or None."""
    if given is not None:
        raise ValueError(f"{name} is a DTensor, which has its own layout; expected group=None")
    mesh = x.device_mesh
    axes = [axis for axis, dim in enumerate(split_dims(name, x)) if dim in dims and mesh.size(axis) > 1]
    if len(axes) > 1:
        raise ValueError(
            f"{name} has the placements {x.placements}; expected at most one dimension of the mesh to "
            f"split the dimensions {dims}. Flatten those of the mesh into one"
        )
    return mesh.get_group(axes[0]) if axes else None


def placements(dims: Dims) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def wrap(local: torch.Tensor, like: Any, dims: Dims, shape: Sequence[int]) -> torch.Tensor:
    strides = torch.empty(tuple(shape), device="meta").stride()
    return type(like).from_local(
        local.contiguous(), like.device_mesh, placements(dims), shape=torch.Size(shape), stride=strides
    )


def _wrap_reduced(local: torch.Tensor, x: Any, dims: tuple[int, ...], keepdim: bool) -> torch.Tensor:
    kept = [dim for dim in range(x.ndim) if keepdim or dim not in dims]
    split = [None if dim is None or dim in dims else kept.index(dim) for dim in split_dims("x", x)]
    return wrap(local, x, split, [1 if dim in dims else x.shape[dim] for dim in kept])
