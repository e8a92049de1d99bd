"""An output layer as TRL describes it, as `LinearLogits`."""

import torch

from vcollect._ops.linear.layers import autocast_dtype
from vcollect._ops.linear.logits import LinearLogits


def linear_logits(
    hidden: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    scale: float,
    softcap: float | None,
    *,
    round_logits: bool,
) -> LinearLogits:
    """As in TRL, the product has the dtype of autocast, or else that of `hidden`."""
    if hasattr(weight, "ds_status") or hasattr(bias, "ds_status"):
        # ZeRO-3 empties the weight after forward, and TRL's own backward has to gather it again.
        raise NotImplementedError(
            "vcollect's patch of TRL cannot use an output layer that DeepSpeed ZeRO-3 has partitioned; "
            "call vcollect.compat.trl.unpatch()"
        )
    if autocast_dtype(hidden) is None:
        weight, bias = weight.to(hidden.dtype), None if bias is None else bias.to(hidden.dtype)
    if scale <= 0:  # LinearLogits takes a positive scale, so the sign goes into the inputs, which is exact
        sign = -1 if scale else 0
        hidden, bias, scale = hidden * sign, None if bias is None else bias * sign, -scale or 1.0
    return LinearLogits(hidden, weight, bias, scale=scale, softcap=softcap, round_logits=round_logits)
