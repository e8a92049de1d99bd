"""Takes the gradient of each chunk's logits back through the layer, into the `Totals`."""

import contextlib
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import Layer, product
from vcollect._ops.linear.chunks import Chunk
from vcollect._ops.linear.plan import EARLY, ChunkPlan
from vcollect._ops.linear.rows import run_of
from vcollect._ops.linear.totals import Totals, sum_dtype
from vcollect._ops.losses.function import gradient_of
from vcollect._ops.losses.plan import Call, gradient_request
from vcollect._ops.products import add_product, aligned_parts, with_aligned_rows
from vcollect._ranks import collectives


class Gradients:
    """The chunks are runs of rows with all the classes, or runs of classes with all the rows, in order."""

    def __init__(self, call: Call, plan: ChunkPlan, totals: Totals) -> None:
        self._call, self._plan, self.totals = call, plan, totals
        self._sides = [any(plan.needs[start : start + 3]) for start in range(0, len(plan.needs), 3)]
        self._vocab = call.vocab if plan.reduce_hidden_grad else None
        # For results of each row, ranks take different plans unless all their weights are trained, or none.
        # They still make the same collectives if there is one sum for all the chunks.
        self._has_one_sum = self._vocab is not None and plan.when != EARLY
        # Of the rows that are being worked on:
        self._hidden_sums: Any = None
        self._harmless_hidden: Any = None

    def add_logits(
        self, chunk: Chunk, logits: list[torch.Tensor], params: backend.Params, *, may_overwrite: bool = True
    ) -> None:
        """It empties the list. `params` are those of the chunk's rows, with their "row_status"."""
        plan, sides = self._call.plan, [side for side, needed in enumerate(self._sides) if needed]
        dense = [not isinstance(x, Layer) for x in chunk.layers]
        overwrite = may_overwrite and not any(dense[side] for side in sides)
        request = gradient_request(plan, [x.dtype for x in logits], 2, self._sides, overwrite=overwrite)
        if not any(dense):
            request = request._replace(width=None)
        every = {**self.params_for(chunk, params), "needs_grad_p": self._sides[plan.loss.p_index]}
        grads: list[Any] = gradient_of(plan, request, tuple(logits), every)
        logits.clear()
        for side in sides:
            if dense[side]:
                self.totals.of_rows(3 * side)[chunk.rows] = grads[side]
            else:
                grads[side] = with_aligned_rows(grads[side], chunk.layers[side].weight.dtype)
                self.add_gradient(chunk, grads[side], params["row_status"], side)

    def add_gradient(self, chunk: Chunk, grad: torch.Tensor, row_status: torch.Tensor, side: int = 0) -> None:
        """`grad` is that of the chunk's logits."""
        if self._plan.needs[3 * side + 2]:
            ((_, of_bias),) = self.totals.of_classes(3 * side + 2, chunk.columns)
            (of_bias if chunk.place.start else of_bias.zero_()).add_(grad.sum(0, dtype=of_bias.dtype))
        if self._plan.needs[3 * side + 1] and self._harmless_hidden is None:
            self._harmless_hidden = chunk.layers[side].hidden
            if self.totals.selection.numbers is None:
                # Rows that do not count may hold NaN, which a gradient of 0 would not cancel.
                self._harmless_hidden = self._harmless_hidden.where((row_status != 0).unsqueeze(1), 0)
        self._through_layer(chunk, side, grad)

    def add_weights(
        self, chunk: Chunk, kernels: product.Product, stored: product.Stored, params: backend.Params
    ) -> None:
        """For a chunk whose product has stored `product.WEIGHTS`."""
        hidden, every = product.as_operand(chunk.layers[0].hidden), self.params_for(chunk, params)
        self._harmless_hidden = hidden.new_empty(hidden.shape) if self._plan.needs[1] else None
        factors = kernels.folding.factors(stored.row_data, hidden, every, self._harmless_hidden)
        self._through_layer(chunk, 0, stored.values, factors)

    def params_for(self, chunk: Chunk, params: backend.Params) -> backend.Params:
        """All that the gradient's pass takes. To that, a run of classes is a shard."""
        plan, columns = self._call.plan, chunk.columns
        shard = {
            "vocab_start": plan.columns.start + columns.start,
            "shard_width": columns.stop - columns.start,
        }
        return {**plan.params, **params, **shard}

    def _through_layer(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: backend.Factors | None = None
    ) -> None:
        is_last = chunk.columns.stop == self._call.plan.columns.width
        needs_hidden, needs_weight = self._plan.needs[3 * side : 3 * side + 2]
        selection = self.totals.selection
        ends_sums = needs_hidden and is_last and (not self._has_one_sum or chunk.place.stop == selection.size)
        # The ranks add up the hidden states' gradient while the weight's is formed. With no such sum the
        # weight's comes first, so that the copy of the hidden states has gone when their gradient is made.
        vocab = self._vocab if ends_sums else None
        if vocab is not None:
            self._add_to_hidden(chunk, side, grad, factors)
        with contextlib.nullcontext() if vocab is None else collectives.summing(self._hidden_sums, vocab):
            if needs_weight:
                self._add_to_weight(chunk, side, grad, factors)
        if is_last:
            self._harmless_hidden = None
        if needs_hidden and vocab is None:
            self._add_to_hidden(chunk, side, grad, factors)
        if ends_sums:
            rows = selection.rows_at(slice(0, selection.size)) if self._has_one_sum else chunk.rows
            self.totals.store_hidden(3 * side, rows, self._hidden_sums)
            self._hidden_sums = None

    def _add_to_weight(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: backend.Factors | None
    ) -> None:
        parts = self.totals.of_classes(3 * side + 1, chunk.columns)
        hidden, first = self._harmless_hidden, chunk.place.start == 0
        for classes, total in parts:
            own = run_of(grad, classes, 1)
            if not backend.accumulate.add(total, own, hidden, first=first):
                for part in aligned_parts(own, len(total)):
                    add_product(run_of(total, part), run_of(own, part, 1).T, hidden, first=first)
        if factors is not None:
            factors.finish_weight_gradient(parts)

    def _add_to_hidden(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: backend.Factors | None
    ) -> None:
        weight, first = chunk.layers[side].weight, chunk.columns.start == 0
        if self._hidden_sums is None:
            # A product that gives the whole gradient can round it at once.
            is_whole = self.totals.has_all_rows and grad.shape[1] == self._call.plan.columns.width
            is_direct = is_whole and self._vocab is None and self.totals.dtype(3 * side) is weight.dtype
            dtype = weight.dtype if is_direct else sum_dtype(self._plan, 3 * side)
            rows = self.totals.selection.size if self._has_one_sum else grad.shape[0]
            self._hidden_sums = grad.new_empty((rows, weight.shape[1]), dtype=dtype)
        sums = run_of(self._hidden_sums, chunk.place) if self._has_one_sum else self._hidden_sums
        for part in reversed(aligned_parts(grad, grad.shape[1])):  # so that only a small sum is rounded twice
            add_product(sums, run_of(grad, part, 1), run_of(weight, part), first=first)
            first = False
        if factors is not None:
            factors.finish_hidden_gradient(sums, weight)
