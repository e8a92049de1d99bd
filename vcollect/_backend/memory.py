"""Makes sure that a tensor's pointer, dtype and strides describe its values: a kernel sees nothing else.

Torch has tensors for which they do not. A view may be negated lazily, by a flag. An all-zero gradient may
have no memory. A view of raw bytes may start between two elements.
"""

import torch

from vcollect._backend.kernels import RowData, Tensors


def is_readable(x: torch.Tensor) -> bool:
    """Whether a kernel can read x as it is."""
    return _has_memory(x) and x.data_ptr() % x.element_size() == 0 and not x.is_neg()


def readable(x: torch.Tensor) -> torch.Tensor:
    """x itself if a kernel can read it, and otherwise a copy that it can."""
    if is_readable(x) or x.is_meta or not x.numel():
        return x
    if x._is_zerotensor():
        return torch.zeros_like(x)
    if not _has_memory(x):
        raise RuntimeError(
            f"a tensor of shape {tuple(x.shape)} has no memory: its storage has been freed, as FSDP does "
            "with a parameter outside the forward and backward of its module"
        )
    return x.clone()


def operands(inputs: Tensors, row_data: RowData) -> tuple[Tensors, RowData]:
    """The tensors of a pass, readable. Kernels get no strides for row data, so that is contiguous too."""
    return (
        [readable(x) for x in inputs],
        [None if x is None else readable(x).contiguous() for x in row_data],
    )


def _has_memory(x: torch.Tensor) -> bool:
    # Where the storage has none, the pointer of a view is its bare offset, which need not be 0.
    return x.data_ptr() > x.storage_offset() * x.element_size()
