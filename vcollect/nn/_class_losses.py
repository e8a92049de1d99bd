"""The losses over rows of logits, as modules."""

from typing import Any

import torch

from vcollect._ops import arguments
from vcollect._ops.cross_entropy import cross_entropy, cross_entropy_loss
from vcollect._ops.divergences import jsd_loss, jsd_with_logits, kl_div_with_logits, kl_loss
from vcollect._ops.losses import REDUCTIONS, Denominator
from vcollect._ranks.sharding import Sharding, mesh_of


class _ClassLoss(torch.nn.Module):
    """Keeps a function's options as attributes of the same names."""

    def __init__(self, reduction: str, sharding: Sharding | None, **options: Any) -> None:
        super().__init__()
        arguments.choice("reduction", reduction, REDUCTIONS)
        mesh_of(sharding)
        self.reduction, self.sharding = reduction, sharding
        self._names = (*options, "reduction")
        for name, value in options.items():
            setattr(self, name, value)

    def _options(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in (*self._names, "sharding")}

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in self._names)


class KLDivWithLogitsLoss(_ClassLoss):
    """`vcollect.kl_div_with_logits` as a module."""

    def __init__(
        self,
        *,
        temperature: float = 1.0,
        reverse: bool = False,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        kl_loss(torch.float32, temperature, reverse)
        super().__init__(reduction, sharding, temperature=temperature, reverse=reverse)

    def forward(
        self,
        student: torch.Tensor,
        teacher: torch.Tensor,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> torch.Tensor:
        return kl_div_with_logits(student, teacher, mask=mask, denominator=denominator, **self._options())


class JSDWithLogitsLoss(_ClassLoss):
    """`vcollect.jsd_with_logits` as a module."""

    def __init__(
        self,
        *,
        beta: float = 0.5,
        temperature: float = 1.0,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        jsd_loss(torch.float32, temperature, beta)
        super().__init__(reduction, sharding, beta=beta, temperature=temperature)

    def forward(
        self,
        student: torch.Tensor,
        teacher: torch.Tensor,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> torch.Tensor:
        return jsd_with_logits(student, teacher, mask=mask, denominator=denominator, **self._options())


class CrossEntropyLoss(_ClassLoss):
    """`vcollect.cross_entropy` as a module."""

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0.0,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        cross_entropy_loss(torch.float32, ignore_index, label_smoothing)
        super().__init__(reduction, sharding, ignore_index=ignore_index, label_smoothing=label_smoothing)

    def forward(
        self, logits: torch.Tensor, target: torch.Tensor, denominator: Denominator = None
    ) -> torch.Tensor:
        return cross_entropy(logits, target, denominator=denominator, **self._options())
