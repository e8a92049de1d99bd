"""Attention on fake tensors that keeps what a GPU's fused kernel keeps, where the CPU has no such kernel."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.functional import multi_head_attention_forward, scaled_dot_product_attention

from . import _torch_internals

_DROPOUT_POSITION = 10  # among the arguments of ``multi_head_attention_forward``


def attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **options: Any,
) -> torch.Tensor:
    """``scaled_dot_product_attention``."""
    if not _is_fused(query):
        return scaled_dot_product_attention(query, key, value, attn_mask, dropout_p, is_causal, **options)
    tensors = (query, key, value)
    if all(_torch_internals.any_is_fake([t]) and t.dim() == 4 and len(t) == len(query) for t in tensors) and (
        query.size(3) != value.size(3) or (attn_mask is not None and attn_mask.requires_grad)
    ):
        # Torch checks the arguments and autocast picks the dtype, out of the sight of the memory meter.
        with _torch_internals.only_shapes():
            dtype = scaled_dot_product_attention(*tensors, attn_mask, 0.0, is_causal, **options).dtype
        mask = None if attn_mask is None else attn_mask.to(dtype)
        result: torch.Tensor = _Fused.apply(*(t.to(dtype) for t in tensors), mask)
        return result
    # A fused kernel keeps only the seed of its dropout.
    return scaled_dot_product_attention(query, key, value, attn_mask, 0.0, is_causal, **options)


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """``multi_head_attention_forward``, inside which a function mode sees nothing."""
    if not kwargs.get("need_weights", True) and _is_fused(args[0]):
        args = (*args[:_DROPOUT_POSITION], 0.0, *args[_DROPOUT_POSITION + 1 :])
    return multi_head_attention_forward(*args, **kwargs)


def _is_fused(query: torch.Tensor) -> bool:
    cuda = torch.backends.cuda
    enabled = cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled() or cuda.cudnn_sdp_enabled()
    return bool(enabled) and query.dtype != torch.float64


class _Fused(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, mask: Any) -> Any:
        batch, heads, length, _ = query.shape
        output = query.new_empty(batch, length, heads, value.size(3)).transpose(1, 2)
        logsumexp = query.new_empty(batch, heads, length, dtype=torch.float32)
        ctx.save_for_backward(query, key, value, mask, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        inputs = zip(ctx.saved_tensors[:4], ctx.needs_input_grad, strict=True)
        return tuple(torch.empty_like(tensor) if needed else None for tensor, needed in inputs)
