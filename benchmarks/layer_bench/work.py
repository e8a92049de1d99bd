"""The losses that are timed. Each is written once, for any contender and for the float64 reference."""

import dataclasses
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .contenders import Contender, Layer, Torch
from .inputs import CHUNK, IGNORE_INDEX, Inputs

Step = Callable[[], tuple[Tensor, ...]]  # returns the gradients: of the hidden states, then of the weight
Trained = Literal["both", "hidden", "nothing"]

CLIP = 0.2


@dataclasses.dataclass(frozen=True)
class Work:
    def tensors(self, inputs: Inputs) -> list[Tensor]:
        """What `loss` takes after the layer. Each has a row for each token."""
        return [inputs.labels]

    def teacher_weight(self, inputs: Inputs) -> list[Tensor]:
        """What `loss` takes after those, if anything."""
        return []

    def count(self, *tensors: Tensor) -> int:
        """How many of these tokens the loss is a mean over."""
        return len(tensors[0])

    def loss(self, contender: Contender, layer: Layer, *tensors: Tensor) -> Tensor:
        raise NotImplementedError


@dataclasses.dataclass(frozen=True)
class CrossEntropy(Work):
    some_ignored: bool = False

    def tensors(self, inputs: Inputs) -> list[Tensor]:
        return [inputs.chat_labels if self.some_ignored else inputs.labels]

    def count(self, labels: Tensor) -> int:
        return int((labels != IGNORE_INDEX).sum())

    def loss(self, contender: Contender, layer: Layer, labels: Tensor) -> Tensor:
        return contender.cross_entropy(layer, labels, self.some_ignored)


@dataclasses.dataclass(frozen=True)
class PerToken(Work):
    """Log-probabilities whose gradients are known only in backward. The entropy is a metric, with none."""

    entropy: bool = dataclasses.field(default=False, compare=False)  # so both share one reference

    def tensors(self, inputs: Inputs) -> list[Tensor]:
        return [inputs.labels, inputs.advantage]

    def loss(self, contender: Contender, layer: Layer, labels: Tensor, advantage: Tensor) -> Tensor:
        return (contender.token_stats(layer, labels, self.entropy)[0] * advantage).mean()


@dataclasses.dataclass(frozen=True)
class ClippedPolicy(Work):
    entropy_bonus: float = 0.0

    def tensors(self, inputs: Inputs) -> list[Tensor]:
        return [inputs.labels, inputs.advantage, inputs.old_logprob]

    def formula(self, logprob: Tensor, entropy: Tensor | None, advantage: Tensor, old: Tensor) -> Tensor:
        ratio = (logprob - old).exp()
        loss = -torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
        return loss - self.entropy_bonus * entropy if self.entropy_bonus else loss

    def loss(self, contender: Contender, layer: Layer, *tensors: Tensor) -> Tensor:
        return contender.token_loss(self.formula, layer, *tensors, entropy=self.entropy_bonus != 0)


@dataclasses.dataclass(frozen=True)
class Divergence(Work):
    beta: float

    def tensors(self, inputs: Inputs) -> list[Tensor]:
        return [inputs.teacher[0]]

    def teacher_weight(self, inputs: Inputs) -> list[Tensor]:
        return [inputs.teacher[1]]

    def loss(self, contender: Contender, layer: Layer, hidden: Tensor, weight: Tensor) -> Tensor:
        return contender.divergence(layer, (hidden, weight), self.beta)


def step_of(work: Work, contender: Contender, inputs: Inputs, trained: Trained = "both") -> Step:
    """The loss with its backward. Every input is made here, so that none counts as the step's memory."""
    hidden = inputs.hidden.detach().requires_grad_(trained != "nothing")
    weight = inputs.weight.detach().requires_grad_(trained == "both")
    leaves = [tensor for tensor in (hidden, weight) if tensor.requires_grad]
    tensors = [*work.tensors(inputs), *work.teacher_weight(inputs)]

    def step() -> tuple[Tensor, ...]:
        with torch.set_grad_enabled(bool(leaves)):
            loss = work.loss(contender, (hidden, weight), *tensors)
        return torch.autograd.grad(loss, leaves) if leaves else ()

    return step


def bare_products(inputs: Inputs, count: int) -> Step:
    """The unit of time: the logits (1), with the two gradients (3), and with a teacher's logits (4).

    An odd vocabulary is cut to a multiple of 64, since cuBLAS is several times slower on unaligned rows.
    """
    classes = inputs.size.classes // 64 * 64 or inputs.size.classes
    hidden, weight = inputs.hidden, inputs.weight[:classes]
    teacher = inputs.teacher if count == 4 else None

    def step() -> tuple[Tensor, ...]:
        if teacher:
            torch.mm(teacher[0], teacher[1][:classes].T)
        logits = hidden @ weight.T
        return (logits @ weight, logits.T @ hidden) if count > 1 else ()

    return step


def reference_gradients(work: Work, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """Computed in float64 from the same 16-bit inputs, a chunk of tokens at a time, and kept in float32."""
    weight = inputs.weight.double().requires_grad_()
    teacher_weight = [tensor.double() for tensor in work.teacher_weight(inputs)]
    tensors = work.tensors(inputs)
    total = work.count(*tensors)
    grad_hidden = torch.zeros_like(inputs.hidden, dtype=torch.float32)
    for start in range(0, inputs.size.tokens, CHUNK):
        rows = slice(start, start + CHUNK)
        chunk = [tensor[rows].double() if tensor.is_floating_point() else tensor[rows] for tensor in tensors]
        if count := work.count(*chunk):
            hidden = inputs.hidden[rows].double().requires_grad_()
            (work.loss(Torch(), (hidden, weight), *chunk, *teacher_weight) * (count / total)).backward()
            grad_hidden[rows] = hidden.grad
    return grad_hidden, weight.grad.float()
