"""Runs a formula on each chunk while its logits are there, to get the gradients of the chunk's statistics."""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect._ops.linear.chunks import Chunk, Selection
from vcollect._ops.linear.rows import rows_of
from vcollect._ops.losses.formula import Formula, RowLosses, depends_on_others, evaluate, has_rows
from vcollect._ranks import checks
from vcollect._ranks.headers import SHARED_ERRORS


class ChunkedFormula:
    """The losses keep their graph if it leads to anything but the statistics, such as a tensor in `row_args`
    or in the closure of `fn`. Autograd gives those their gradients as usual."""

    def __init__(self, formula: Formula, differentiable: int) -> None:
        """The first `differentiable` outputs have a gradient."""
        self._formula, self._differentiable = formula, differentiable
        self._parts: list[RowLosses] = []
        self._error: Exception | None = None

    def upstream_of(
        self, selection: Selection, chunk: Chunk, outputs: Sequence[torch.Tensor], row_status: torch.Tensor
    ) -> Sequence[torch.Tensor]:
        self._selection = selection
        leaves = [x.detach().requires_grad_() for x in outputs[: self._differentiable]]
        # Under activation checkpointing, asking for a saved tensor would run this whole forward pass again.
        hooks = torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x)
        with torch.enable_grad(), hooks:
            row_args = [
                rows_of(x, chunk.rows, len(selection.shape)) if has_rows(x) else x
                for x in self._formula.row_args.values()
            ]
            # Copies, which `fn` may change in place.
            rows = self._evaluate(
                [x.clone() for x in (*leaves, *outputs[len(leaves) :])], row_status, row_args
            )
        grads: Sequence[torch.Tensor] = (
            [torch.zeros_like(x) for x in leaves]
            if not rows.losses.requires_grad
            else torch.autograd.grad(
                rows.losses, leaves, torch.ones_like(rows.losses), retain_graph=True, materialize_grads=True
            )
        )
        if not depends_on_others(rows.losses, leaves):
            rows = rows._replace(losses=rows.losses.detach())
            for leaf in leaves:
                leaf.register_hook(_refuse_gradient)
        self._parts.append(rows)
        return grads

    def result(self) -> RowLosses:
        """For all rows."""
        if self._error is not None:
            raise self._error
        join, first = self._selection.join, self._parts[0]
        losses = join([part.losses for part in self._parts])
        if first.metrics is None:
            return RowLosses(losses, None)
        return RowLosses(
            losses, tuple(map(join, zip(*[part.metrics or () for part in self._parts], strict=True)))
        )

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


def _refuse_gradient(_: torch.Tensor) -> None:
    raise RuntimeError(
        "a statistic that token_loss gave to fn has been kept and differentiated, and over LinearLogits its "
        "gradient would be lost. Make it a part of the loss that fn returns, or use logit_stats"
    )
