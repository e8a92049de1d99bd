"""`logit_stats`."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import vcollect as vc
from vcollect._catalog.cross_entropy import IGNORED
from vcollect._catalog.divergences import KLDivWithLogits, kl
from vcollect._catalog.logits import expectation, hard_logits, ids_per_row, only_rows, picked_gradient_size
from vcollect._catalog.logsumexp import logsumexp
from vcollect._catalog.operation import Case, Exact, Operation, Traffic, option
from vcollect._catalog.tensors import ROWS, ROWS_AND_CLASSES, Dims, Function, Randn, Shape, Tensors


@dataclass(frozen=True)
class LogitStats(Operation):
    """The results are the statistics that were asked for, in the order of `statistics`."""

    name = "logit_stats"
    constants = ("ids", "mask")
    is_loss = True
    entropy: bool = option(False, True)
    argmax: bool = option(False, True)
    temperature: float = option(1.0, 0.7, 4.0)
    kl_temperature: float | None = option(None, 2.0)
    ignore_index: int = option(IGNORED, -1, 0)
    with_many_ids: bool = option(False, True)
    with_ignored_ids: bool = option(False, True)
    with_teacher: bool = option(False, True)
    with_mask: bool = option(False, True)

    @property
    def is_defined(self) -> bool:
        return self.with_teacher or self.kl_temperature is None

    @property
    def statistics(self) -> list[str]:
        optional = {"entropy": self.entropy, "kl": self.with_teacher, "argmax": self.argmax}
        return ["logsumexp", "logprob", *(name for name, wanted in optional.items() if wanted)]

    @property
    def input_dims(self) -> dict[str, Dims]:
        teacher = {"teacher": ROWS_AND_CLASSES} if self.with_teacher else {}
        return {
            "logits": ROWS_AND_CLASSES,
            "ids": ROWS,
            **teacher,
            **({"mask": ROWS} if self.with_mask else {}),
        }

    @property
    def result_dims(self) -> Dims:
        return ROWS

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [torch.int64 if name == "argmax" else torch.float32 for name in self.statistics]

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        *rows, classes = shape
        ids_shape = (*rows, ids_per_row(classes)) if self.with_many_ids else (*rows,)
        # The normal distribution function makes the numbers uniform. Some ids repeat.
        ids = (torch.special.ndtr(randn(ids_shape).float()) * classes).long().clamp(max=classes - 1)
        if self.with_ignored_ids:
            ids = ids.masked_fill(randn(ids_shape) > 0.5, self.ignore_index)
        teacher = [randn(shape)] if self.with_teacher else []
        mask = [randn(shape[:-1]) < 0.5] if self.with_mask else []
        return randn(shape), ids, *teacher, *mask

    def function(self) -> Function:
        statistics = self.statistics

        def as_tuple(logits: Tensor, ids: Tensor, **options: Any) -> tuple[Tensor, ...]:
            stats = vc.logit_stats(logits, ids, **options)
            return tuple(getattr(stats, name) for name in statistics)

        return as_tuple

    def valid_rows(self, inputs: Tensors) -> Tensor:
        has_ids = (self._ids(inputs) != self.ignore_index).any(-1)
        return has_ids & inputs["mask"].bool() if "mask" in inputs else has_ids

    def reference(self, inputs: Tensors) -> tuple[Tensor, ...]:
        valid_rows, ids = self.valid_rows(inputs), self._ids(inputs)
        logits, picked = only_rows(valid_rows, inputs["logits"]), self._picked(inputs)
        log_p = (logits / self.temperature).log_softmax(-1)
        results = {
            "logsumexp": logsumexp(logits / self.temperature, -1).where(valid_rows, 0),
            "logprob": log_p.gather(-1, ids * picked).where(picked, 0).view(inputs["ids"].shape),
            "entropy": -expectation(log_p, log_p).where(valid_rows, 0),
            "argmax": logits.argmax(-1).where(valid_rows, -1),
        }
        if self.with_teacher:
            teacher = only_rows(valid_rows, inputs["teacher"])
            results["kl"] = kl(logits, teacher, self.kl_temperature or self.temperature)
        return tuple(results[name] for name in self.statistics)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        inputs, valid_rows = exact.inputs, self.valid_rows(exact.inputs)
        upstream = {name: x.abs() for name, x in zip(self.statistics, exact.upstream, strict=True)}
        p = (only_rows(valid_rows, inputs["logits"]) / self.temperature).softmax(-1)
        ids, picked = self._ids(inputs), self._picked(inputs)
        size = picked_gradient_size(p, ids * picked, upstream["logprob"].view(ids.shape) * picked)
        size += upstream["logsumexp"][..., None] * p
        if self.entropy:
            terms = torch.special.entr(p)
            size += upstream["entropy"][..., None] * (p * (1 + terms.sum(-1, keepdim=True)) + terms)
        size = only_rows(valid_rows, size) / self.temperature
        if not self.with_teacher:
            return {"logits": size}
        divergence = KLDivWithLogits(reduction="none", temperature=self.kl_temperature or self.temperature)
        pair = {"student": inputs["logits"], "teacher": inputs["teacher"], "mask": valid_rows}
        of_kl = divergence.gradient_sizes(exact._replace(inputs=pair, upstream=(upstream["kl"],)))
        return {"logits": size + of_kl["student"], "teacher": of_kl["teacher"]}

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Backward reads the inputs again, and writes the gradient of the logits.
        reads = 1 + self.with_teacher
        return Traffic((2 * reads + 1 if backward else reads) * math.prod(shape) * itemsize)

    def timed(self) -> Function:
        def loss_and_argmax(logits: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
            stats: Any = vc.logit_stats(logits, ids, entropy=True, argmax=True)
            return stats.logprob.sum() + stats.entropy.sum(), stats.argmax

        return loss_and_argmax

    def eager(self) -> Function:
        def loss_and_argmax(logits: Tensor, ids: Tensor) -> tuple[Tensor, ...]:
            log_p = logits.float().log_softmax(-1)
            logprob = log_p.gather(-1, ids.view(*logits.shape[:-1], -1))
            return logprob.sum() - (log_p.exp() * log_p).sum(), logits.argmax(-1)

        return loss_and_argmax

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        def ids(x: Tensor, last: int) -> Tensor:
            """On the first rank, on a later one twice, and ignored."""
            return torch.tensor([0, last, IGNORED, last]).expand(*x.shape[:-1], 4)

        logits, one_model = hard_logits(), cls(entropy=True, argmax=True, with_many_ids=True)
        yield Case(one_model, "peaked", (logits.peaked[0], ids(logits.peaked[0], 50256)))
        yield Case(one_model, "masked columns", (logits.masked[0], ids(logits.masked[0], 699)))
        yield Case(one_model, "3 classes", (logits.narrow[0], ids(logits.narrow[0], 2)))
        student, teacher = logits.shifted
        yield Case(
            cls(entropy=True, temperature=0.7, kl_temperature=2.0, with_teacher=True),
            "+1000, teacher, temperatures",
            (student, ids(student, 1020)[..., 1], teacher),
        )
        with_nan = logits.with_nan[0].bfloat16()
        yield Case(
            cls(entropy=True, argmax=True, with_many_ids=True, with_mask=True),
            "masked rows, bf16",
            (with_nan, ids(with_nan, 256), logits.valid_rows),
        )

    def _ids(self, inputs: Tensors) -> Tensor:
        """With a last dimension, even if there is one id for each row."""
        return inputs["ids"] if self.with_many_ids else inputs["ids"][..., None]

    def _picked(self, inputs: Tensors) -> Tensor:
        """Which of `_ids` have a log-probability."""
        return (self._ids(inputs) != self.ignore_index) & self.valid_rows(inputs)[..., None]
