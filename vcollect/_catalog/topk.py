"""`topk`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._catalog.logits import hard_logits
from vcollect._catalog.operation import Case, Operation, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors


@dataclass(frozen=True)
class TopK(Operation):
    name = "topk"
    constants = ("logits",)
    k: int = option(8, 1, 3, 33, 64, 256)
    log_probs: bool = option(False, True)
    temperature: float = option(1.0, 0.7, 4.0)
    with_sorted_rows: bool = option(False, True)

    @property
    def least_classes(self) -> int:
        return self.k

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"logits": ROWS_AND_CLASSES}

    @property
    def result_dims(self) -> Dims:
        return ROWS

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [torch.float32, torch.int64]

    @property
    def options(self) -> dict[str, Any]:
        return {**super().options, "k": self.k}  # the function has no default for it

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        # Ascending rows are the hardest: each logit is among the k largest so far.
        return (randn(shape).sort().values if self.with_sorted_rows else randn(shape),)

    def reference(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        # A stable sort gives ties to the lower id, which torch.topk does not promise.
        ids = inputs["logits"].argsort(dim=-1, descending=True, stable=True)[..., : self.k]
        scaled = inputs["logits"] / self.temperature
        return (scaled.log_softmax(-1) if self.log_probs else scaled).gather(-1, ids), ids

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        return Traffic(math.prod(shape) * itemsize, math.prod(shape[:-1]) * self.k * (4 + 8))

    # Both forms find the ids too. Only the values can be compared, since torch breaks ties in any way.
    def timed(self) -> Function:
        k = self.k
        return lambda logits: vc.topk(logits, k)[0]

    def eager(self) -> Function:
        k = self.k
        return lambda logits: torch.topk(logits, k).values

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        logits = hard_logits()
        yield Case(cls(64, log_probs=True), "peaked", (logits.peaked[0],))
        yield Case(cls(log_probs=True, temperature=0.7), "+1000, temperature", (logits.shifted[0],))
        yield Case(cls(64), "sorted", (logits.masked[0].sort().values,))
        yield Case(cls(3), "3 classes", (logits.narrow[0],))
        yield Case(cls(), "ties and NaN, bf16", (logits.with_nan[0].round().bfloat16(),))
