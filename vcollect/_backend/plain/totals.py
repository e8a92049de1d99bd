"""The twin of kernels/totals.h. It also ends a loss whose totals come from several ranks or chunks."""

import torch

from vcollect._backend.passes import Params


def totals_of(losses: torch.Tensor, row_status: torch.Tensor) -> torch.Tensor:
    """The sum of the rows' losses, how many rows count, and whether any has a fault."""
    status = row_status.sum()
    return torch.stack([losses.sum(), status.nan_to_num(0), status.isnan().to(status.dtype)])


def average(totals: torch.Tensor, params: Params) -> tuple[torch.Tensor, torch.Tensor]:
    """The reduced loss, and what its sum was divided by, which is NaN after a fault."""
    loss, row_count, faults = totals.unbind()
    if params["by_row_count"]:
        divisor = row_count.masked_fill(row_count == 0, params.get("empty_divisor", 1))
    else:
        given = params["denominator"] + torch.zeros_like(loss)
        divisor = torch.where((given > 0) & (given < torch.inf), given, torch.nan).where(row_count > 0, 1.0)
    divisor = divisor.where(faults == 0, torch.nan)
    return loss / divisor, divisor
