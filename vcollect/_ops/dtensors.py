"""Runs an operation on the local shards of DTensors, and wraps its result. Nothing large is ever gathered."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import Sharding, mesh_of, range_of

from . import arguments

Dims = list[int | None]
"""For each dimension of the mesh, the dimension of the tensor that it splits, or None if it replicates."""


def is_dtensor(x: object) -> bool:
    """By its attributes, since importing DTensor takes about a second."""
    return type(x) is not torch.Tensor and isinstance(x, torch.Tensor) and hasattr(x, "placements")


def whole(x: Any) -> Any:
    """An ordinary value for a small argument that may be a DTensor."""
    return x.full_tensor() if is_dtensor(x) else x


def reduce(
    x: Any, dim: int | Sequence[int], keepdim: bool, group: Group | None, run: Callable[..., torch.Tensor]
) -> torch.Tensor:
    """`run(local, group)` reduces `dim`. Splits of the other dimensions stay."""
    dims = arguments.dims(dim, x.ndim or 1)
    return _wrap_reduced(run(x.to_local(), _group_over("x", x, dims, group)), x, dims, keepdim)


def normalise(x: Any, dim: int, group: Group | None, run: Callable[..., torch.Tensor]) -> torch.Tensor:
    """`run(local, group)` works along `dim`, and keeps the shape."""
    ranks = _group_over("x", x, (arguments.dim(dim, x.ndim or 1),), group)
    return _wrap(run(x.to_local(), ranks), x, _split_dims("x", x), x.shape)


def merge(
    values: Any, lse: Any, dim: int, run: Callable[..., tuple[torch.Tensor, torch.Tensor]]
) -> tuple[torch.Tensor, torch.Tensor]:
    """`run(values, lse, group)` reduces `dim` of both."""
    _check_alike({"values": values, "lse": lse})
    if values.shape[:-1] != lse.shape:
        raise ValueError(
            f"values has shape {tuple(values.shape)} and lse {tuple(lse.shape)}; expected [..., D] and [...]"
        )
    dims = (arguments.dim(dim, lse.ndim),)
    merged, total = run(values.to_local(), lse.to_local(), _group_over("lse", lse, dims, None))
    return _wrap_reduced(merged, values, dims, False), _wrap_reduced(total, lse, dims, False)


class Split:
    """The DTensor inputs of a loss, as local shards and a `Sharding`.

    Only the first `batch_dims` dimensions may carry the batch's split; by default, all but the last.
    """

    def __init__(
        self, inputs: dict[str, Any], sharding: Sharding | None, reduction: str, batch_dims: int | None = None
    ) -> None:
        _check_alike(inputs)
        name, first = next(iter(inputs.items()))
        mesh_of(sharding)
        given = sharding or Sharding()
        if given.vocab is not None or given.batch is not None or given.vocab_start is not None:
            raise ValueError(f"{name} is a DTensor, so sharding may give only vocab_size and grad_sync")
        self._first, self._dims = first, _split_dims(name, first)
        if any(dim is not None for dim in self._dims):
            for other, x in inputs.items():
                if x.shape != first.shape:
                    raise ValueError(
                        f"{name} has shape {tuple(first.shape)} and {other} {tuple(x.shape)}; "
                        "expected one shape"
                    )
        last = first.ndim - 1
        vocab = _group_over(name, first, (last,), None)
        batch = None if reduction == "none" else _group_over(name, first, tuple(range(last)), None)
        if batch_dims is not None and any(dim is not None and batch_dims <= dim < last for dim in self._dims):
            raise ValueError(
                f"{name} has the placements {first.placements}; "
                "expected splits of only its first and last dimensions"
            )
        start = None if vocab is None else range_of(first.shape[-1], vocab.rank(), vocab.size())[0]
        self.sharding = dataclasses.replace(
            given, vocab=vocab, batch=batch, vocab_start=start, grad_sync=given.grad_sync or "sum"
        )
        self.locals = [x.to_local() for x in inputs.values()]
        self._row_dims = [None if dim == last else dim for dim in self._dims]

    def local_rows(self, name: str, rows: Any) -> torch.Tensor | None:
        """This rank's part of labels or a mask. An ordinary tensor is taken to be whole."""
        if not isinstance(rows, torch.Tensor):
            return rows  # None, or something for the operation to refuse
        mesh, shape = self._first.device_mesh, self._first.shape[:-1]
        if rows.shape != shape:
            raise ValueError(
                f"{name} has shape {tuple(rows.shape)}; expected {tuple(shape)}, "
                "that of all the DTensor's rows"
            )
        dtensor: Any = rows if is_dtensor(rows) else _wrap(rows, self._first, [None] * mesh.ndim, shape)
        if dtensor.device_mesh != mesh:
            raise ValueError(
                f"{name} is on the mesh {dtensor.device_mesh}; expected that of the logits, {mesh}"
            )
        return dtensor.redistribute(placements=_placements(self._row_dims)).to_local()

    def reduced(self, local: torch.Tensor) -> torch.Tensor:
        return _wrap(local, self._first, [None] * len(self._dims), ())

    def pointwise(self, local: torch.Tensor) -> torch.Tensor:
        whole = all(dim is None for dim in self._dims)  # and then it may have been broadcast
        return _wrap(local, self._first, self._dims, local.shape if whole else self._first.shape)

    def per_row(self, local: torch.Tensor) -> torch.Tensor:
        return _wrap(local, self._first, self._row_dims, self._first.shape[:-1])


def _check_alike(inputs: dict[str, Any]) -> None:
    name, first = next((name, x) for name, x in inputs.items() if is_dtensor(x))
    for other, x in inputs.items():
        if not is_dtensor(x):
            raise TypeError(f"{name} is a DTensor and {other} is {type(x).__name__}; expected two DTensors")
        if x.device_mesh != first.device_mesh or _split_dims(other, x) != _split_dims(name, first):
            raise ValueError(
                f"{name} has the placements {first.placements} on {first.device_mesh}, and {other} "
                f"{x.placements} on {x.device_mesh}; expected the same"
            )


def _split_dims(name: str, x: Any) -> Dims:
    from torch.distributed.tensor import Replicate, Shard

    if x.device_mesh.get_coordinate() is None:
        raise ValueError(f"the mesh of {name} does not contain this rank")
    for placement in x.placements:
        if type(placement) not in (Shard, Replicate):
            raise ValueError(
                f"{name} has the placement {placement!r}; expected Shard or Replicate. Redistribute it first"
            )
    return [placement.dim % x.ndim if type(placement) is Shard else None for placement in x.placements]


def _group_over(name: str, x: Any, dims: tuple[int, ...], given: Group | None) -> Any:
    """The group that splits any of `dims`, or None."""
    if given is not None:
        raise ValueError(f"{name} is a DTensor, which has its own layout; expected group=None")
    mesh = x.device_mesh
    axes = [axis for axis, dim in enumerate(_split_dims(name, x)) if dim in dims and mesh.size(axis) > 1]
    if len(axes) > 1:
        raise ValueError(
            f"{name} has the placements {x.placements}; expected at most one dimension of the mesh to "
            f"split the dimensions {dims}. Flatten those of the mesh into one"
        )
    return mesh.get_group(axes[0]) if axes else None


def _placements(dims: Dims) -> list[Any]:
    from torch.distributed.tensor import Replicate, Shard

    return [Replicate() if dim is None else Shard(dim) for dim in dims]


def _wrap(local: torch.Tensor, like: Any, dims: Dims, shape: Sequence[int]) -> torch.Tensor:
    strides = torch.empty(tuple(shape), device="meta").stride()
    return type(like).from_local(
        local.contiguous(), like.device_mesh, _placements(dims), shape=torch.Size(shape), stride=strides
    )


def _wrap_reduced(local: torch.Tensor, x: Any, dims: tuple[int, ...], keepdim: bool) -> torch.Tensor:
    kept = [dim for dim in range(x.ndim) if keepdim or dim not in dims]
    split = [None if dim is None or dim in dims else kept.index(dim) for dim in _split_dims("x", x)]
    return _wrap(local, x, split, [1 if dim in dims else x.shape[dim] for dim in kept])
