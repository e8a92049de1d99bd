"""The twin of kernels/transforms.h. Each function gives the transformed logits, and their derivative."""

import torch

from .fields import Named


def softcap(logits: torch.Tensor, params: Named) -> tuple[torch.Tensor, torch.Tensor]:
    z = logits * params.scale_over_softcap
    capped = torch.where(logits == -torch.inf, logits, params.softcap * z.tanh())
    return capped, params.softcap * params.scale_over_softcap / z.cosh().square()
