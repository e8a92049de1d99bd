"""`merge_states` and `all_merge_states`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._catalog.logsumexp import logsumexp
from vcollect._catalog.operation import Case, Exact, Operation, Traffic, option
from vcollect._catalog.tensors import ROWS, WHOLE, Dims, Function, Randn, Shape, Tensors, seeded_randn

LOG_OF_BASE = {"e": 1.0, "2": math.log(2)}


def merge_states(values: Tensor, lse: Tensor, dim: int = 0, base: str = "e") -> tuple[Tensor, Tensor]:
    rate = LOG_OF_BASE[base]
    weights, values = _weights_and_values(values, rate * lse, dim)
    return (weights[..., None] * values).sum(dim), logsumexp(rate * lse, dim) / rate


def _weights_and_values(values: Tensor, lse: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """Both are 0 for an empty state."""
    empty = lse == -math.inf
    weights = lse.masked_fill(empty.all(dim, keepdim=True), 0).softmax(dim)
    return weights.masked_fill(empty, 0), values.masked_fill(empty[..., None], 0)


@dataclass(frozen=True)
class MergeStates(Operation):
    """The states lie along dimension 0, and the rows along dimension 1."""

    name = "merge_states"
    base: str = option("e", "2")

    @property
    def input_dims(self) -> dict[str, Dims]:
        return dict.fromkeys(["values", "lse"], Dims(columns=0) if self.across_ranks else Dims(rows=1))

    @property
    def result_dims(self) -> Dims:
        return WHOLE if self.across_ranks else ROWS

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return randn(shape), randn(shape[:-1]).float()

    def reference(self, inputs: Tensors) -> tuple[Tensor, Tensor]:
        return merge_states(inputs["values"], inputs["lse"], 0, self.base)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        # A larger lse moves the result towards its state's values, by the difference of the two.
        rate, (grad_merged, grad_total) = LOG_OF_BASE[self.base], exact.upstream
        weights, values = _weights_and_values(exact.inputs["values"], rate * exact.inputs["lse"], 0)
        pull = rate * (grad_merged.abs() * (values.abs() + exact.results[0].abs())).sum(-1)
        return {"lse": weights * (pull + grad_total.abs())}

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [x.dtype for x in inputs.values()]

    def split_options(self, sharding: vc.Sharding) -> dict[str, Any]:
        return {}  # each rank merges its own rows

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Forward reads every state and writes one. Backward reads one and writes every state's gradient.
        return Traffic((1 + backward) * (shape[0] + 1) * math.prod(shape[1:]) * itemsize)

    def eager(self) -> Function:
        return lambda values, lse: (
            (lse.softmax(0)[..., None] * values).sum(0).to(values.dtype),
            lse.logsumexp(0),
        )

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        randn, shape = seeded_randn(), (ranks if cls.across_ranks else 5, 7, 3, 33)
        values, lse = randn(shape), 3 * randn(shape[:-1])
        yield Case(cls(base="2"), "+1000, base 2", (values, lse + 1000))
        # Empty all the states of one row, all but one of the next, and one of a third.
        lse[:, 0] = lse[:-1, 1] = lse[-1, 2] = -math.inf
        values = values.bfloat16().masked_fill(lse.isinf()[..., None], math.nan)
        yield Case(cls(), "empty states, bf16", (values, lse))
        if cls.across_ranks:
            yield Case(cls(), "large", (randn((ranks, 177, 4, 128)), 3 * randn((ranks, 177, 4))))


@dataclass(frozen=True)
class AllMergeStates(MergeStates):
    name = "all_merge_states"
    across_ranks = True
