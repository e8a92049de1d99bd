"""`kl_div_with_logits` and `jsd_with_logits`."""

import abc
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vcollect._catalog.logits import RowLoss, expectation, flat_log_probs, hard_logits, only_rows
from vcollect._catalog.operation import MASKED, Case, Exact, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors


def kl(student: Tensor, teacher: Tensor, temperature: float = 1.0, reverse: bool = False) -> Tensor:
    """Each row's KL(teacher || student), or with `reverse` KL(student || teacher)."""
    log_q, log_p = ((x / temperature).log_softmax(-1) for x in (student, teacher))
    return expectation(log_q, log_q - log_p) if reverse else expectation(log_p, log_p - log_q)


def jsd(student: Tensor, teacher: Tensor, temperature: float = 1.0, beta: float = 0.5) -> Tensor:
    """Each row's Jensen-Shannon divergence. Forward and reverse KL are the two ends of `beta`'s range."""
    if beta in (0, 1):
        return kl(student, teacher, temperature, reverse=beta == 1)
    # Without the clamp, logaddexp of two -inf would have the gradient NaN.
    log_q, log_p = ((x / temperature).log_softmax(-1).clamp(min=MASKED) for x in (student, teacher))
    log_m = torch.logaddexp(log_p + math.log(beta), log_q + math.log1p(-beta))
    return beta * expectation(log_p, log_p - log_m) + (1 - beta) * expectation(log_q, log_q - log_m)


@dataclass(frozen=True)
class Divergence(RowLoss):
    constants: ClassVar[tuple[str, ...]] = ("mask",)
    forward_reads: ClassVar[int]
    temperature: float = option(1.0, 0.7, 4.0)
    with_mask: bool = option(False, True)

    @property
    @abc.abstractmethod
    def jsd_beta(self) -> float:
        """The `beta` at which `jsd` is this divergence."""

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"student": ROWS_AND_CLASSES, "teacher": ROWS_AND_CLASSES, **self.mask_dims}

    @property
    def mask_dims(self) -> dict[str, Dims]:
        return {"mask": ROWS} if self.with_mask else {}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return randn(shape), randn(shape), *self.random_mask(randn, shape)

    def random_mask(self, randn: Randn, shape: Shape) -> list[Tensor]:
        return [randn(shape[:-1]) < 0.5] if self.with_mask else []

    def valid_rows(self, inputs: Tensors) -> Tensor:
        return inputs.get("mask", torch.ones_like(inputs["student"][..., 0])).bool()

    def row_losses(self, inputs: Tensors) -> Tensor:
        student, teacher = self._valid_logits(inputs)
        return jsd(student, teacher, self.temperature, self.jsd_beta)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        student, teacher = ((x / self.temperature).log_softmax(-1) for x in self._valid_logits(exact.inputs))
        size = self.row_scale(exact) / self.temperature * (student.exp() + teacher.exp())
        divergence = self.row_losses(exact.inputs)[..., None]

        # A side that weights a sum has a gradient like p·(log ratio - divergence). The other's is p - q.
        def weighting(own: Tensor, other: Tensor) -> Tensor:
            log_ratio = (own - other).masked_fill(own.exp() == 0, 0)
            return size * (1 + log_ratio.abs().nan_to_num(posinf=0) + divergence)

        return {
            "student": weighting(student, teacher) if self.jsd_beta > 0 else size,
            "teacher": weighting(teacher, student) if self.jsd_beta < 1 else size,
        }

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic | None:
        # Backward reads both inputs again, and writes the student's gradient.
        return Traffic((2 * self.forward_reads + 3 * backward) * math.prod(shape) * itemsize)

    def _valid_logits(self, inputs: Tensors) -> list[Tensor]:
        return [only_rows(self.valid_rows(inputs), inputs[name]) for name in ("student", "teacher")]


@dataclass(frozen=True)
class KLDivWithLogits(Divergence):
    name = "kl_div_with_logits"
    forward_reads = 1
    reverse: bool = option(False, True)

    @property
    def jsd_beta(self) -> float:
        return float(self.reverse)

    def eager(self) -> Function:
        return lambda student, teacher: F.kl_div(
            flat_log_probs(student), flat_log_probs(teacher), reduction="batchmean", log_target=True
        )

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        return _examples(cls(), "reverse", reverse=True)


@dataclass(frozen=True)
class JSDWithLogits(Divergence):
    name = "jsd_with_logits"
    forward_reads = 2  # the mixture needs both normalisers first
    beta: float = option(0.5, 0.0, 1.0, 0.1, 0.999)

    @property
    def jsd_beta(self) -> float:
        return self.beta

    def eager(self) -> Function:
        def loss(student: Tensor, teacher: Tensor) -> Tensor:
            s, t = flat_log_probs(student), flat_log_probs(teacher)
            mixture = torch.logaddexp(s, t) - math.log(2)
            return 0.5 * ((s.exp() * (s - mixture)).sum(-1) + (t.exp() * (t - mixture)).sum(-1)).mean()

        return loss

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        return _examples(cls(), "beta 0.1", beta=0.1)


def _examples(mean: Divergence, label: str, **option: Any) -> Iterator[Case]:
    """Hard inputs with the default options, and some with `option`, which `label` names."""
    logits, rows = hard_logits(), replace(mean, reduction="none")
    yield Case(rows, "peaked", logits.peaked.unbind())
    yield Case(replace(rows, temperature=0.7), "+1000, temperature", logits.shifted.unbind())
    yield Case(rows, "masked columns", logits.masked.unbind())
    with_nan = (*logits.with_nan.bfloat16(), logits.valid_rows)
    yield Case(replace(mean, with_mask=True), "masked rows, bf16", with_nan)
    swapped = logits.masked.flip(0).unbind()
    yield Case(replace(rows, temperature=2.0, **option), f"{label}, masked columns", swapped)
    yield Case(replace(mean, **option), f"{label}, 3 classes", logits.narrow.unbind())
