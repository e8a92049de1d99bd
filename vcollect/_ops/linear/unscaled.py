"""A gradient that forward forms, and that backward has yet to multiply by the upstream gradient.

Rounding it to bf16 both before and after that would add 40% to its error, and an fp32 copy beside the result
takes three times the memory. So:

- That of the hidden states is *packed*: fp16, which has three more bits, with a scale for each row.
- The fp32 sums of a large weight's are two *halves*, and the result takes the memory of the first.
"""

from collections.abc import Mapping
from typing import Any

import torch

from vcollect import _backend as backend

_LARGEST_PACKED = 2.0**15
_FIRST_RUN = 16  # which share of the first half goes through a copy


def names(index: int) -> tuple[str, str, str]:
    """For the input of that index: its total, any scales of its rows, and any second half."""
    return f"total{index}", f"total{index}_scales", f"total{index}_rest"


def parts(found: Mapping[str, torch.Tensor], index: int) -> list[Any]:
    return [found.get(name) for name in names(index)]


def pack(rows: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """Returns the scales."""
    if not rows.numel():
        return rows.new_ones(len(rows))
    largest = torch.linalg.vector_norm(rows, torch.inf, 1)
    scales = largest.div_(_LARGEST_PACKED).clamp_(min=torch.finfo(rows.dtype).tiny)
    _scale_into(rows, scales.reciprocal(), into)
    return scales


def scaled(
    total: torch.Tensor, scales: Any, rest: Any, factor: torch.Tensor, dtype: torch.dtype, may_overwrite: bool
) -> torch.Tensor:
    """The gradient in `dtype`, from its `parts`, in one pass. The factor is 0-d, or one a row.

    If it `may_overwrite` the total, and fits there, it does.
    """
    factor = (factor if scales is None else factor * scales).to(backend.state_dtype(total.dtype))
    if rest is not None:
        return _from_halves(total.contiguous(), rest.contiguous(), factor, dtype, may_overwrite)
    flat = total.reshape(-1) if factor.ndim == 0 else total
    in_place = total.itemsize == dtype.itemsize and may_overwrite
    request = backend.Map("scale.forward", (flat.ndim - 1,), (dtype,), overwrite=in_place)
    return backend.run(request, (flat,), {"factor": factor})[0].view(total.shape)


def _from_halves(
    first: torch.Tensor, second: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype, may_overwrite: bool
) -> torch.Tensor:
    shape, sums, size = (len(first) + len(second), first.shape[1]), first.view(-1), first.numel()
    if may_overwrite:
        # An element moves to half its address. So a run that ends at twice its start does not overlap itself.
        result, done = (
            sums.view(dtype)[: size + second.numel()],
            min(-(-size // (64 * _FIRST_RUN)) * 64, size),
        )
        result[:done] = scaled(sums[:done], None, None, factor, dtype, False)
        while done < size:
            run = slice(done, done := min(2 * done, size))
            _scale_into(sums[run], factor, result[run])
    else:
        result = sums.new_empty(size + second.numel(), dtype=dtype)
        _scale_into(sums, factor, result[:size])
    _scale_into(second.view(-1), factor, result[size:])
    return result.view(shape)


def _scale_into(x: torch.Tensor, factor: torch.Tensor, output: torch.Tensor) -> None:
    backend.run_into(
        backend.Map("scale.forward", (x.ndim - 1,), (output.dtype,)), x, {"factor": factor}, output
    )
