"""Matrix products of 16-bit operands that are summed in fp32, and that suit the tensor cores at any size."""

import contextlib
from collections.abc import Sequence

import torch

TILE = 256
"""A product on a GPU is fastest where its result has a multiple of so many rows and columns."""

# Where operands have to be widened, pieces of this size are: a whole weight in fp32 may not fit.
_BLOCK_ROWS, _BLOCK_DEPTH = 4096, 1024
# cuBLAS is six times slower unless each row of a 16-bit matrix has a multiple of 16 bytes. Rows that start at
# multiples of 128 bytes are faster still.
_VECTOR, _ROW_MULTIPLE = 8, 64


def linear(
    hidden: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    """`F.linear` of rows, whatever autocast says, with a result in their own dtype or in a wider one."""
    is_odd = _is_odd(hidden, weight.shape[0])
    if dtype is hidden.dtype and not is_odd:
        is_cast = not hidden.is_meta and torch.is_autocast_enabled(hidden.device.type)
        with torch.autocast(hidden.device.type, enabled=False) if is_cast else contextlib.nullcontext():
            return torch.nn.functional.linear(hidden, weight, bias)
    shape = hidden.shape[0], weight.shape[0]
    logits = _aligned_empty(hidden, shape, dtype) if is_odd else hidden.new_empty(shape, dtype=dtype)
    if bias is not None:
        logits.copy_(bias)
    for part in aligned_parts(hidden, shape[1]):
        if dtype is hidden.dtype or _has_wide_product(hidden):
            add_product(logits[:, part], hidden, weight[part].T, first=bias is None)
        else:  # the left operand is the one that is widened in small pieces
            add_product(logits[:, part].T, weight[part], hidden.T, first=bias is None)
    return logits


def aligned_parts(like: torch.Tensor, classes: int) -> list[slice]:
    """Runs of the classes to multiply one at a time: all, or else all but the last few, and then those."""
    body = classes // _ROW_MULTIPLE * _ROW_MULTIPLE
    return [slice(0, body), slice(body, classes)] if _is_odd(like, classes) else [slice(0, classes)]


def with_aligned_rows(gradient: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """That of some logits, in `dtype`."""
    if gradient.dtype is dtype and not gradient.stride(0) % _VECTOR:
        return gradient
    if not _is_odd(gradient.new_empty(0, dtype=dtype), gradient.shape[1]):
        return gradient.to(dtype)
    return _aligned_empty(gradient, gradient.shape, dtype).copy_(gradient)


def _is_odd(like: torch.Tensor, classes: int) -> bool:
    return like.is_cuda and like.itemsize == 2 and classes > _ROW_MULTIPLE and classes % _VECTOR != 0


def _aligned_empty(like: torch.Tensor, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    width = -(-shape[1] // _ROW_MULTIPLE) * _ROW_MULTIPLE
    return like.new_empty((shape[0], width), dtype=dtype)[:, : shape[1]]


def add_product(total: torch.Tensor, a: torch.Tensor, b: torch.Tensor, *, first: bool) -> None:
    """total += a @ b, in the dtype of `total`, whose contents are ignored if this is the `first` term."""
    if first and total.is_cpu and total.itemsize == 2:  # many CPUs are several times slower in 16 bits
        for sums, rows in zip(total.split(_BLOCK_ROWS), a.split(_BLOCK_ROWS), strict=True):
            add_product(wide := sums.new_empty(sums.shape, dtype=torch.float32), rows, b, first=True)
            sums.copy_(wide)
    elif a.dtype == total.dtype:
        total.addmm_(a, b, beta=int(not first))
    elif not (a.numel() and b.numel()):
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
