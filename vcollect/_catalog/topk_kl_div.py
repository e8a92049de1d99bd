"""`topk_kl_div`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from vcollect._catalog.cross_entropy import IGNORED
from vcollect._catalog.logits import (
    RowLoss,
    expectation,
    hard_logits,
    ids_per_row,
    only_rows,
    picked_gradient_size,
)
from vcollect._catalog.operation import ATOL, RTOL, Case, Exact, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors

BUCKET_FLOOR = 1e-7
BUCKET_ERROR = 1e-6  # of the bucket's mass, which is 1 minus a sum in fp32


class _Sides(NamedTuple):
    """The log-probabilities of the ids in Σ weighting·(log weighting - log other). Padding is -inf."""

    weighting: Tensor
    other: Tensor

    def buckets(self) -> list[Tensor]:
        return [(1 - side.exp().sum(-1)).clamp(min=0) for side in self]


@dataclass(frozen=True)
class TopKKLDiv(RowLoss):
    name = "topk_kl_div"
    constants = ("teacher_ids", "mask")
    rest: str = option("bucket", "drop", "zero", "renormalize")
    reverse: bool = option(False, True)
    temperature: float = option(1.0, 0.7, 4.0)
    with_padding: bool = option(False, True)
    with_mask: bool = option(False, True)

    @property
    def is_defined(self) -> bool:
        return not (self.rest == "zero" and self.reverse)

    @property
    def input_dims(self) -> dict[str, Dims]:
        mask = {"mask": ROWS} if self.with_mask else {}
        return {"student": ROWS_AND_CLASSES, "teacher_logprobs": ROWS, "teacher_ids": ROWS, **mask}

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        logprobs, ids = randn(shape).float().log_softmax(-1).topk(ids_per_row(shape[-1]))
        if self.with_padding:
            ids = ids.masked_fill(randn(ids.shape) > 0.5, IGNORED)
        return randn(shape), logprobs, ids, *([randn(shape[:-1]) < 0.5] if self.with_mask else [])

    def valid_rows(self, inputs: Tensors) -> Tensor:
        has_ids = (inputs["teacher_ids"] != IGNORED).any(-1)
        return has_ids & inputs["mask"].bool() if "mask" in inputs else has_ids

    def row_losses(self, inputs: Tensors) -> Tensor:
        sides = self._sides(inputs)
        losses = expectation(sides.weighting, sides.weighting - sides.other)
        if self.rest != "bucket":
            return losses
        weighting, other = sides.buckets()
        return losses + weighting * (weighting.clamp(min=BUCKET_FLOOR) / other.clamp(min=BUCKET_FLOOR)).log()

    def rows_summed(self, inputs: Tensors) -> float:
        """A row counts for more where its bucket magnifies the error of a mass."""
        if self.rest != "bucket" or not self.valid_rows(inputs).any():
            return super().rows_summed(inputs)
        weighting, other = (x.clamp(min=BUCKET_FLOOR) for x in self._sides(inputs).buckets())
        rows = 1 + BUCKET_ERROR / ATOL * (weighting / other + (weighting / other).log().abs())
        rows = rows[self.valid_rows(inputs)]
        return float(rows.max() if self.reduction == "none" else rows.sum() / self.divisor(inputs))

    def gradient_sizes(self, exact: Exact) -> Tensors:
        inputs, sides = exact.inputs, self._sides(exact.inputs)
        weighting, other = (side.exp() for side in sides)
        log_ratio = (sides.weighting - sides.other).abs().nan_to_num(0, 0)
        of_weighting = weighting * (1 + log_ratio + (weighting * log_ratio).sum(-1, keepdim=True))
        of_other = weighting + other
        if self.rest == "bucket":
            left, other_left = (x.clamp(min=BUCKET_FLOOR)[..., None] for x in sides.buckets())
            error = 1 + BUCKET_ERROR / RTOL * (1 / left + 1 / other_left)
            of_weighting = of_weighting + weighting * (error + (left / other_left).log().abs())
            of_other = of_other + other * error * left / other_left
        student, teacher = (of_weighting, of_other) if self.reverse else (of_other, of_weighting)
        scale, ids = self.row_scale(exact), inputs["teacher_ids"].clamp(min=0)
        q = (only_rows(self.valid_rows(inputs), inputs["student"]) / self.temperature).softmax(-1)
        return {
            "student": picked_gradient_size(q, ids, scale * student) / self.temperature,
            "teacher_logprobs": scale * teacher,
        }

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Backward reads the student again, and writes its gradient.
        return Traffic((1 + 2 * backward) * math.prod(shape) * itemsize)

    def eager(self) -> Function:
        def loss(student: Tensor, log_p: Tensor, ids: Tensor) -> Tensor:
            log_q = student.float().log_softmax(-1).gather(-1, ids)
            p_left, q_left = ((1 - x.exp().sum(-1)).clamp(min=BUCKET_FLOOR) for x in (log_p, log_q))
            return ((log_p.exp() * (log_p - log_q)).sum(-1) + p_left * (p_left / q_left).log()).mean()

        return loss

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        def served(student: Tensor, teacher: Tensor) -> tuple[Tensor, ...]:
            """The teacher's top 16 as a server returns them, of which the last is padding."""
            logprobs, ids = teacher.float().nan_to_num(0).log_softmax(-1).topk(16)
            ids[..., -1] = IGNORED
            return student, logprobs, ids

        logits = hard_logits()
        for rest in ("bucket", "drop", "zero", "renormalize"):
            yield Case(cls("none", rest), f"{rest}, masked columns", served(*logits.masked))
        reverse = cls("none", reverse=True, temperature=0.7)
        yield Case(reverse, "+1000, reverse, temperature", served(*logits.shifted))
        with_nan = (*served(*logits.with_nan.bfloat16()), logits.valid_rows)
        yield Case(cls(with_mask=True), "masked rows, bf16", with_nan)

    def _sides(self, inputs: Tensors) -> _Sides:
        valid_rows, ids = self.valid_rows(inputs), inputs["teacher_ids"]
        log_q = (only_rows(valid_rows, inputs["student"]) / self.temperature).log_softmax(-1)
        # A row that does not count keeps its entries, so that it can be renormalised without a NaN.
        padding = (ids == IGNORED) & valid_rows[..., None]
        log_q = log_q.gather(-1, ids.clamp(min=0)).masked_fill(padding, -math.inf)
        log_p = only_rows(valid_rows, inputs["teacher_logprobs"]).masked_fill(padding, -math.inf)
        if self.rest in ("zero", "renormalize"):
            log_p = log_p.log_softmax(-1)
        if self.rest == "renormalize":
            log_q = log_q.log_softmax(-1)
        return _Sides(log_q, log_p) if self.reverse else _Sides(log_p, log_q)
