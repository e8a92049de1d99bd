"""Works out what each dimension of a mesh does in a call with `LinearLogits`, and refuses what is unclear.

A weight's placements do not tell tensor parallelism from FSDP2: both are `Shard(0)`. So the rest of the call
has to. A dimension of a mesh is known by its ranks, since the weight, the hidden states and the `Sharding`
may each bring a mesh or a group of their own.
"""

import dataclasses
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vcollect._ranks.sharding import Sharding, mesh_of, range_of

from . import arguments, dtensors
from .arguments import is_dtensor
from .autograd import is_recorded
from .dtensors import Dims
from .linear.layers import prefix_of
from .linear.logits import LinearLogits

Ranks = list[int]
"""The global ranks of a group, sorted."""


class Axis(NamedTuple):
    """A dimension of a DTensor's mesh that has more than one rank."""

    mesh_dim: int
    group: ProcessGroup
    ranks: Ranks
    dim: int | None
    """The dimension of the tensor that it splits."""


def ranks_of(group: ProcessGroup | None) -> Ranks:
    return [] if group is None else sorted(dist.get_process_group_ranks(group))


def axes_of(x: Any) -> list[Axis]:
    """An ordinary tensor has none."""
    if not is_dtensor(x):
        return []
    mesh, found = x.device_mesh, []
    for mesh_dim, placement in enumerate(x.placements):
        if mesh.size(mesh_dim) > 1:
            group = mesh.get_group(mesh_dim)
            dim = None if placement.is_replicate() else placement.dim % x.ndim
            found.append(Axis(mesh_dim, group, ranks_of(group), dim))
    return found


class Tensors(NamedTuple):
    """The tensors of one argument, by the names that errors give them."""

    rows_name: str
    rows: Any
    """The dense logits, or the hidden states."""
    parameters: dict[str, Any]
    """The weight, then any bias. Dense logits have none."""

    @property
    def classes(self) -> tuple[str, Any, int]:
        """The dense logits or the weight, after its name, and then the dimension of its classes."""
        if self.parameters:
            name, weight = next(iter(self.parameters.items()))
            return name, weight, 0
        return self.rows_name, self.rows, self.rows.ndim - 1

    def named(self) -> dict[str, Any]:
        return {self.rows_name: self.rows, **self.parameters}


def tensors_of(name: str, logits: Any) -> Tensors:
    if not isinstance(logits, LinearLogits):
        return Tensors(name, logits, {})
    prefix = prefix_of(name)
    parameters = {f"{prefix}weight": logits.weight}
    if logits.bias is not None:
        parameters[f"{prefix}bias"] = logits.bias
    return Tensors(f"{prefix}hidden", logits.hidden, parameters)


class Layout:
    """Which ranks split the classes of a call, and which its rows.

    Attributes:
        anchor: The first DTensor among the hidden states and dense logits, or None. The results lie on its
            mesh, and ordinary labels are taken to be for all of its rows.
        row_dims: How that mesh splits the rows, once those split by sequence have been gathered.
        vocab: The ranks that split the classes, if any do.
        vocab_is_stated: Whether they are `sharding.vocab`. If so, an ordinary weight or ordinary dense logits
            are this rank's classes. If not, they are whole.
        averages: Whether the parameters' gradients are averaged over the ranks that split the rows.
        sharding: That of the local tensors.
    """

    def __init__(self, inputs: list[Tensors], sharding: Sharding | None, reduction: str) -> None:
        vocab, batch = mesh_of(sharding)
        given = sharding or Sharding()
        for each in inputs:
            _check_kinds(each)
        anchors = [each for each in inputs if is_dtensor(each.rows)]
        self.anchor: Any = anchors[0].rows if anchors else None
        self._anchor_name = anchors[0].rows_name if anchors else ""
        self._batch = ranks_of(batch)
        self._states_any = len(anchors) > 0 or given.vocab is not None or given.batch is not None
        self.vocab_is_stated = vocab is not None
        if vocab is None:
            vocab = self._vocab_of_anchor(inputs)
        self.vocab = ranks_of(vocab)
        self._row_axes = self._find_row_axes()
        self.row_dims: Dims = [] if self.anchor is None else [None] * self.anchor.device_mesh.ndim
        for axis in self._row_axes:
            self.row_dims[axis.mesh_dim] = axis.dim
        for each in inputs:
            self._check_rows(each, is_student=each is inputs[0])
            for name, x in each.parameters.items():
                self._check_parameter(name, x, is_trained=each is inputs[0] and is_recorded(x))
        self.averages = given.grad_sync == "mean"
        self.sharding = self._with_batch(self._with_vocab(given, vocab, inputs), reduction)

    def splits_rows(self, axis: Axis) -> bool:
        """Whether the ranks of `axis` hold different rows."""
        return self._in_batch(axis) or any(axis.ranks == each.ranks for each in self._row_axes)

    def vocab_axis(self, x: Any) -> Axis | None:
        """The dimension of the mesh of x whose ranks split the classes of the call."""
        found = [axis for axis in axes_of(x) if axis.ranks == self.vocab]
        return found[0] if found else None

    def _in_batch(self, axis: Axis) -> bool:
        # `batch` may span several dimensions of a mesh, as under HSDP.
        return all(rank in self._batch for rank in axis.ranks)

    def _vocab_of_anchor(self, inputs: list[Tensors]) -> ProcessGroup | None:
        """The dimension of the anchor's mesh, outside `batch`, that splits a weight or dense logits."""
        candidates = [axis.ranks for axis in axes_of(self.anchor) if not self._in_batch(axis)]
        for each in inputs:
            name, x, dim = each.classes
            axes = [axis for axis in axes_of(x) if axis.dim == dim and axis.ranks in candidates]
            if len(axes) > 1:
                raise ValueError(
                    f"{name} has the placements {x.placements}; expected at most one dimension of the mesh "
                    "to split the classes. If FSDP2 made one of the splits, give its group as sharding.batch"
                )
            if axes:
                return axes[0].group
        return None

    def _find_row_axes(self) -> list[Axis]:
        found = []
        for axis in axes_of(self.anchor):
            self._check_overlap(self._anchor_name, axis)
            if axis.ranks != self.vocab and axis.dim is not None and axis.dim < self.anchor.ndim - 1:
                found.append(axis)
            elif self._in_batch(axis):
                raise ValueError(
                    f"{self._anchor_name} has the placements {self.anchor.placements}, which do not split "
                    f"its rows over the ranks {axis.ranks}; expected that they do, as batch says"
                )
        return found

    def _check_overlap(self, name: str, axis: Axis) -> None:
        for group, ranks, fits in (
            ("vocab", self.vocab, axis.ranks == self.vocab),
            ("batch", self._batch, self._in_batch(axis)),
        ):
            if not fits and len([rank for rank in axis.ranks if rank in ranks]) > 1:
                raise ValueError(
                    f"{group} has the ranks {ranks}, and a dimension of the mesh of {name} has {axis.ranks}; "
                    "expected the same ranks, or two axes of a mesh, which share only this rank"
                )

    def _check_rows(self, each: Tensors, *, is_student: bool) -> None:
        name, x, anchor = each.rows_name, each.rows, self.anchor
        if anchor is None:
            return
        if x.shape[:-1] != anchor.shape[:-1]:
            shapes = f"{self._anchor_name} has shape {tuple(anchor.shape)} and {name} {tuple(x.shape)}"
            raise ValueError(f"{shapes}; expected the same rows")
        if is_dtensor(x) and x.device_mesh != anchor.device_mesh:
            raise ValueError(
                f"{name} is on the mesh {x.device_mesh}; expected that of {self._anchor_name}, "
                f"{anchor.device_mesh}"
            )
        if not each.parameters:
            for axis in axes_of(x):
                wanted = x.ndim - 1 if axis.ranks == self.vocab else self.row_dims[axis.mesh_dim]
                if axis.dim is not None and axis.dim != wanted:
                    raise ValueError(
                        f"{name} has the placements {x.placements}; expected its classes to be split over "
                        f"the ranks {self.vocab}, as the weight's are, and its rows as the hidden states' are"
                    )
            return
        # A weight that does not say how it lies on the mesh of its hidden states could be whole or a shard.
        # And only a DTensor can have its gradient reduced over the ranks that split the rows.
        weight = each.classes[1]
        for axis in axes_of(x) if is_dtensor(x) else self._row_axes if is_student else []:
            if not (self._in_batch(axis) or (self.vocab_is_stated and axis.ranks == self.vocab)):
                for other, parameter in each.parameters.items():
                    if parameter is weight or self.splits_rows(axis):
                        self._check_covers(other, parameter, axis)

    def _check_covers(self, name: str, parameter: Any, axis: Axis) -> None:
        if not any(axis.ranks == each.ranks for each in axes_of(parameter)):
            raise TypeError(
                f"{self._anchor_name} is a DTensor over the ranks {axis.ranks}, and {name} is not; expected "
                f"a DTensor there too. If {name} is this rank's classes, give those ranks as sharding.vocab. "
                f"If it is whole, pass {self._anchor_name}.full_tensor()"
            )

    def _check_parameter(self, name: str, x: Any, *, is_trained: bool) -> None:
        if not is_dtensor(x):
            return
        # A split over one rank counts here, so that a call which passes on few ranks passes on many.
        is_split = not all(placement.is_replicate() for placement in x.placements)
        if is_split and not self._states_any:
            raise TypeError(_unclear(name, x, f"with the placements {x.placements}"))
        stated = [self.vocab, *[axis.ranks for axis in axes_of(self.anchor)]]
        for axis in axes_of(x):
            self._check_overlap(name, axis)
            if self._in_batch(axis):
                continue
            if axis.ranks not in stated and axis.dim is not None:
                raise TypeError(_unclear(name, x, f"that is split over the ranks {axis.ranks}"))
            if axis.ranks not in stated and is_split and is_trained:
                raise TypeError(
                    f"{name} is a DTensor that is replicated over the ranks {axis.ranks}, as under HSDP; "
                    "expected those among the ranks of sharding.batch, so that its gradient is reduced over "
                    "them. If they all have the same rows, pass hidden as a DTensor on that mesh"
                )
            if axis.dim is not None and (axis.ranks != self.vocab or axis.dim != 0):
                raise ValueError(
                    f"{name} has the placements {x.placements}; expected Shard(0) over the one group that "
                    "splits the classes, as ColwiseParallel gives a linear layer and RowwiseParallel an "
                    "embedding"
                )
        self._check_order(name, x)

    def _check_order(self, name: str, x: Any) -> None:
        """Gathering FSDP2's shards has to give one range of classes, so tensor parallelism splits first."""
        splits = [axis for axis in axes_of(x) if axis.dim == 0]
        vocab = [axis for axis in splits if axis.ranks == self.vocab]
        for axis in splits:
            placement = x.placements[axis.mesh_dim]
            before_vocab = len(vocab) > 0 and axis.mesh_dim < vocab[0].mesh_dim
            fits = dtensors.is_strided(placement) == before_vocab
            if fits and before_vocab and not torch.compiler.is_compiling():  # which cannot read the factor
                fits = placement.split_factor == len(self.vocab)
            if not fits:
                raise ValueError(
                    f"{name} has the placements {x.placements}; expected its classes to be split over vocab "
                    "first and over batch second, as fully_shard after parallelize_module splits them"
                )

    def _with_vocab(self, given: Sharding, vocab: ProcessGroup | None, inputs: list[Tensors]) -> Sharding:
        """Takes the size of the vocabulary, and this rank's place in it, from the tensors that span it."""
        sizes, split = {}, []
        for each in inputs:
            dim = each.classes[2]
            for name, x in (each.parameters or each.named()).items():
                axis = self.vocab_axis(x)
                if axis is not None:
                    split.append(x.device_mesh.get_local_rank(axis.mesh_dim))
                if axis is not None or not self.vocab_is_stated:
                    sizes[name] = x.shape[dim]
        if not split:
            return given
        first, size = next(iter(sizes.items()))
        for name, other in sizes.items():
            if other != size:
                raise ValueError(
                    f"{first} has {size} classes and {name} has {other}; expected the same number"
                )
        start = range_of(size, split[0], len(self.vocab))[0]
        if given.vocab_start is not None and given.vocab_start != start:
            raise ValueError(
                f"vocab_start is {given.vocab_start}, but this rank's shard of {first} starts at {start}; "
                "expected that, or None"
            )
        return dataclasses.replace(given, vocab=vocab, vocab_start=start, vocab_size=given.vocab_size or size)

    def _with_batch(self, given: Sharding, reduction: str) -> Sharding:
        """Adds the split of the rows that the anchor's placements bring."""
        name, axes = self._anchor_name, [axis for axis in self._row_axes if not self._in_batch(axis)]
        if not axes:
            return given
        if self._batch:
            raise ValueError(
                f"both batch and the mesh of {name} split the rows; expected one of them, or one batch group "
                "over both"
            )
        if reduction == "none":
            return dataclasses.replace(given, batch=None, grad_sync="sum")
        if len(axes) > 1:
            raise ValueError(
                f"{name} has the placements {self.anchor.placements}; expected at most one dimension of the "
                "mesh to split the rows, or one batch group over all that do"
            )
        return dataclasses.replace(given, batch=axes[0].group, grad_sync=given.grad_sync or "sum")


def _unclear(name: str, x: Any, how: str) -> str:
    names = x.device_mesh.mesh_dim_names
    innermost = f"[{names[-1]!r}]" if names and len(names) > 1 else ""
    return (
        f"{name} is a DTensor {how}, and the call does not say why. Under FSDP2, make this call inside the "
        f'forward of the module that owns it, or pass {name}, with Sharding(batch=group, grad_sync="mean"). '
        f"Under tensor parallelism, pass {name}, with Sharding(vocab={name}.device_mesh{innermost})"
    )


def _check_kinds(each: Tensors) -> None:
    """What has to hold before the placements can be read. The rest is checked on the local tensors."""
    for name, x in each.named().items():
        if not is_dtensor(x):
            arguments.tensor(name, x)
        elif name == each.rows_name or x.device_mesh.get_coordinate() is None:
            dtensors.split_dims(name, x)
        elif any(placement.is_partial() for placement in x.placements):
            raise ValueError(
                f"{name} has the placements {x.placements}; expected Shard or Replicate. "
                "Redistribute it first"
            )
    shapes: list[torch.Size] = [x.shape for x in each.named().values()]
    if [len(shape) for shape in shapes[1:]] != [2, 1][: len(each.parameters)] or not shapes[0]:
        found = ", ".join([f"{name} has shape {tuple(x.shape)}" for name, x in each.named().items()])
        layer = "[..., H] and [classes, H], and [classes] for a bias"
        raise ValueError(f"{found}; expected {layer if each.parameters else '[..., classes]'}")
