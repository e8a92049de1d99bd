"""The modules that can shard whole inputs themselves."""

import dataclasses
from collections.abc import Sequence

import torch

from vcollect._ops import arguments
from vcollect._ops.kl_div import kl_div
from vcollect._ops.kl_div_plan import check_options, check_same_shape
from vcollect._ops.logsumexp import logsumexp
from vcollect._ops.slices import shard, unshard
from vcollect._ranks import checks
from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import Sharding, mesh_of, shard_range


class LogSumExp(torch.nn.Module):
    """`vcollect.logsumexp` as a module.

    With `shard_inputs`, every rank passes the whole tensor, reduces its own slice of the first of `dim`, and
    gets the whole gradient.
    """

    def __init__(
        self,
        dim: int | Sequence[int],
        keepdim: bool = False,
        *,
        group: Group | None = None,
        dtype: torch.dtype | None = None,
        shard_inputs: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.keepdim, self.dtype, self.shard_inputs = dim, keepdim, dtype, shard_inputs
        self._split = Sharding(vocab=group)  # which a deep copy shares

    @property
    def group(self) -> Group | None:
        return self._split.vocab

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.shard_inputs and self.group is not None:
            dim = checks.validate(
                "LogSumExp", mesh_of(self._split), x, lambda: self._first_dim(x), lambda _: [{}, {}]
            )
            x = shard(x, dim, self.group)
        return logsumexp(x, self.dim, self.keepdim, group=self.group, dtype=self.dtype)

    def _first_dim(self, x: torch.Tensor) -> int:
        arguments.tensor("x", x)
        return arguments.dims(self.dim, x.ndim)[0]

    def extra_repr(self) -> str:
        return f"dim={self.dim}, keepdim={self.keepdim}, shard_inputs={self.shard_inputs}"


class KLDivLoss(torch.nn.Module):
    """`vcollect.kl_div` as a module.

    With `shard_inputs`, every rank passes the whole tensors and works on its own slice. It gets the whole
    result and the whole gradient, so nothing is left to sum across `batch`, and `grad_sync` changes nothing.
    """

    def __init__(
        self,
        *,
        reduction: str = "batchmean",
        log_target: bool = False,
        log_input: bool = True,
        sharding: Sharding | None = None,
        shard_inputs: bool = False,
    ) -> None:
        super().__init__()
        check_options(reduction, log_target, log_input)
        mesh_of(sharding)
        self.reduction, self.log_target, self.log_input = reduction, log_target, log_input
        self.sharding, self.shard_inputs = sharding, shard_inputs

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        sharding = self.sharding
        if not self.shard_inputs or sharding is None or (sharding.vocab is None and sharding.batch is None):
            return self._loss(input, target, sharding)
        checks.validate(
            "KLDivLoss",
            mesh_of(sharding),
            input,
            lambda: _check_whole(input, target),
            lambda facts: [facts, facts],
        )
        start = None if sharding.vocab is None else shard_range(input.shape[-1], sharding.vocab)[0]
        splits = [
            (dim, group) for dim, group in ((0, sharding.batch), (-1, sharding.vocab)) if group is not None
        ]
        for dim, group in splits:
            input, target = shard(input, dim, group), shard(target, dim, group)
        loss = self._loss(input, target, dataclasses.replace(sharding, vocab_start=start, grad_sync="sum"))
        if self.reduction == "none":
            for dim, group in reversed(splits):
                loss = unshard(loss, dim, group)
        return loss

    def _loss(self, input: torch.Tensor, target: torch.Tensor, sharding: Sharding | None) -> torch.Tensor:
        return kl_div(
            input,
            target,
            reduction=self.reduction,
            log_target=self.log_target,
            log_input=self.log_input,
            sharding=sharding,
        )

    def extra_repr(self) -> str:
        return (
            f"reduction={self.reduction!r}, log_target={self.log_target}, log_input={self.log_input}, "
            f"shard_inputs={self.shard_inputs}"
        )


def _check_whole(input: torch.Tensor, target: torch.Tensor) -> checks.Facts:
    """Checks at once, over the whole mesh, what each `shard` would check over one of its groups."""
    arguments.floating("input", input)
    arguments.floating("target", target)
    check_same_shape(input, target)
    arguments.dim(0, input.ndim)
    return {
        "the shape": tuple(input.shape),
        "the inputs": [(x.dtype, x.device.type, x.requires_grad) for x in (input, target)],
        "the values of input, which has to be whole on every rank": input,
        "the values of target, which has to be whole on every rank": target,
    }
