"""A gradient that forward forms, and that backward has yet to multiply by the upstream gradient.

Rounding it to bf16 both before and after that would add 40% to its error, and fp32 takes twice the memory. So
that of the hidden states is *packed*: fp16, which has three more bits, with a scale for each row.
"""

import torch

from vcollect import _backend as backend
from vcollect._ops.linear.plan import ChunkPlan
from vcollect._tracing import is_last_backward

_LARGEST_PACKED = 2.0**15


def is_packed(plan: ChunkPlan, index: int, x: torch.Tensor) -> bool:
    """`x` is the input of that index."""
    is_hidden = index % 3 == 0 and plan.dtypes[index // 3].products is not None
    return plan.packs_hidden_grad and is_hidden and x.dtype is torch.bfloat16


def dtype_of(plan: ChunkPlan, index: int, x: torch.Tensor) -> torch.dtype:
    return torch.float16 if is_packed(plan, index, x) else sum_dtype(plan, index)


def sum_dtype(plan: ChunkPlan, index: int) -> torch.dtype:
    """In what the gradient of the input of that index is added up."""
    products, logits = plan.dtypes[index // 3]
    if products is None:
        return logits
    return products if index % 3 == 1 and plan.accum_dtype is products else backend.state_dtype(products)


def pack(rows: torch.Tensor, into: torch.Tensor) -> torch.Tensor:
    """Returns the scales."""
    if not rows.numel():
        return rows.new_ones(len(rows))
    scales = (
        torch.linalg.vector_norm(rows, torch.inf, 1)
        .div_(_LARGEST_PACKED)
        .clamp_(min=torch.finfo(rows.dtype).tiny)
    )
    torch.div(rows, scales[:, None], out=into)
    return scales


def scaled(total: torch.Tensor, factor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """total * factor in `dtype`, in one pass and with no wide copy. The factor is 0-d, or one a row.

    The last backward writes it over the total, if it fits.
    """
    flat = total.reshape(-1) if factor.ndim == 0 else total
    in_place = total.itemsize == dtype.itemsize and is_last_backward()
    request = backend.Map("scale.forward", (flat.ndim - 1,), (dtype,), overwrite=in_place)
    (result,) = backend.run(request, (flat,), {"factor": factor.to(backend.state_dtype(total.dtype))})
    return result.view(total.shape)
