"""`linear_cross_entropy` and `linear_kl_div`: a loss from logits, behind an output layer."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from vcollect._catalog.cross_entropy import CrossEntropy
from vcollect._catalog.divergences import KLDivWithLogits
from vcollect._catalog.logits import RowLoss
from vcollect._catalog.operation import RTOL, Case, Exact, option
from vcollect._catalog.tensors import ROWS, Dims, Function, Randn, Shape, Tensors, seeded_randn

CLASSES_FIRST = Dims(columns=0)


@dataclass(frozen=True)
class Fused(RowLoss):
    """Takes everything that it can from the plain loss, which gets the layer's logits."""

    plain_class: ClassVar[type[RowLoss]]
    chunk_size: int | None = option(None, 1, 4)
    with_bias: bool = option(False, True)

    @property
    def plain(self) -> RowLoss:
        return self.plain_class(
            **{field.name: getattr(self, field.name) for field in fields(self.plain_class)}
        )

    @property
    def layer_dims(self) -> dict[str, Dims]:
        return {
            "hidden": ROWS,
            "weight": CLASSES_FIRST,
            **({"bias": CLASSES_FIRST} if self.with_bias else {}),
        }

    def plain_inputs(self, inputs: Tensors) -> list[Tensor]:
        logits = [F.linear(inputs["hidden"], inputs["weight"], inputs.get("bias"))]
        if "teacher_hidden" in inputs:
            logits.append(F.linear(inputs["teacher_hidden"], inputs["teacher_weight"]))
        return [*logits, *(inputs[name] for name in ("target", "mask") if name in inputs)]

    def reference(self, inputs: Tensors) -> Tensor:
        return self.plain.reference(self.plain.named(self.plain_inputs(inputs)))

    def rows_summed(self, inputs: Tensors) -> float:
        return self.plain.rows_summed(self.plain.named(self.plain_inputs(inputs)))

    def gradient_sizes(self, exact: Exact) -> Tensors:
        plain = self.plain.exact(self.plain_inputs(exact.inputs), lambda _: exact.upstream[0])
        logits, form = next(iter(plain.inputs)), torch.finfo(exact.dtype)
        # The gradient of the logits is rounded to the layer's dtype before the products.
        rounding = form.eps * (plain.gradients[logits].abs() + form.tiny)
        sizes = self.plain.gradient_sizes(plain)
        size = sizes[logits] + rounding / RTOL
        flat, hidden = size.flatten(0, -2), exact.inputs["hidden"].flatten(0, -2)
        return {
            **sizes,
            "hidden": size @ exact.inputs["weight"].abs(),
            "weight": flat.T @ hidden.abs(),
            "bias": flat.sum(0),
        }

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> None:
        return None  # the matrix products take the time

    def eager(self) -> Function:
        loss, names = self.plain.eager(), list(self.input_dims)
        return lambda *inputs: loss(*self.plain_inputs(dict(zip(names, inputs, strict=True))))


@dataclass(frozen=True)
class LinearCrossEntropy(Fused, CrossEntropy):
    name = "linear_cross_entropy"
    plain_class = CrossEntropy

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {**self.layer_dims, "target": ROWS}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return *random_layer(randn, shape, self.with_bias), self.random_labels(randn, shape)

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        return fused_examples(
            cls(), cls(label_smoothing=0.1, chunk_size=4, with_bias=True, with_ignored_labels=True)
        )


@dataclass(frozen=True)
class LinearKLDiv(Fused, KLDivWithLogits):
    name = "linear_kl_div"
    plain_class = KLDivWithLogits
    constants = ("teacher_hidden", "teacher_weight", "mask")

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {**self.layer_dims, "teacher_hidden": ROWS, "teacher_weight": CLASSES_FIRST, **self.mask_dims}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        student, teacher = (random_layer(randn, shape, with_bias) for with_bias in (self.with_bias, False))
        return *student, *teacher, *self.random_mask(randn, shape)

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        return fused_examples(cls(), cls(temperature=2.0, chunk_size=4, with_bias=True, with_mask=True))


def random_layer(randn: Randn, shape: Shape, with_bias: bool) -> Sequence[Tensor]:
    """Hidden states, a weight and perhaps a bias, with a hidden size of about 1/128 of the classes.

    Their values are small integers times a power of two. So the logits of a small layer are exact in bf16,
    in whatever order a library sums them.
    """
    *rows, classes = shape
    size = 8 * math.ceil(classes / 1024)
    shapes = [(*rows, size), (classes, size), *[(classes,)] * with_bias]
    hidden, *parameters = (randn(each).round().clamp(-2, 2) for each in shapes)
    return hidden, *(x / 2 ** (size.bit_length() // 2) for x in parameters)


def fused_examples(plain: Fused, with_options: Fused) -> Iterator[Case]:
    yield Case(plain, "random", plain.random_inputs(seeded_randn(), (7, 1021)))
    inputs = with_options.random_inputs(seeded_randn(torch.bfloat16), (5, 3, 257))
    yield Case(with_options, "bias, chunks, bf16", inputs)
