"""Launches the kernels of kernels/cuda/folded.cuh, whose first lines say what they are for."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from vcollect._backend.native import structs
from vcollect._backend.native.cuda.unplanned import Kernel, Loaded
from vcollect._backend.native.variants import Variant
from vcollect._backend.passes import Params

_HEADER = "cuda/folded.cuh"
_WARP = 32


def kernels(variant: Variant) -> list[Kernel]:
    """For the loss of that variant, in the order of `Folding`."""
    threads = structs.constant(_HEADER, "kFoldThreads")
    gradient = variant._replace(name=f"{variant.name}.gradient", arguments=("bf16",))
    return [
        Kernel(
            f"{gradient.label}-fold", _HEADER, "fold<bf16>", "FoldArguments", threads, gradient, "FoldJob"
        ),
        *[
            Kernel(f"{name}-bf16-rows", _HEADER, f"{name}<bf16>", "LabelTermArguments", threads)
            for name in ("finish_hidden_gradient", "finish_weight_gradient")
        ],
    ]


class Folding(NamedTuple):
    """The operands are bf16 with aligned rows."""

    fold: Loaded
    hidden_term: Loaded
    weight_term: Loaded

    def factors(
        self, row_data: Any, hidden: torch.Tensor, params: Params, scaled: torch.Tensor | None
    ) -> "Factors":
        """From what the product has left, and the gradient's parameters. Fills `scaled` from `hidden`."""
        rows, (shifts, label_logits) = len(hidden), row_data.contiguous()
        found = shifts.new_empty(rows), shifts.new_empty(rows), shifts.new_empty(rows, dtype=torch.int32)
        values = shifts, label_logits, *found, scaled, hidden, hidden.stride(0), *hidden.shape
        self.fold.run(_blocks(*hidden.shape), values, params)
        return Factors(self, hidden, *found)


class Factors(NamedTuple):
    """The numbers of each row of `hidden`. A total is contiguous, in fp32 or bf16."""

    kernels: Folding
    hidden: torch.Tensor
    of_weights: torch.Tensor
    of_label: torch.Tensor
    label_columns: torch.Tensor

    def finish_hidden_gradient(self, total: torch.Tensor, weight: torch.Tensor) -> None:
        """`total` is the product of the stored weights and `weight`."""
        self._run(self.kernels.hidden_term, total, self.label_columns, None, weight, 0)

    def finish_weight_gradient(self, parts: Sequence[tuple[slice, torch.Tensor]]) -> None:
        """Each is some classes and their total, to which the product of the weights has been added."""
        columns, order = self.label_columns.sort(stable=True)
        for classes, total in parts:
            self._run(self.kernels.weight_term, total, columns, order, self.hidden, classes.start)

    def _run(
        self,
        kernel: Loaded,
        total: torch.Tensor,
        columns: torch.Tensor,
        order: torch.Tensor | None,
        operand: torch.Tensor,
        first_class: int,
    ) -> None:
        tensors = total, self.of_weights, self.of_label, columns, order, operand
        sizes = operand.stride(0), *self.hidden.shape, first_class, len(total), int(total.itemsize == 4)
        kernel.run(_blocks(*self.hidden.shape), (*tensors, *sizes))


def _blocks(rows: int, depth: int) -> int:
    warps = rows * -(-depth // structs.constant(_HEADER, "kSlabColumns"))
    return -(-warps * _WARP // structs.constant(_HEADER, "kFoldThreads"))
