"""The tensors in which the chunks' gradients are collected."""

import math

import torch

from vcollect import _backend as backend
from vcollect._ops.linear import unscaled
from vcollect._ops.linear.chunks import Inputs, Selection
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._ops.linear.rows import Rows, run_of
from vcollect._ops.products import TILE

# The gradient of a weight with fewer elements fits into the memory that the last chunk frees.
_FEWEST_TO_HALVE = 1 << 28


def sum_dtype(plan: ChunkPlan, index: int) -> torch.dtype:
    """In what the gradient of the input of that index is added up."""
    products, logits = plan.dtypes[index // 3]
    if products is None:
        return logits
    return products if index % 3 == 1 and plan.accum_dtype is products else backend.state_dtype(products)


def is_packed(plan: ChunkPlan, index: int, x: torch.Tensor) -> bool:
    """Whether the unscaled gradient of x, the input of that index, is."""
    is_hidden = index % 3 == 0 and plan.dtypes[index // 3].products is not None
    return plan.packs_hidden_grad and is_hidden and x.dtype is torch.bfloat16


def unscaled_dtype(plan: ChunkPlan, index: int, x: torch.Tensor) -> torch.dtype:
    return torch.float16 if is_packed(plan, index, x) else sum_dtype(plan, index)


class Totals:
    """Each is made when it is first needed. Rows that are skipped, and padding, get 0."""

    def __init__(
        self,
        plan: ChunkPlan,
        inputs: Inputs,
        selection: Selection,
        width: int,
        *,
        is_final: bool,
        has_all_rows: bool = False,
        may_halve: bool = False,
    ) -> None:
        """Unless the upstream gradient `is_final`, they are `unscaled`. `has_all_rows` is about a chunk."""
        self._plan, self._inputs, self.selection, self._width = plan, inputs, selection, width
        self._is_final, self.has_all_rows, self._may_halve = is_final, has_all_rows, may_halve
        self._tensors: dict[int, list[torch.Tensor]] = {}
        self._scales: list[torch.Tensor] = []

    def of_rows(self, index: int) -> torch.Tensor:
        """That of the hidden states or of dense logits, with the rows flattened."""
        if index not in self._tensors:
            x = self._inputs[index]
            new = x.new_empty if self.selection.numbers is None else x.new_zeros
            self._tensors[index] = [new((math.prod(x.shape[:-1]), x.shape[-1]), dtype=self.dtype(index))]
        return self._tensors[index][0]

    def of_classes(self, index: int, columns: slice) -> list[tuple[slice, torch.Tensor]]:
        """That of a weight or a bias, as one or two parts. Each comes with its place among the `columns`."""
        if index not in self._tensors:
            self._tensors[index] = self._new_for_classes(index)
        parts: list[tuple[slice, torch.Tensor]] = []
        start = -columns.start
        for total in self._tensors[index]:
            place = slice(max(start, 0), min(start + len(total), columns.stop - columns.start))
            if place.start < place.stop or not parts:
                parts.append((place, run_of(total, slice(place.start - start, place.stop - start))))
            start += len(total)
        return parts

    def store_hidden(self, index: int, rows: Rows, sums: torch.Tensor) -> None:
        dtype, is_run = self.dtype(index), isinstance(rows, slice)
        if not self._is_final and is_packed(self._plan, index, self._inputs[index]):
            packed = self.of_rows(index)[rows] if is_run else torch.empty_like(sums, dtype=dtype)
            self._scales.append(unscaled.pack(sums, packed))
            if not is_run:
                self.of_rows(index)[rows] = packed
        elif is_run and len(sums) == self.selection.size:
            self._tensors[index] = [sums.to(dtype)]
        else:
            self.of_rows(index)[rows] = sums if is_run else sums.to(dtype)

    def dtype(self, index: int) -> torch.dtype:
        x, plan = self._inputs[index], self._plan
        if not self._is_final:
            return unscaled_dtype(plan, index, x)
        is_one_product = index % 3 == 1 and self.has_all_rows and x.dtype is plan.dtypes[index // 3].products
        return x.dtype if index % 3 == 0 or is_one_product else sum_dtype(plan, index)

    def by_name(self) -> dict[str, torch.Tensor]:
        """With the `unscaled.names`."""
        found = {}
        for index, (total, *rest) in self._tensors.items():
            name, of_scales, of_rest = unscaled.names(index)
            found[name] = total if index % 3 else total.view(self._inputs[index].shape)
            if rest:
                found[of_rest] = rest[0]
            elif total.dtype is torch.float16 and self._scales:
                found[of_scales] = self.selection.join(self._scales)
        return found

    def _new_for_classes(self, index: int) -> list[torch.Tensor]:
        x, dtype = self._inputs[index], self.dtype(index)
        first = len(x)
        if (
            self._may_halve
            and x.ndim == 2
            and x.numel() >= _FEWEST_TO_HALVE
            and dtype.itemsize == 2 * x.itemsize
        ):
            first = min(-(-len(x) // (2 * TILE)) * TILE, len(x))
        totals = []
        for start, stop in [(0, first), *[(first, len(x))] * (first < len(x))]:
            totals.append(x.new_empty((stop - start, *x.shape[1:]), dtype=dtype))
            if stop > self._width:
                totals[-1][max(self._width - start, 0) :].zero_()
        return totals
