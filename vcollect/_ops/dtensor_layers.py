"""Turns the DTensors of a call with `LinearLogits` into this rank's ordinary tensors, with right gradients.

`dtensor_layout` says what each dimension of a mesh does. Over the ranks that split the classes, the weight
and the bias stay split, and hidden states that are split by sequence are gathered. Over the ranks that split
the rows it is the other way round: the parameters are gathered, and their gradients reduced.
"""

import dataclasses
from typing import Any

import torch
from torch.distributed import ProcessGroup

from vcollect._ranks import checks
from vcollect._ranks.sharding import Sharding, mesh_of, range_of

from . import dtensors
from .arguments import is_dtensor
from .dtensor_layout import Layout, Tensors, axes_of, ranks_of, tensors_of
from .dtensors import Dims


class LayerSplit:
    """What `dtensor_logits.split_logits` returns if any of the logits is linear."""

    def __init__(self, logits: dict[str, Any], sharding: Sharding | None, reduction: str) -> None:
        inputs = [tensors_of(name, x) for name, x in logits.items()]
        self._groups = _groups_to_check(inputs, sharding)
        with dtensors.agreed(self._groups):
            self._layout = layout = Layout(inputs, sharding, reduction)
        self.sharding = layout.sharding
        self._rows: Any = None
        if layout.anchor is not None:
            self._rows = dtensors.Rows(layout.anchor, layout.row_dims, layout.anchor.shape[:-1], self._groups)
        self._row_shape = inputs[0].rows.shape[:-1]
        if self._groups:
            self._check_replicas(inputs[0])
        self.locals = [
            self._layer(x, is_student=each is inputs[0]) if each.parameters else self._dense(x)
            for x, each in zip(logits.values(), inputs, strict=True)
        ]

    def local_rows(self, name: str, x: Any) -> Any:
        """This rank's part of x, whose shape starts with the rows'. Anything but a tensor stays as it is."""
        if self._rows is not None:
            return self._rows.local_rows(name, x)
        # The hidden states are ordinary, so they are this rank's rows already, and so is an ordinary x.
        if is_dtensor(x):
            dims: Dims = [None] * x.device_mesh.ndim
            for axis in axes_of(x):
                dims[axis.mesh_dim] = axis.dim if self._layout.splits_rows(axis) else None
            x = x.redistribute(placements=dtensors.placements(dims)).to_local()
        with dtensors.agreed(self._groups):
            if isinstance(x, torch.Tensor) and x.shape[: len(self._row_shape)] != self._row_shape:
                raise ValueError(
                    f"{name} has shape {tuple(x.shape)}; expected {tuple(self._row_shape)}, that of this "
                    "rank's rows"
                )
        return x

    def per_row(self, local: torch.Tensor) -> torch.Tensor:
        return local if self._rows is None else self._rows.per_row(local)

    def replicated(self, local: torch.Tensor) -> torch.Tensor:
        return local if self._rows is None else self._rows.replicated(local)

    def _check_replicas(self, student: Tensors) -> None:
        """Ranks that hold copies of the weight, and reduce nothing, get one gradient only from equal rows."""
        layout, (name, weight, _) = self._layout, student.classes
        if is_dtensor(student.rows) or not student.parameters:
            return
        replicas = [axis.ranks for axis in axes_of(weight) if not layout.splits_rows(axis)]
        replicas = [ranks for ranks in replicas if ranks != layout.vocab]
        if replicas:
            trained = torch.is_grad_enabled() and weight.requires_grad
            fact = f"hidden, though {name} is replicated over them and sharding.batch leaves them out"
            facts: list[checks.Facts] = [
                {fact: student.rows if trained and ranks_of(group) in replicas else None}
                for group in self._groups
            ]
            checks.validate("DTensor input", self._groups, student.rows, lambda: None, lambda _: facts)

    def _layer(self, logits: Any, *, is_student: bool) -> Any:
        hidden, weight, bias = logits.hidden, logits.weight, logits.bias
        if not is_student:  # It gets no gradient, so its backward needs no collective.
            hidden, weight, bias = hidden.detach(), weight.detach(), None if bias is None else bias.detach()
        return dataclasses.replace(
            logits,
            hidden=self._hidden(hidden, logits.reduce_hidden_grad),
            weight=self._parameter(weight),
            bias=None if bias is None else self._parameter(bias),
        )

    def _hidden(self, hidden: Any, loss_sums_gradient: bool) -> torch.Tensor:
        """Its gradient is summed across the vocabulary once: by the loss, or else by DTensor."""
        from torch.distributed.tensor import Partial

        if not is_dtensor(hidden):
            return self._my_rows(hidden)
        placements = dtensors.placements(self._layout.row_dims)
        grad_placements, axis = list(placements), self._layout.vocab_axis(hidden)
        if axis is not None and not loss_sums_gradient:
            grad_placements[axis.mesh_dim] = Partial()
        return hidden.redistribute(placements=placements).to_local(grad_placements=grad_placements)

    def _my_rows(self, whole: torch.Tensor) -> torch.Tensor:
        dims = self._layout.row_dims
        return self._rows.cut(whole, dims) if any(dim is not None for dim in dims) else whole

    def _dense(self, logits: Any) -> torch.Tensor:
        layout = self._layout
        dims, axis = list(layout.row_dims), layout.vocab_axis(layout.anchor)
        if axis is not None and (is_dtensor(logits) or not layout.vocab_is_stated):
            dims[axis.mesh_dim] = logits.ndim - 1
        elif not is_dtensor(logits):
            return self._my_rows(logits)
        return self._rows.cut(logits, dims)

    def _parameter(self, x: Any) -> torch.Tensor:
        """This rank's classes of a weight or a bias."""
        layout = self._layout
        axis = layout.vocab_axis(x)
        local = self._gather_over_rows(x) if is_dtensor(x) else x
        if axis is not None and axis.dim is None:
            return _my_classes(local, x, axis.mesh_dim)
        of_anchor = layout.vocab_axis(layout.anchor)
        if axis is None and of_anchor is not None and not layout.vocab_is_stated:
            return _my_classes(local, layout.anchor, of_anchor.mesh_dim)
        return local

    def _gather_over_rows(self, x: Any) -> torch.Tensor:
        """Undoes FSDP2's split, and leaves that of tensor parallelism. Backward reduces the gradient."""
        from torch.distributed.tensor import Partial

        layout, local, mesh = self._layout, x.to_local(), x.device_mesh
        axes = [axis for axis in axes_of(x) if layout.splits_rows(axis)]
        if not axes:
            return local
        # The tensor-parallel shard is treated as a DTensor of its own, which only these axes split. So no
        # collective crosses the vocabulary, and torch need not take an uneven strided shard apart.
        shape, vocab = list(x.shape), layout.vocab_axis(x)
        if vocab is not None and vocab.dim == 0:
            start, stop = range_of(shape[0], mesh.get_local_rank(vocab.mesh_dim), len(vocab.ranks))
            shape[0] = stop - start
        dims: Dims = [None] * mesh.ndim
        grad_placements = dtensors.placements(dims)
        for axis in axes:
            dims[axis.mesh_dim] = axis.dim
            grad_placements[axis.mesh_dim] = Partial("avg" if layout.averages else "sum")
        shard: Any = dtensors.wrap(local, x, dims, shape)
        # This is `full_tensor`, whose `grad_placements` torch 2.11 cannot compile.
        gathered = shard.redistribute(placements=dtensors.placements([None] * mesh.ndim))
        return gathered.to_local(grad_placements=grad_placements)


def _my_classes(whole: torch.Tensor, like: Any, mesh_dim: int) -> torch.Tensor:
    """This rank's rows of a tensor that is whole along that dimension of the mesh. Backward gathers."""
    dims: Dims = [None] * like.device_mesh.ndim
    spread: Any = dtensors.wrap(whole, like, dims, whole.shape)
    dims[mesh_dim] = 0
    return spread.redistribute(placements=dtensors.placements(dims)).to_local()


def _groups_to_check(inputs: list[Tensors], sharding: Sharding | None) -> list[ProcessGroup]:
    """With checks on, the groups of `sharding` and of every mesh in the call, each set of ranks once."""
    if not checks.active():
        return []
    groups = list(mesh_of(sharding)) if isinstance(sharding, Sharding) else []
    for each in inputs:
        for x in each.named().values():
            if is_dtensor(x) and x.device_mesh.get_coordinate() is not None:
                groups += x.device_mesh.get_all_groups()
    by_ranks: dict[tuple[int, ...], ProcessGroup] = {}
    for group in groups:
        if group is not None and group.size() > 1:
            by_ranks.setdefault(tuple(ranks_of(group)), group)
    return list(by_ranks.values())
