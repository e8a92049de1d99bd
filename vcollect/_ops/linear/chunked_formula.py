"""Runs a formula on each chunk while its logits are there, to get the gradients of the chunk's statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect._ops.linear.chunks import Chunk, Selection
from vcollect._ops.linear.rows import rows_of
from vcollect._ops.losses.formula import Formula, RowLosses, depends_on_others, evaluate, has_rows
from vcollect._ranks import checks
from vcollect._ranks.headers import SHARED_ERRORS


class TrainedClosure(Exception):
    """`fn` has a tensor in its closure that requires a gradient, which only a real backward can give it."""


class ChunkedFormula:
    """It also collects the gradients of the `row_args` that are `trained`, undivided as all others are."""

    def __init__(self, formula: Formula, differentiable: int, sources: Sequence[torch.Tensor]) -> None:
        """The first `differentiable` outputs have a gradient, which goes to the `sources`."""
        self._formula, self._differentiable, self._row_args = (
            formula,
            differentiable,
            list(formula.row_args.values()),
        )
        self._trained = [
            at for at, x in enumerate(self._row_args) if isinstance(x, torch.Tensor) and x.requires_grad
        ]
        self.trained = [self._row_args[at] for at in self._trained]
        self._sources = [*sources, *self.trained]
        self._parts: list[RowLosses] = []
        self._grads: list[Sequence[torch.Tensor]] = []
        self._error: Exception | None = None

    def upstream_of(
        self, selection: Selection, chunk: Chunk, outputs: Sequence[torch.Tensor], row_status: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        self._selection = selection
        given = [*outputs, *[self._of_chunk(x, chunk) for x in self._row_args]]
        places = [*range(self._differentiable), *[len(outputs) + at for at in self._trained]]
        # Under activation checkpointing, asking for a saved tensor would run this whole forward pass again.
        with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x):
            starts = _DeadEnd.apply([given[at] for at in places], *self._sources)
            for at, x in zip(places, starts, strict=True):
                given[at] = x.clone()  # which `fn` may change in place
            rows = self._evaluate(given[: len(outputs)], row_status, given[len(outputs) :])
        if depends_on_others(rows.losses, starts):
            raise TrainedClosure
        if rows.losses.requires_grad:
            ones = torch.ones_like(rows.losses)
            grads = torch.autograd.grad(rows.losses, starts, ones, retain_graph=True, materialize_grads=True)
        else:
            grads = tuple(map(torch.zeros_like, starts))
        self._parts.append(rows._replace(losses=rows.losses.detach()))
        self._grads.append([x.detach() for x in grads[self._differentiable :]])
        return grads[: self._differentiable]

    def result(self) -> RowLosses:
        """For all rows."""
        if self._error is not None:
            raise self._error
        join = self._selection.join
        losses, metrics = (
            join([part.losses for part in self._parts]),
            [part.metrics or () for part in self._parts],
        )
        return RowLosses(
            losses, None if self._parts[0].metrics is None else tuple(map(join, zip(*metrics, strict=True)))
        )

    def totals(self) -> list[torch.Tensor]:
        """The gradients of those that are `trained`."""
        return [
            self._selection.join(parts) if has_rows(x) else torch.stack(parts).sum()
            for x, parts in zip(self.trained, zip(*self._grads, strict=True), strict=True)
        ]

    def _of_chunk(self, x: Any, chunk: Chunk) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        return rows_of(x.detach(), chunk.rows, len(self._selection.shape)) if has_rows(x) else x.detach()

    def _evaluate(
        self, outputs: Sequence[torch.Tensor], row_status: torch.Tensor, row_args: Sequence[Any]
    ) -> RowLosses:
        try:
            return evaluate(self._formula, outputs, row_status, row_args)
        except SHARED_ERRORS as error:
            if not checks.active():
                raise
            self._error = self._error or error  # the other ranks hear of it after the last chunk
            return RowLosses(row_status, None)


class _DeadEnd(torch.autograd.Function):
    """Copies of values that came from the `sources`. The chunk's own gradient stops short of this node, so
    any that reaches it is from a tensor that `fn` has kept."""

    @staticmethod
    def forward(ctx: Any, values: Sequence[torch.Tensor], *sources: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return tuple([x.clone() for x in values])

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        raise RuntimeError(
            "a tensor that token_loss gave to fn has been kept and differentiated, and over LinearLogits its "
            "gradient would be lost. Make it a part of the loss that fn returns, or use logit_stats"
        )
