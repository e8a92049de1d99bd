"""Matrix products of 16-bit operands that are summed in fp32."""

import contextlib

import torch

# Where operands have to be widened, pieces of this size are: a whole weight in fp32 may not fit.
_BLOCK_ROWS, _BLOCK_DEPTH = 4096, 1024


def linear(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`F.linear` of rows, whatever autocast says, with a result in their own dtype or in a wider one."""
    if dtype is hidden.dtype:
        is_cast = not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type)
        with torch.autocast(hidden.device.type, enabled=False) if is_cast else contextlib.nullcontext():
            return torch.nn.functional.linear(hidden, weight, bias)
    logits = hidden.new_empty((hidden.shape[0], weight.shape[0]), dtype=dtype)
    if _has_wide_product(hidden):
        add_product(logits, hidden, weight.T, first=True)
    else:  # the left operand is the one that is widened in small pieces
        add_product(logits.T, weight, hidden.T, first=True)
    return logits if bias is None else logits.add_(bias)


def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, first: bool) -> None:
    """total += a @ b, in the dtype of `total`, whose contents are ignored if this is the `first` term."""
    if a.dtype == total.dtype or not (a.numel() and b.numel()):
        total.addmm_(a.to(total.dtype), b.to(total.dtype), beta=int(not first))
    elif _has_wide_product(a):
        torch.addmm(total, a, b, out_dtype=total.dtype, beta=int(not first), out=total)
    else:
        for start in range(0, len(b), _BLOCK_DEPTH):
            depth, beta = slice(start, start + _BLOCK_DEPTH), int(start > 0 or not first)
            wide_b = b[depth].to(total.dtype)
            for sums, rows in zip(total.split(_BLOCK_ROWS), a[:, depth].split(_BLOCK_ROWS), strict=True):
                sums.addmm_(rows.to(total.dtype), wide_b, beta=beta)


def _has_wide_product(x: torch.Tensor) -> bool:
    """Whether torch takes `addmm(out_dtype=torch.float32)` for operands like x."""
    if not x.is_cuda:
        return False
    if x.dtype is torch.float16:
        return not torch.backends.cuda.matmul.allow_fp16_accumulation
    return torch.cuda.get_device_capability(x.device) >= (8, 0)
