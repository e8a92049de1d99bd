"""The twin of kernels/passes/loss.h."""

import math

import torch

from .fields import Named, Option, fetch


def active_by_mask(params: Named, logits: torch.Tensor) -> torch.Tensor:
    """What each row adds to `active_ranks`."""
    if params.mask is None:
        return logits.new_ones(len(logits))
    entries = params.mask.reshape(-1).to(logits.dtype)
    return torch.where(entries > 1, math.nan, entries)


def status_of(active_ranks: torch.Tensor, params: Named, owners: torch.Tensor | None = None) -> torch.Tensor:
    """1, 0 or NaN."""
    counts = active_ranks == params.vocab_ranks
    counts = counts if owners is None else counts & (owners == 1)
    return torch.where(counts | (active_ranks == 0), active_ranks.clamp(max=1), math.nan)


def row_factor(params: Named, inverse_temperature: Option = 1) -> torch.Tensor:
    """What multiplies a row's derivative with respect to logits / temperature, as a column."""
    grad = fetch(params.grad_loss)
    return (grad if params.divisor is None else grad / params.divisor) * inverse_temperature


def if_row_counts(row_status: torch.Tensor, *values: torch.Tensor) -> list[torch.Tensor]:
    """Each value where its row counts, and otherwise 0 or NaN."""
    return [torch.where(row_status > 0, value, row_status) for value in values]
