"""The losses over rows of logits, as modules."""

from collections.abc import Callable
from typing import Any

import torch

from vcollect._ops import arguments, schedules
from vcollect._ops.cross_entropy import cross_entropy
from vcollect._ops.divergences import jsd_with_logits, kl_div_with_logits
from vcollect._ops.linear.logits import Logits
from vcollect._ops.logit_stats import token_loss
from vcollect._ops.losses import REDUCTIONS, Denominator
from vcollect._ops.schedules import Scheduled
from vcollect._ops.topk_kl_div import check_options, topk_kl_div
from vcollect._ranks.sharding import Sharding, mesh_of


class _ClassLoss(torch.nn.Module):
    """Keeps a function's options as attributes of the same names.

    An option that is a tensor is no buffer: `to()` would replace it, and end the caller's schedule.
    """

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
        temperature: Scheduled = 1.0,
        reverse: bool = False,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        schedules.check("temperature", temperature)
        arguments.flag("reverse", reverse)
        super().__init__(reduction, sharding, temperature=temperature, reverse=reverse)

    def forward(
        self,
        student: Logits,
        teacher: Logits,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> torch.Tensor:
        return kl_div_with_logits(student, teacher, mask=mask, denominator=denominator, **self._options())


class JSDWithLogitsLoss(_ClassLoss):
    """`vcollect.jsd_with_logits` as a module."""

    def __init__(
        self,
        *,
        beta: Scheduled = 0.5,
        temperature: Scheduled = 1.0,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        schedules.check("beta", beta)
        schedules.check("temperature", temperature)
        super().__init__(reduction, sharding, beta=beta, temperature=temperature)

    def forward(
        self,
        student: Logits,
        teacher: Logits,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> torch.Tensor:
        return jsd_with_logits(student, teacher, mask=mask, denominator=denominator, **self._options())


class CrossEntropyLoss(_ClassLoss):
    """`vcollect.cross_entropy` as a module. `class_weight` is a buffer that `state_dict` leaves out."""

    class_weight: torch.Tensor | None

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        label_smoothing: Scheduled = 0.0,
        z_loss: Scheduled = 0.0,
        class_weight: torch.Tensor | None = None,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        arguments.integer("ignore_index", ignore_index)
        schedules.check("label_smoothing", label_smoothing)
        schedules.check("z_loss", z_loss)
        if class_weight is not None:
            _check_class_weight(class_weight)
        super().__init__(
            reduction, sharding, ignore_index=ignore_index, label_smoothing=label_smoothing, z_loss=z_loss
        )
        self.register_buffer("class_weight", class_weight, persistent=False)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "z_loss" not in self._names:  # pickled by a release that had neither option
            self.z_loss, self._names = 0.0, (*self._names, "z_loss")
            self.register_buffer("class_weight", None, persistent=False)

    def forward(
        self,
        logits: Logits,
        target: torch.Tensor,
        denominator: Denominator = None,
        token_weight: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return cross_entropy(
            logits,
            target,
            token_weight=token_weight,
            class_weight=self.class_weight,
            denominator=denominator,
            **self._options(),
        )


def _check_class_weight(weight: torch.Tensor) -> None:
    """What can be told before the logits are known."""
    arguments.floating("class_weight", weight)
    if weight.ndim != 1:
        raise ValueError(f"class_weight has shape {tuple(weight.shape)}; expected one weight for each class")
    if weight.requires_grad:
        raise ValueError("class_weight requires a gradient, which it would not get; expected a detached one")


class TokenLoss(_ClassLoss):
    """`vcollect.token_loss` as a module. An `fn` that is a module becomes a submodule."""

    def __init__(
        self,
        fn: Callable[..., Any],
        *,
        entropy: bool = False,
        argmax: bool = False,
        kl_temperature: Scheduled | None = None,
        temperature: Scheduled = 1.0,
        ignore_index: int = -100,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        if not callable(fn):
            raise TypeError(f"fn is {type(fn).__name__}; expected a function of a LogitStats")
        arguments.flag("entropy", entropy)
        arguments.flag("argmax", argmax)
        if kl_temperature is not None:
            schedules.check("kl_temperature", kl_temperature)
        schedules.check("temperature", temperature)
        arguments.integer("ignore_index", ignore_index)
        super().__init__(
            reduction,
            sharding,
            entropy=entropy,
            argmax=argmax,
            kl_temperature=kl_temperature,
            temperature=temperature,
            ignore_index=ignore_index,
        )
        self.fn = fn

    def forward(
        self,
        logits: Logits,
        ids: torch.Tensor | None = None,
        *row_args: Any,
        teacher: Logits | None = None,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> Any:
        tensors: dict[str, Any] = {"teacher": teacher, "mask": mask, "denominator": denominator}
        return token_loss(self.fn, logits, ids, *row_args, **tensors, **self._options())


class TopKKLDivLoss(_ClassLoss):
    """`vcollect.topk_kl_div` as a module."""

    def __init__(
        self,
        *,
        rest: str = "bucket",
        reverse: bool = False,
        temperature: Scheduled = 1.0,
        reduction: str = "mean",
        sharding: Sharding | None = None,
    ) -> None:
        check_options(rest, reverse)
        schedules.check("temperature", temperature)
        super().__init__(reduction, sharding, rest=rest, reverse=reverse, temperature=temperature)

    def forward(
        self,
        student: Logits,
        teacher_logprobs: torch.Tensor,
        teacher_ids: torch.Tensor,
        mask: torch.Tensor | None = None,
        denominator: Denominator = None,
    ) -> torch.Tensor:
        return topk_kl_div(
            student, teacher_logprobs, teacher_ids, mask=mask, denominator=denominator, **self._options()
        )
