"""`cross_entropy` with `z_loss`, `token_weight` and `class_weight`."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from vcollect._catalog.cross_entropy import IGNORED, CrossEntropy, one_hot, spread_labels
from vcollect._catalog.logits import hard_logits, only_rows
from vcollect._catalog.logsumexp import logsumexp
from vcollect._catalog.operation import Case, Exact, option
from vcollect._catalog.tensors import ROWS, WHOLE, Dims, Function, Randn, Shape, Tensors, seeded_randn


@dataclass(frozen=True)
class WeightedCrossEntropy(CrossEntropy):
    name = "weighted_cross_entropy"
    variant_of = "cross_entropy"
    constants = ("target", "class_weight")
    z_loss: float = option(0.0, 1e-4, 0.1)
    with_token_weight: bool = option(False, True)
    with_class_weight: bool = option(False, True)

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {
            **super().input_dims,
            **({"token_weight": ROWS} if self.with_token_weight else {}),
            **({"class_weight": WHOLE} if self.with_class_weight else {}),
        }

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return *super().random_inputs(randn, shape), *self._random_weights(randn, shape)

    def divisor(self, inputs: Tensors) -> Tensor | int:
        if self.reduction != "mean" or not self.with_class_weight:
            return super().divisor(inputs)
        valid_rows = self.valid_rows(inputs)
        total = (inputs["class_weight"][inputs["target"] * valid_rows] * valid_rows).sum()
        return total.where(total > 0, 1)

    def row_losses(self, inputs: Tensors) -> Tensor:
        return inputs.get("token_weight", 1) * self._before_token_weight(inputs)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        inputs, scale = exact.inputs, self.row_scale(exact)
        logits, smoothing = only_rows(self.valid_rows(inputs), inputs["logits"]), self.label_smoothing
        label = (1 - smoothing) * one_hot(inputs).double() + smoothing / logits.shape[-1]
        label = label * inputs.get("class_weight", 1)
        of_z_loss = 2 * self.z_loss * (1 + logits.logsumexp(-1, keepdim=True).abs())
        size = scale * (logits.softmax(-1) * (label.sum(-1, keepdim=True) + of_z_loss) + label)
        return {
            "logits": size * inputs["token_weight"][..., None].abs() if self.with_token_weight else size,
            "token_weight": scale[..., 0] * (1 + self._before_token_weight(inputs)),
        }

    def eager(self) -> Function:
        names, z_loss = list(self.input_dims), self.z_loss

        def loss(logits: Tensor, labels: Tensor, *others: Tensor) -> Tensor:
            weights, logits = dict(zip(names[2:], others, strict=True)), logits.float()
            class_weight = weights.get("class_weight")
            losses = F.cross_entropy(logits, labels, class_weight, reduction="none")
            losses = weights.get("token_weight", 1) * (losses + z_loss * logits.logsumexp(-1).square())
            return losses.mean() if class_weight is None else losses.sum() / class_weight[labels].sum()

        return loss

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        def case(name: str, x: Tensor, labels: Tensor, reduction: str, smoothing: float = 0.0) -> Case:
            operation = cls(
                reduction=reduction,
                label_smoothing=smoothing,
                z_loss=1e-4,
                with_token_weight=True,
                with_class_weight=True,
            )
            return Case(operation, name, (x, labels, *operation._random_weights(seeded_randn(), x.shape)))

        logits = hard_logits()
        peaked, shifted, with_nan = logits.peaked[0], logits.shifted[0], logits.with_nan[0].bfloat16()
        yield case("peaked", peaked, spread_labels(peaked), "none")
        yield case("+1000, smoothing", shifted, spread_labels(shifted), "none", 0.1)
        labels = spread_labels(with_nan).where(logits.valid_rows, IGNORED)
        yield case("ignored labels, bf16", with_nan, labels, "mean", 0.1)

    def _random_weights(self, randn: Randn, shape: Shape) -> list[Tensor]:
        shapes = [shape[:-1]] * self.with_token_weight + [shape[-1:]] * self.with_class_weight
        return [torch.sigmoid(randn(each).float()) for each in shapes]

    def _before_token_weight(self, inputs: Tensors) -> Tensor:
        logits, target = only_rows(self.valid_rows(inputs), inputs["logits"]), inputs["target"]
        losses = F.cross_entropy(
            logits.flatten(0, -2),
            target.flatten(),
            inputs.get("class_weight"),
            reduction="none",
            ignore_index=self.ignore_index,
            label_smoothing=self.label_smoothing,
        )
        return losses.view(target.shape) + self.z_loss * logsumexp(logits, -1).square()
