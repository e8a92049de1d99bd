"""`token_loss`, with two formulas: distillation from dense logits, and a policy loss from `LinearLogits`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._catalog.cross_entropy import IGNORED, WithLabels, spread_labels
from vcollect._catalog.linear import Fused, fused_examples, random_layer
from vcollect._catalog.logit_stats import LogitStats
from vcollect._catalog.logits import RowLoss, flat_log_probs, hard_logits
from vcollect._catalog.operation import Case, Exact, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors

ENTROPY_BONUS = 0.1
SOFTCAP = 3.0  # low enough to bend logits of unit size


def distillation(stats: Any) -> Tensor:
    return stats.kl - stats.logprob


def policy_loss(stats: Any, advantage: Tensor) -> Tensor:
    return -advantage * stats.logprob - ENTROPY_BONUS * stats.entropy


@dataclass(frozen=True)
class _Formula(WithLabels, RowLoss):
    """A formula over the statistics of a row and of its label."""

    constants = ("ids",)
    temperature: float = option(1.0, 0.7, 4.0)

    def valid_rows(self, inputs: Tensors) -> Tensor:
        return inputs["ids"] != self.ignore_index


@dataclass(frozen=True)
class TokenLoss(_Formula):
    """Cross-entropy plus KL."""

    name = "token_loss"
    kl_temperature: float | None = option(None, 2.0)

    @property
    def stats(self) -> LogitStats:
        return LogitStats(
            temperature=self.temperature,
            kl_temperature=self.kl_temperature,
            ignore_index=self.ignore_index,
            with_teacher=True,
        )

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"logits": ROWS_AND_CLASSES, "ids": ROWS, "teacher": ROWS_AND_CLASSES}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return randn(shape), self.random_labels(randn, shape), randn(shape)

    def function(self) -> Function:
        return lambda logits, ids, teacher, **options: vc.token_loss(
            distillation, logits, ids, teacher=teacher, **options
        )

    def row_losses(self, inputs: Tensors) -> Tensor:
        _, logprob, kl = self.stats.reference(inputs)
        return kl - logprob

    def gradient_sizes(self, exact: Exact) -> Tensors:
        scale = self.row_scale(exact)[..., 0]
        return self.stats.gradient_sizes(exact._replace(upstream=(0 * scale, scale, scale)))

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Backward reads both inputs again, and writes the student's gradient.
        return Traffic((2 + 3 * backward) * math.prod(shape) * itemsize)

    def eager(self) -> Function:
        temperature = self.kl_temperature or 1.0

        def loss(logits: Tensor, ids: Tensor, teacher: Tensor) -> Tensor:
            student = logits.float()
            log_q, log_p = (flat_log_probs(x / temperature) for x in (student, teacher.float()))
            kl = F.kl_div(log_q, log_p, reduction="batchmean", log_target=True)
            return F.cross_entropy(student.flatten(0, -2), ids.flatten()) + kl

        return loss

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        logits, rows = hard_logits(), cls(reduction="none", kl_temperature=2.0)
        for name, (student, teacher) in {"peaked": logits.peaked, "+1000": logits.shifted}.items():
            yield Case(rows, name, (student, spread_labels(student), teacher))
        student, teacher = logits.with_nan.bfloat16()
        labels = spread_labels(student).where(logits.valid_rows, IGNORED)
        yield Case(cls(kl_temperature=2.0), "ignored labels, bf16", (student, labels, teacher))


@dataclass(frozen=True)
class _PolicyLoss(_Formula):
    """A policy gradient with an entropy bonus. It is the reference of `LinearTokenLoss`."""

    @property
    def stats(self) -> LogitStats:
        return LogitStats(entropy=True, temperature=self.temperature, ignore_index=self.ignore_index)

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"logits": ROWS_AND_CLASSES, "ids": ROWS, "advantage": ROWS}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return randn(shape), *self.random_rollout(randn, shape)

    def random_rollout(self, randn: Randn, shape: Shape) -> tuple[Tensor, Tensor]:
        # Positive advantages keep the mean away from 0, where `bench` could not compare it.
        return self.random_labels(randn, shape), randn(shape[:-1]).float().sigmoid()

    def row_losses(self, inputs: Tensors) -> Tensor:
        _, logprob, entropy = self.stats.reference(inputs)
        return -inputs["advantage"] * logprob - ENTROPY_BONUS * entropy

    def gradient_sizes(self, exact: Exact) -> Tensors:
        scale, (_, logprob, _) = self.row_scale(exact)[..., 0], self.stats.reference(exact.inputs)
        upstream = 0 * scale, exact.inputs["advantage"] * scale, ENTROPY_BONUS * scale
        sizes = self.stats.gradient_sizes(exact._replace(upstream=upstream))
        return {**sizes, "advantage": scale * (1 + logprob.abs())}

    def eager(self) -> Function:
        def loss(logits: Tensor, ids: Tensor, advantage: Tensor) -> Tensor:
            log_p = logits.log_softmax(-1)
            logprob = log_p.gather(-1, ids[..., None])[..., 0]
            return (-advantage * logprob + ENTROPY_BONUS * (log_p.exp() * log_p).sum(-1)).mean()

        return loss


@dataclass(frozen=True)
class LinearTokenLoss(Fused, _PolicyLoss):
    """The policy loss, of an output layer with a softcap."""

    name = "linear_token_loss"
    variant_of = "token_loss"
    plain_class = _PolicyLoss

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {**self.layer_dims, "ids": ROWS, "advantage": ROWS}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return *random_layer(randn, shape, self.with_bias), *self.random_rollout(randn, shape)

    def function(self) -> Function:
        def loss(
            hidden: Tensor,
            weight: Tensor,
            ids: Tensor,
            advantage: Tensor,
            bias: Tensor | None = None,
            chunk_size: int | None = None,
            **options: Any,
        ) -> Any:
            logits = vc.LinearLogits(hidden, weight, bias, softcap=SOFTCAP, chunk_size=chunk_size)
            return vc.token_loss(policy_loss, logits, ids, advantage, entropy=True, **options)

        return loss

    def plain_inputs(self, inputs: Tensors) -> list[Tensor]:
        (logits,) = super().plain_inputs(inputs)
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return [SOFTCAP * torch.tanh(logits / SOFTCAP), inputs["ids"], inputs["advantage"]]

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        return fused_examples(
            cls(), cls(temperature=0.7, chunk_size=4, with_bias=True, with_ignored_labels=True)
        )
