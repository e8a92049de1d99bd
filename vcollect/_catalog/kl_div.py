"""`kl_div` and `kl_div_from_host`."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import torch.nn.functional as F
from torch import Tensor

from vcollect._catalog.operation import MASKED, RTOL, UNDERFLOW, Case, Exact, Operation, Traffic, option
from vcollect._catalog.tensors import (
    ROWS_AND_CLASSES,
    WHOLE,
    Dims,
    Function,
    Randn,
    Shape,
    Tensors,
    seeded_randn,
)


@dataclass(frozen=True)
class KLDiv(Operation):
    name = "kl_div"
    is_loss = True
    reduction: str = option("batchmean", "mean", "sum", "none")
    log_input: bool = option(True, False)
    log_target: bool = option(False, True)

    @property
    def input_dims(self) -> dict[str, Dims]:
        return {"input": ROWS_AND_CLASSES, "target": ROWS_AND_CLASSES}

    @property
    def result_dims(self) -> Dims:
        return ROWS_AND_CLASSES if self.reduction == "none" else WHOLE

    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        return tuple(
            randn(shape).log_softmax(-1) if is_log else randn(shape).softmax(-1)
            for is_log in (self.log_input, self.log_target)
        )

    def reference(self, inputs: Tensors) -> Tensor:
        p, q = inputs["input"], inputs["target"]
        # Where the target is 0 torch gives NaN, and vcollect 0. Two probabilities of 1 give 0 in both.
        zero = q <= MASKED if self.log_target else q == 0
        log_p = p.masked_fill(zero, 0) if self.log_input else p.masked_fill(zero, 1).log()
        q = q.masked_fill(zero, 0 if self.log_target else 1)
        if self.log_target:  # exp(q) must not underflow: times the infinite log of p = 0, that would be NaN
            q = q + (q.clamp(min=-700) - q).detach().nan_to_num(0)
        terms = F.kl_div(log_p, q, reduction="none", log_target=self.log_target)
        return terms if self.reduction == "none" else terms.sum() / self._divisor(p)

    def gradient_sizes(self, exact: Exact) -> Tensors:
        p, q = exact.inputs["input"], exact.inputs["target"]
        log_ratio = (q if self.log_target else q.log()) - (p if self.log_input else p.log())
        # The target's gradient is log q - log p + 1, times q for a log target. It can cancel to nothing.
        scale = exact.upstream[0].abs() / self._divisor(p) * (q.exp() if self.log_target else 1)
        sizes = {"target": scale * (1 + log_ratio.abs().nan_to_num(0, 0))}
        if self.log_target and not self.log_input and "input" in exact.gradients:
            # The input's gradient is -exp(q) / p, which magnifies an underflow of exp(q).
            sizes["input"] = exact.gradients["input"].abs() + (UNDERFLOW / RTOL / p).nan_to_num(posinf=0)
        return sizes

    def rows_summed(self, inputs: Tensors) -> float:
        if self.reduction == "none":
            return 1
        # A row that is not normalised counts as many rows as its mass.
        mass = (inputs["target"].exp() if self.log_target else inputs["target"]).sum(-1)
        return float(mass.round().clamp(min=1).sum() / self._divisor(inputs["input"]))

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic:
        # Backward reads both inputs again, and writes one gradient.
        return Traffic((2 + 3 * backward) * math.prod(shape) * itemsize)

    def eager(self) -> Function:
        if self.log_input:
            return lambda log_p, q: F.kl_div(log_p, q, reduction="batchmean")
        return lambda p, q: F.kl_div(p.log(), q, reduction="batchmean")

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        def of_probabilities(name: str, *logits: Tensor) -> Case:
            return Case(cls(log_input=False), name, tuple(x.softmax(-1) for x in logits))

        randn = seeded_randn()
        a, b = randn((2, 128, 4096))
        yield of_probabilities("random", a, b)
        # On random input the KL is close to 1, as are several wrong formulas. These two are far from it.
        yield of_probabilities("peaked", 6 * a, 6 * b)
        yield of_probabilities("nearly equal", a, a + 0.05 * b)
        a, b = 2 * randn((2, 5, 1021))
        yield of_probabilities("odd sizes", a, b)
        a[:, 700:] = b[:, 500:] = -math.inf
        yield of_probabilities("zeros", a, b)
        yield Case(cls(log_target=True), "logs with -inf", (a.log_softmax(-1), b.log_softmax(-1)))

    def _divisor(self, input: Tensor) -> int:
        return {"batchmean": math.prod(input.shape[:1]), "mean": input.numel()}.get(self.reduction, 1)


@dataclass(frozen=True)
class KLDivFromHost(KLDiv):
    name = "kl_div_from_host"
    constants = ("input", "target")
    is_loss = False
    from_host = True

    def eager(self) -> Function:
        loss = super().eager()
        return lambda p, q: loss(p.to("cuda", non_blocking=True), q.to("cuda", non_blocking=True))
