"""Takes the gradient of each chunk's logits back through the layer, and adds up the chunks."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import product
from vcollect._ops.linear import totals
from vcollect._ops.linear.chunks import Chunk, Inputs, Layer, Selection
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.losses.function import gradient_of
from vcollect._ops.losses.plan import Call, gradient_request
from vcollect._ops.products import add_product, aligned_parts, as_operand
from vcollect._ranks import collectives


class Gradients:
    """The chunks are runs of rows with all the classes, or runs of classes with all the rows, in order."""

    def __init__(
        self,
        call: Call,
        plan: ChunkPlan,
        inputs: Inputs,
        selection: Selection,
        *,
        is_final: bool,
        has_all_rows: bool,
    ) -> None:
        """Unless the upstream gradient `is_final`, the results are `totals`, which have yet to be scaled."""
        self._call, self._plan, self._inputs, self._selection = call, plan, inputs, selection
        self._is_final, self._has_all_rows = is_final, has_all_rows
        self._sides = [any(plan.needs[start : start + 3]) for start in range(0, len(inputs), 3)]
        self._vocab = call.vocab if plan.reduce_hidden_grad else None
        self._totals: dict[int, torch.Tensor] = {}
        self._scales: list[torch.Tensor] = []
        # Of the rows that are being worked on:
        self._hidden_sums: torch.Tensor | None = None
        self._harmless_hidden: torch.Tensor | None = None

    def add_logits(
        self,
        chunk: Chunk,
        logits: Sequence[torch.Tensor],
        params: backend.Params,
        *,
        may_overwrite: bool = True,
    ) -> None:
        """`params` are those of the chunk's rows, with their "row_status"."""
        plan, sides = self._call.plan, [side for side, needed in enumerate(self._sides) if needed]
        dense = [not isinstance(x, Layer) for x in chunk.layers]
        overwrite = may_overwrite and not any(dense[side] for side in sides)
        request = gradient_request(plan, [x.dtype for x in logits], 2, self._sides, overwrite=overwrite)
        if not any(dense):
            request = request._replace(width=None)
        every = {**self.params_for(chunk, params), "needs_grad_p": self._sides[plan.loss.p_index]}
        grads: list[Any] = gradient_of(plan, request, tuple(logits), every)
        for side in sides:
            if dense[side]:
                self._total(3 * side)[chunk.rows] = grads[side]
            else:
                grad = as_operand(grads[side], chunk.layers[side].weight.dtype)
                self.add_gradient(chunk, grad, params["row_status"], side)

    def params_for(self, chunk: Chunk, params: backend.Params) -> backend.Params:
        """All that the gradient's pass takes. To that, a run of classes is a shard."""
        plan, columns = self._call.plan, chunk.columns
        shard = {
            "vocab_start": plan.columns.start + columns.start,
            "shard_width": columns.stop - columns.start,
        }
        return {**plan.params, **params, **shard}

    def add_gradient(self, chunk: Chunk, grad: torch.Tensor, row_status: torch.Tensor, side: int = 0) -> None:
        """`grad` is that of the chunk's logits."""
        if self._plan.needs[3 * side + 2]:
            of_bias = self._total(3 * side + 2)[chunk.columns]
            (of_bias if chunk.place.start else of_bias.zero_()).add_(grad.sum(0, dtype=of_bias.dtype))
        if self._plan.needs[3 * side + 1] and self._harmless_hidden is None:
            self._harmless_hidden = hidden = chunk.layers[side].hidden
            if self._selection.numbers is None:
                # Rows that do not count may hold NaN, which a gradient of 0 would not cancel.
                self._harmless_hidden = hidden.masked_fill((row_status == 0)[:, None], 0)
        self._through_layer(chunk, side, grad)

    def add_weights(
        self, chunk: Chunk, kernels: product.Product, stored: product.Stored, params: backend.Params
    ) -> None:
        """For a chunk whose product has stored `product.WEIGHTS`."""
        hidden = product.as_operand(chunk.layers[0].hidden)
        self._harmless_hidden = hidden.new_empty(hidden.shape) if self._plan.needs[1] else None
        factors = kernels.folding.factors(
            stored.row_data, hidden, self.params_for(chunk, params), self._harmless_hidden
        )
        self._through_layer(chunk, 0, stored.values, factors)

    def unwritten_room(self, columns: int) -> torch.Tensor | None:
        """The memory of the weight's gradient from that class on, if it can hold a gradient of logits."""
        total = self._total(1)
        return (
            total[columns : self._call.plan.columns.width].view(-1)
            if total.dtype is self._plan.dtypes[0].products
            else None
        )

    def finish(self) -> dict[str, torch.Tensor]:
        """Each "total<its input's index>", and the "scales" of one that is packed."""
        found = {}
        for index, total in sorted(self._totals.items()):
            found[f"total{index}"] = total.view(self._inputs[index].shape)
        return {**found, "scales": self._selection.join(self._scales)} if self._scales else found

    def _through_layer(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: product.Factors | None = None
    ) -> None:
        is_last = chunk.columns.stop == self._call.plan.columns.width
        needs_hidden, needs_weight = self._plan.needs[3 * side : 3 * side + 2]
        # The ranks add up the hidden states' gradient while the weight's is formed. With no such sum the
        # weight's comes first, so that the copy of the hidden states has gone when their gradient is made.
        overlaps = needs_hidden and is_last and self._vocab is not None
        if overlaps:
            self._add_to_hidden(chunk, side, grad, factors)
        with collectives.summing(self._hidden_sums, self._vocab) if overlaps else contextlib.nullcontext():  # type: ignore[arg-type]
            if needs_weight:
                self._add_to_weight(chunk, side, grad, factors)
        if is_last:
            self._harmless_hidden = None
        if needs_hidden and not overlaps:
            self._add_to_hidden(chunk, side, grad, factors)
        if needs_hidden and is_last:
            self._store_hidden(chunk, 3 * side)

    def _add_to_weight(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: product.Factors | None
    ) -> None:
        total, hidden = self._total(3 * side + 1)[chunk.columns], self._harmless_hidden
        assert hidden is not None
        for part in aligned_parts(grad, grad.shape[1]):
            add_product(total[part], grad[:, part].T, hidden, first=chunk.place.start == 0)
        if factors is not None:
            factors.finish_weight_gradient(total)

    def _add_to_hidden(
        self, chunk: Chunk, side: int, grad: torch.Tensor, factors: product.Factors | None
    ) -> None:
        weight, first = chunk.layers[side].weight, self._hidden_sums is None
        parts = aligned_parts(grad, grad.shape[1])
        if self._hidden_sums is None:
            dtype = totals.sum_dtype(self._plan, 3 * side)
            is_one_product = len(parts) == 1 and chunk.columns.stop == self._call.plan.columns.width
            if self._is_final and self._has_all_rows and is_one_product and self._vocab is None:
                dtype = weight.dtype if self._inputs[3 * side].dtype is weight.dtype else dtype
            self._hidden_sums = grad.new_empty((len(grad), weight.shape[1]), dtype=dtype)
        for part in parts:
            add_product(self._hidden_sums, grad[:, part], weight[part], first=first and part.start == 0)
        if factors is not None:
            factors.finish_hidden_gradient(self._hidden_sums, weight)

    def _store_hidden(self, chunk: Chunk, index: int) -> None:
        sums, self._hidden_sums = self._hidden_sums, None
        assert sums is not None
        dtype, is_run = self._dtype_of(index), isinstance(chunk.rows, slice)
        if not self._is_final and totals.is_packed(self._plan, index, self._inputs[index]):
            packed = self._total(index)[chunk.rows] if is_run else torch.empty_like(sums, dtype=dtype)
            self._scales.append(totals.pack(sums, packed))
            if not is_run:
                self._total(index)[chunk.rows] = packed
        elif is_run and len(sums) == self._selection.size:
            self._totals[index] = sums.to(dtype)
        else:
            self._total(index)[chunk.rows] = sums if is_run else sums.to(dtype)

    def _total(self, index: int) -> torch.Tensor:
        """It is made when it is first needed. Rows that are skipped, and padding, get 0."""
        if index not in self._totals:
            x, dtype = self._inputs[index], self._dtype_of(index)
            if index % 3:
                self._totals[index] = x.new_empty(x.shape, dtype=dtype)
                if len(x) > self._call.plan.columns.width:
                    self._totals[index][self._call.plan.columns.width :].zero_()
            else:
                new = x.new_empty if self._selection.numbers is None else x.new_zeros
                self._totals[index] = new((math.prod(self._selection.shape), x.shape[-1]), dtype=dtype)
        return self._totals[index]

    def _dtype_of(self, index: int) -> torch.dtype:
        x, plan = self._inputs[index], self._plan
        if not self._is_final:
            return totals.dtype_of(plan, index, x)
        is_written_once = index % 3 == 0 or (
            index % 3 == 1 and self._has_all_rows and x.dtype is plan.dtypes[index // 3].products
        )
        return x.dtype if is_written_once else totals.sum_dtype(plan, index)
