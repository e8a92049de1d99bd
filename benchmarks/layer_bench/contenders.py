"""What a contender has to compute, and the two that are always there: vcollect and plain torch."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc

from .inputs import IGNORE_INDEX

Layer = tuple[Tensor, Tensor]  # the hidden states and the weight
Stats = tuple[Tensor, Tensor | None]  # each token's log-probability, and its entropy if that was asked for
Formula = Callable[..., Tensor]  # from those two and any other values of each token, to each token's loss

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16"}


class Contender:
    """One library at one choice of its settings. A method that it lacks raises `NotImplementedError`."""

    library: str

    def __init__(self, **settings: Any) -> None:
        self.settings = settings

    @property
    def name(self) -> str:
        """The library and the values of its settings, such as "Liger 8 fp32"."""
        return " ".join([self.library, *(str(DTYPES.get(value, value)) for value in self.settings.values())])

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        raise NotImplementedError

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        """The mean JSD, which at a `beta` of 0 is forward KL."""
        raise NotImplementedError

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        """The mean over the tokens that are not ignored."""
        hidden, weight = layer
        if some_ignored:
            kept = labels != IGNORE_INDEX
            hidden, labels = hidden[kept], labels[kept]
        return -self.token_stats((hidden, weight), labels, entropy=False)[0].mean()

    def token_loss(
        self, formula: Formula, layer: Layer, labels: Tensor, *row_args: Tensor, entropy: bool
    ) -> Tensor:
        """The mean of a formula."""
        return formula(*self.token_stats(layer, labels, entropy), *row_args).mean()


class Fused(Contender):
    """vcollect on `LinearLogits`, which takes the settings."""

    library = "vcollect"

    def logits(self, layer: Layer, skip_ignored: bool = False) -> Tensor | vc.LinearLogits:
        return vc.LinearLogits(*layer, skip_ignored=skip_ignored, **self.settings)

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        stats = vc.logit_stats(self.logits(layer), labels, entropy=entropy)
        return stats.logprob, stats.entropy

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        if beta == 0:
            return vc.kl_div_with_logits(self.logits(student), self.logits(teacher))
        return vc.jsd_with_logits(self.logits(student), self.logits(teacher), beta=beta)

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        return vc.cross_entropy(self.logits(layer, skip_ignored=some_ignored), labels)

    def token_loss(
        self, formula: Formula, layer: Layer, labels: Tensor, *row_args: Tensor, entropy: bool
    ) -> Tensor:
        def of_stats(stats: vc.LogitStats, *row_args: Tensor) -> Tensor:
            return formula(stats.logprob, stats.entropy, *row_args)

        return vc.token_loss(of_stats, self.logits(layer), labels, *row_args, entropy=entropy)


class NotFused(Fused):
    """vcollect on the whole logits, which is the fastest and smallest way not to fuse."""

    library = "not fused"

    def logits(self, layer: Layer, skip_ignored: bool = False) -> Tensor:
        return F.linear(*layer)


class Torch(Contender):
    """The whole logits, and torch's operators in at least float32. In float64 this is the reference."""

    library = "torch"

    def logits(self, layer: Layer) -> Tensor:
        logits = F.linear(*layer)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        log_q = self.logits(layer).log_softmax(-1)
        return log_q.gather(-1, labels[:, None])[:, 0], -(log_q.exp() * log_q).sum(-1) if entropy else None

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        p, log_q = self.logits(teacher).softmax(-1), self.logits(student).log_softmax(-1)
        if beta == 0:
            return F.kl_div(log_q, p, reduction="batchmean")
        # As a difference of entropies, JSD keeps few enough copies of the logits to fit on one card.
        q = log_q.exp()
        entropies = beta * torch.special.entr(p).sum(-1) - (1 - beta) * (q * log_q).sum(-1)
        return (torch.special.entr(q.lerp(p, beta)).sum(-1) - entropies).mean()

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        return F.cross_entropy(self.logits(layer), labels)
