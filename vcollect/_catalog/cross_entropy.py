"""`cross_entropy` and `token_stats`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._catalog.logits import RowLoss, expectation, flat_log_probs, hard_logits, only_rows
from vcollect._catalog.logsumexp import logsumexp
from vcollect._catalog.operation import Case, Exact, Operation, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors

IGNORED = -100
BYTES_PER_ROW = 8 + 8  # what a pass moves beside a row's logits: a label, and a maximum and a sum in fp32


def cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int = IGNORED, label_smoothing: float = 0.0
) -> Tensor:
    """Each row's loss."""
    flat = logits.reshape(-1, logits.shape[-1]), target.reshape(-1)
    losses = F.cross_entropy(
        *flat, reduction="none", ignore_index=ignore_index, label_smoothing=label_smoothing
    )
    return losses.view(target.shape)


def token_stats(
    logits: Tensor, target: Tensor, temperature: float = 1.0, ignore_index: int = IGNORED
) -> Tensor:
    """Each row's log-probability of its label, entropy and logsumexp, stacked."""
    valid_rows = target != ignore_index
    scaled = only_rows(valid_rows, logits) / temperature
    log_p = scaled.log_softmax(-1)
    logprob = log_p.gather(-1, (target * valid_rows)[..., None])[..., 0]
    return torch.stack([logprob, -expectation(log_p, log_p), logsumexp(scaled, -1)]).where(valid_rows, 0)


@dataclass(frozen=True)
class WithLabels(Operation):
    constants: ClassVar[tuple[str, ...]] = ("target",)
    ignore_index: int = option(IGNORED, -1, 0)
    with_ignored_labels: bool = option(False, True)

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"logits": ROWS_AND_CLASSES, "target": ROWS}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return randn(shape), self.random_labels(randn, shape)

    def random_labels(self, randn: Randn, shape: Shape) -> Tensor:
        labels = randn(shape).argmax(-1)
        if self.with_ignored_labels:
            labels[randn(shape[:-1]) > 0.5] = self.ignore_index
        return labels

    def valid_rows(self, inputs: Tensors) -> Tensor:
        return inputs["target"] != self.ignore_index

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic | None:
        # Forward reads the logits. Backward reads them again and writes their gradient.
        logits, per_row = math.prod(shape) * itemsize, math.prod(shape[:-1]) * BYTES_PER_ROW
        return Traffic(3 * logits, 2 * per_row) if backward else Traffic(logits, per_row)


@dataclass(frozen=True)
class CrossEntropy(WithLabels, RowLoss):
    name = "cross_entropy"
    label_smoothing: float = option(0.0, 0.1, 1.0)

    def row_losses(self, inputs: Tensors) -> Tensor:
        logits = only_rows(self.valid_rows(inputs), inputs["logits"])
        return cross_entropy(logits, inputs["target"], self.ignore_index, self.label_smoothing)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        p = only_rows(self.valid_rows(exact.inputs), exact.inputs["logits"]).softmax(-1)
        label = (1 - self.label_smoothing) * one_hot(exact.inputs) + self.label_smoothing / p.shape[-1]
        return {"logits": self.row_scale(exact) * (p + label)}

    def eager(self) -> Function:
        def loss(logits: Tensor, labels: Tensor) -> Tensor:
            if logits.ndim == 2:  # a small call is timed with nothing around it
                return F.cross_entropy(logits.float(), labels)
            return F.cross_entropy(logits.float().flatten(0, -2), labels.flatten())

        return loss

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        *plain, shifted, ignored = _hard_inputs()
        yield from (Case(cls(reduction="none"), *example) for example in plain)
        yield Case(cls(reduction="none", label_smoothing=0.1), "+1000, smoothing", shifted[1])
        yield Case(cls(label_smoothing=0.1), *ignored)


@dataclass(frozen=True)
class TokenStats(WithLabels):
    name = "token_stats"
    is_loss = True
    temperature: float = option(1.0, 0.7, 4.0)

    @property
    def result_dims(self) -> Dims:
        return ROWS

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [torch.float32] * 3

    def reference(self, inputs: Tensors) -> tuple[Tensor, ...]:
        return token_stats(inputs["logits"], inputs["target"], self.temperature, self.ignore_index).unbind()

    def gradient_sizes(self, exact: Exact) -> Tensors:
        valid_rows = self.valid_rows(exact.inputs)
        grad_logprob, grad_entropy, grad_logsumexp = (
            (upstream.abs() * valid_rows / self.temperature)[..., None] for upstream in exact.upstream
        )
        p = (only_rows(valid_rows, exact.inputs["logits"]) / self.temperature).softmax(-1)
        entropy_terms = p * (1 + exact.results[1][..., None]) + torch.special.entr(p)
        size = grad_logprob * (p + one_hot(exact.inputs)) + grad_entropy * entropy_terms + grad_logsumexp * p
        return {"logits": size}

    def timed(self) -> Function:
        def logprob_plus_entropy(logits: Tensor, labels: Tensor) -> Tensor:
            stats = vc.token_stats(logits, labels)
            return (stats.logprob + stats.entropy).mean()

        return logprob_plus_entropy

    def eager(self) -> Function:
        def logprob_plus_entropy(logits: Tensor, labels: Tensor) -> Tensor:
            log_p = flat_log_probs(logits)
            return (log_p.gather(-1, labels[:, None])[:, 0] - (log_p.exp() * log_p).sum(-1)).mean()

        return logprob_plus_entropy

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        *plain, shifted, ignored = _hard_inputs()
        yield from (Case(cls(), *example) for example in plain)
        yield Case(cls(temperature=0.7), "+1000, temperature", shifted[1])
        yield Case(cls(), *ignored)


def one_hot(inputs: Tensors) -> Tensor:
    logits = inputs["logits"]
    return inputs["target"][..., None] == torch.arange(logits.shape[-1], device=logits.device)


def spread_labels(x: Tensor) -> Tensor:
    """Labels from the first class to the last, so that they fall on different ranks."""
    return torch.linspace(0, x.shape[-1] - 1, x.shape[:-1].numel()).long().view(x.shape[:-1])


def _hard_inputs() -> list[tuple[str, tuple[Tensor, Tensor]]]:
    *pairs, valid_rows = hard_logits()
    peaked, shifted, masked, with_nan, narrow = (pair[0] for pair in pairs)
    return [
        ("peaked", (peaked, torch.tensor([7, 50256, 0]))),
        ("masked columns", (masked, spread_labels(masked[:, :700]))),
        ("3 classes", (narrow, spread_labels(narrow))),
        ("+1000", (shifted, spread_labels(shifted))),
        ("ignored labels, bf16", (with_nan.bfloat16(), spread_labels(with_nan).where(valid_rows, IGNORED))),
    ]
