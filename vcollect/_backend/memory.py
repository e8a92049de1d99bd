"""Makes sure that a tensor's pointer, dtype and strides describe its values: a kernel sees nothing else.

Torch has tensors for which they do not. A view may be negated lazily, by a flag. An all-zero gradient may
have no memory. A view of raw bytes may start between two elements.
"""

import torch


def address(x: torch.Tensor) -> int | None:
    """Where a kernel finds x, or None if it cannot read x as it is."""
    pointer, size = x.data_ptr(), x.itemsize
    # Where the storage has no memory, the pointer of a view is its bare offset, which need not be 0.
    if pointer > x.storage_offset() * size and not pointer % size and not x.is_neg():
        return pointer
    return None if x.numel() or x.is_meta else 0


def readable(x: torch.Tensor) -> torch.Tensor:
    """x itself if a kernel can read it, and otherwise a copy that it can."""
    if address(x) is not None or x.is_meta:
        return x
    if x._is_zerotensor():
        return torch.zeros_like(x)
    if x.data_ptr() <= x.storage_offset() * x.itemsize:
        raise RuntimeError(
            f"a tensor of shape {tuple(x.shape)} has no memory: its storage has been freed, as FSDP does "
            "with a parameter outside the forward and backward of its module"
        )
    return x.clone()


def dense(x: torch.Tensor) -> torch.Tensor:
    """`readable`, for a kernel that gets no strides."""
    return readable(x).contiguous()
