"""The twin of kernels/transforms.h. Each function gives the transformed logits, and their derivative."""

import torch

from .fields import Named


def softcap(index: int, logits: torch.Tensor, params: Named) -> tuple[torch.Tensor, torch.Tensor]:
    """`index` says which of a pass's inputs they are."""
    cap = params.second_softcap if index else params.first_softcap
    factor = params.second_factor if index else params.first_factor
    z = logits * factor
    if not cap:
        return z, logits.new_full((), factor)
    return torch.where(logits == -torch.inf, logits, cap * z.tanh()), cap * factor / z.cosh().square()
