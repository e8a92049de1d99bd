"""`logsumexp`, `all_logsumexp` and `log_softmax`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._catalog.logits import hard_logits
from vcollect._catalog.operation import Case, Exact, Operation, Traffic, option
from vcollect._catalog.tensors import ROWS, WHOLE, Dims, Function, Randn, Shape, Tensors, seeded_randn


def logsumexp(x: Tensor, dim: int) -> Tensor:
    """`torch.logsumexp`, but a row of -inf has gradient 0, not NaN."""
    total = x.detach().logsumexp(dim, keepdim=True)
    empty = total == -math.inf
    # Torch's gradient, exp(x - result), is wrong even in float64 for a row masked with -1e30.
    shift = total.nan_to_num(0, 0, 0)
    result = (x - shift).masked_fill(empty, 0).logsumexp(dim, keepdim=True) + shift
    return result.masked_fill(empty, -math.inf).squeeze(dim)


@dataclass(frozen=True)
class _OverDim(Operation):
    """The columns are dimension `dim`, and the rows are the first other one."""

    dim: int = option(-1, 0, 1)
    dtype: torch.dtype | None = option(None, torch.float32)  # noqa: RUF009

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"x": Dims(rows=int(self.dim == 0), columns=self.dim)}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        # At unit scale all long rows have the same logsumexp, and a check could not tell them apart.
        return (randn(shape).mul_(4),)

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [self.dtype or inputs["x"].dtype]

    @property
    def options(self) -> dict[str, Any]:
        return {**super().options, "dim": self.dim}  # the function has no default for it

    def split_options(self, sharding: vc.Sharding) -> dict[str, Any]:
        return {"group": sharding.vocab}

    @classmethod
    def case(cls, name: str, x: Tensor, dim: int = -1) -> Case:
        # A result in 16 bits would round away the errors that `verify` looks for.
        return Case(cls(dim, torch.promote_types(x.dtype, torch.float32)), name, (x,))


@dataclass(frozen=True)
class LogSumExp(_OverDim):
    name = "logsumexp"

    @property
    def result_dims(self) -> Dims:
        return ROWS

    def reference(self, inputs: Tensors) -> Tensor:
        return logsumexp(inputs["x"], self.dim)

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        size = math.prod(shape) * itemsize
        return Traffic((1 + 2 * backward) * size, (1 + backward) * size // shape[self.dim])

    def eager(self) -> Function:
        dim = self.dim
        return lambda x: torch.logsumexp(x, dim)

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        randn, shape = seeded_randn(), (4, 10, 32)
        yield cls.case("random", randn(shape), 0)
        # A plain exp overflows here, and adding the maximum back too early costs the gradient its digits.
        yield cls.case("peaked", 10 * randn(shape) + 1000, 0)
        yield cls.case("close to 1e8", 4 * randn(shape) + 1e8, 0)
        yield cls.case("odd sizes", 3 * randn((5, 7, 33)), 0)
        yield cls.case("long rows", 3 * randn((3, 50257)), 1)
        yield cls.case("inf and NaN", _with_special_values(randn(shape)), 0)


@dataclass(frozen=True)
class AllLogSumExp(Operation):
    name = "all_logsumexp"
    across_ranks = True

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"x": Dims(columns=0)}

    @property
    def result_dims(self) -> Dims:
        return WHOLE

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return (randn(shape),)

    def reference(self, inputs: Tensors) -> Tensor:
        return logsumexp(inputs["x"], 0)

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [inputs["x"].dtype]

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        randn = seeded_randn()
        yield Case(cls(), "random", (randn((ranks, 10, 32)),))
        yield Case(cls(), "inf and NaN", (_with_special_values(randn((ranks, 10, 32))),))
        yield Case(cls(), "large", (3 * randn((ranks, 257, 1031)),))


@dataclass(frozen=True)
class LogSoftmax(_OverDim):
    name = "log_softmax"

    @property
    def result_dims(self) -> Dims:
        return self.input_dims["x"]

    def reference(self, inputs: Tensors) -> Tensor:
        return inputs["x"].log_softmax(self.dim)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        upstream = exact.upstream[0].abs()
        return {"x": upstream + exact.results[0].exp() * upstream.sum(self.dim, keepdim=True)}

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Forward reads x for the normaliser, and again to write the result. Backward reads the upstream
        # gradient for its sum, and again with x to write the gradient.
        return Traffic((3 + 4 * backward) * math.prod(shape) * itemsize)

    def eager(self) -> Function:
        dim = self.dim
        return lambda x: torch.log_softmax(x, dim)

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        logits = hard_logits()
        yield cls.case("peaked", logits.peaked[0])
        yield cls.case("+1000", logits.shifted[0])
        yield cls.case("masked columns", logits.masked[0])
        yield cls.case("3 classes, bf16", logits.narrow[0].bfloat16())


def _with_special_values(x: Tensor) -> Tensor:
    """Spoil four of the rows. The others show whether the damage stays where it belongs."""
    x[:, 0] = -math.inf
    x[:-1, 1] = -math.inf
    x[-1, 2] = math.inf
    x[-1, 3] = math.nan
    return x
