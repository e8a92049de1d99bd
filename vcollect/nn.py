"""The operations as modules. A constructor takes a function's options, and `forward` takes its tensors."""

import dataclasses
from collections.abc import Sequence

import torch

from vcollect._ops import arguments as _arguments
from vcollect._ops import kl_div as _kl_div
from vcollect._ops.logsumexp import logsumexp as _logsumexp
from vcollect._ops.slices import shard as _shard
from vcollect._ops.slices import unshard as _unshard
from vcollect._ranks.groups import Group as _Group
from vcollect._ranks.sharding import Sharding as _Sharding
from vcollect._ranks.sharding import mesh_of as _mesh_of
from vcollect._ranks.sharding import shard_range as _shard_range

__all__ = ["KLDivLoss", "LogSumExp"]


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
        group: _Group | None = None,
        dtype: torch.dtype | None = None,
        shard_inputs: bool = False,
    ) -> None:
        super().__init__()
        self.dim, self.keepdim, self.dtype, self.shard_inputs = dim, keepdim, dtype, shard_inputs
        self._split = _Sharding(vocab=group)  # which a deep copy shares

    @property
    def group(self) -> _Group | None:
        return self._split.vocab

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.shard_inputs and self.group is not None:
            _arguments.tensor("x", x)
            x = _shard(x, _arguments.dims(self.dim, x.ndim)[0], self.group)
        return _logsumexp(x, self.dim, self.keepdim, group=self.group, dtype=self.dtype)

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
        sharding: _Sharding | None = None,
        shard_inputs: bool = False,
    ) -> None:
        super().__init__()
        _kl_div.check_options(reduction, log_target, log_input)
        _mesh_of(sharding)
        self.reduction, self.log_target, self.log_input = reduction, log_target, log_input
        self.sharding, self.shard_inputs = sharding, shard_inputs

    def forward(self, input: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        sharding, splits = self.sharding, []
        if self.shard_inputs and sharding is not None:
            splits = [
                (dim, group)
                for dim, group in ((0, sharding.batch), (-1, sharding.vocab))
                if group is not None
            ]
        if sharding is not None and splits:
            _arguments.floating("input", input)
            _arguments.floating("target", target)
            _kl_div.check_same_shape(input, target)
            split = sharding.vocab is not None and input.ndim > 0
            start = _shard_range(input.shape[-1], sharding.vocab)[0] if split else None
            sharding = dataclasses.replace(sharding, vocab_start=start, grad_sync="sum")
        for dim, group in splits:
            input, target = _shard(input, dim, group), _shard(target, dim, group)
        loss = _kl_div.kl_div(
            input,
            target,
            reduction=self.reduction,
            log_target=self.log_target,
            log_input=self.log_input,
            sharding=sharding,
        )
        if self.reduction == "none":
            for dim, group in reversed(splits):
                loss = _unshard(loss, dim, group)
        return loss

    def extra_repr(self) -> str:
        return (
            f"reduction={self.reduction!r}, log_target={self.log_target}, log_input={self.log_input}, "
            f"shard_inputs={self.shard_inputs}"
        )
