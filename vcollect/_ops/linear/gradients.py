"""Takes the gradient of each chunk's logits back through the layer, and adds up the chunks."""

import math
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._ops.linear.chunks import Chunk, Inputs, Selection
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.losses.function import gradient_of
from vcollect._ops.losses.plan import Call, gradient_request
from vcollect._ops.products import add_product
from vcollect._ranks import collectives


def total_dtype(plan: ChunkPlan, index: int) -> torch.dtype:
    """In what the gradient of the input of that index is added up."""
    products, logits = plan.dtypes[index // 3]
    if products is None:
        return logits
    return products if index % 3 == 1 and plan.accum_dtype is products else backend.state_dtype(products)


class Gradients:
    def __init__(
        self, call: Call, plan: ChunkPlan, inputs: Inputs, selection: Selection, has_all_logits: bool = False
    ) -> None:
        """If it `has_all_logits`, those were saved and have to stay, and there are no chunks to add up."""
        self._call, self._plan, self._selection = call, plan, selection
        self._sides = [any(plan.needs[start : start + 3]) for start in range(0, len(inputs), 3)]
        self._overwrites = not has_all_logits and not any(
            needed and self._is_dense(side) for side, needed in enumerate(self._sides)
        )
        self._totals: dict[int, torch.Tensor] = {}
        for index, x in enumerate(inputs):
            if not plan.needs[index]:
                continue
            dtype: Any = total_dtype(plan, index)
            if has_all_logits and index % 3 == 1 and x.dtype is plan.dtypes[index // 3].products:
                dtype = x.dtype
            if index % 3:
                self._totals[index] = x.new_empty(x.shape, dtype=dtype)
            elif self._is_dense(index // 3):
                new = x.new_empty if selection.numbers is None else x.new_zeros
                self._totals[index] = new((math.prod(selection.shape), x.shape[-1]), dtype=dtype)
            else:
                self._totals[index] = x.new_empty((selection.size, x.shape[-1]), dtype=dtype)

    def add(self, chunk: Chunk, params: backend.Params, row_status: torch.Tensor) -> None:
        """Takes in a chunk, whose logits it uses up. `params` are those of its rows."""
        plan, sides = self._call.plan, [side for side, needed in enumerate(self._sides) if needed]
        request = gradient_request(
            plan, [x.dtype for x in chunk.logits], 2, self._sides, overwrite=self._overwrites
        )
        params = {**plan.params, **params, "needs_grad_p": self._sides[plan.loss.p_index]}
        grads: list[Any] = gradient_of(plan, request, tuple(chunk.logits), params)
        for side in sides:
            if self._is_dense(side):
                self._totals[3 * side][chunk.rows] = grads[side]
            else:
                self._through_layer(chunk, side, grads[side].to(chunk.hiddens[side].dtype), row_status)

    def finish(self) -> dict[int, torch.Tensor]:
        """The totals, by their inputs' indices. That of the hidden states is summed over `vocab`."""
        totals, vocab = self._totals, self._call.vocab
        for index in [index for index in totals if index % 3 == 0]:
            if self._is_dense(index // 3):
                totals[index] = totals[index].view((*self._selection.shape, totals[index].shape[-1]))
                continue
            if self._plan.reduce_hidden_grad and vocab is not None:
                collectives.total(totals[index], vocab, in_place=True)
            totals[index] = self._selection.spread(totals[index])
        return totals

    def _is_dense(self, side: int) -> bool:
        return self._plan.dtypes[side].products is None

    def _through_layer(self, chunk: Chunk, side: int, grad: torch.Tensor, row_status: torch.Tensor) -> None:
        grad_hidden, grad_weight, grad_bias = (self._totals.get(3 * side + offset) for offset in range(3))
        first, width = chunk.place.start == 0, self._call.plan.columns.width
        # Padding and rows that do not count may hold NaN, which a gradient of 0 would not cancel.
        if grad_hidden is not None:
            add_product(grad_hidden[chunk.place], grad[:, :width], chunk.weights[side][:width], first=True)
        if grad_weight is not None:
            hidden = chunk.hiddens[side].masked_fill((row_status == 0)[:, None], 0)
            add_product(grad_weight, grad.T, hidden, first=first)
        if grad_bias is not None:
            (grad_bias.zero_() if first else grad_bias).add_(grad.sum(0, dtype=grad_bias.dtype))
