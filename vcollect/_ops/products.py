"""Matrix products of 16-bit operands that are summed in fp32."""

import torch

# Where operands have to be widened, pieces of this size are: a whole weight in fp32 may not fit.
_BLOCK_ROWS, _BLOCK_DEPTH = 4096, 1024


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
