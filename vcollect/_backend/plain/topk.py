"""The twin of the top-k kernels. It sorts, since `torch.topk` does not say which of equal values it takes."""

import torch

_CHUNK_ELEMENTS = 1 << 24  # a sort takes many times the memory of its input


def run(logits: torch.Tensor, values: torch.Tensor, ids: torch.Tensor) -> None:
    """Fills the contiguous `values` and `ids` from logits that are not empty."""
    length, k = logits.shape[-1], values.shape[-1]
    rows = max(1, _CHUNK_ELEMENTS // length)
    chunks = [x.split(rows) for x in (logits.reshape(-1, length), values.view(-1, k), ids.view(-1, k))]
    for chunk, chunk_values, chunk_ids in zip(*chunks, strict=True):
        # A GPU sorts by the bits, so every NaN is made the same one, and so is every zero.
        keys = chunk.masked_fill(chunk.isnan(), torch.nan).masked_fill_(chunk == 0, 0.0)
        chunk_ids.copy_(keys.sort(dim=-1, descending=True, stable=True).indices[:, :k])
        chunk_values.copy_(chunk.gather(-1, chunk_ids))
