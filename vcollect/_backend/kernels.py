"""The list of kernels. Each is a header in kernels/states/ and a twin of the same name in plain/."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
"""In the order of their codes in kernels/abi.h."""

MASKED = -1e4
"""A logit or log-probability at or below this stands for a probability of exactly 0."""

Tensors = Sequence[torch.Tensor]
RowData = Sequence[torch.Tensor | None]
Options = Sequence[float]
Reduced = tuple[torch.Tensor | None, torch.Tensor | None]


@dataclass(frozen=True)
class Kernel:
    """What Python has to know about a kernel."""

    inputs: int
    """How many of a pass's first tensors choose the library by their dtype."""
    fields: int
    """Floats in one row's state, or 0 if there are only maps."""
    values: int = 1
    """Results that a finished state gives."""
    columns: bool = False
    """Whether it can reduce a leading dimension in place."""
    brief_fields: int = 0
    """Floats in a brief state, if it has one: all that the gradient of a row needs which is not split."""
    first_dtypes: tuple[torch.dtype, ...] = NATIVE_DTYPES
    """The dtypes that its first input can have. `vcollect build` makes no library for any other."""


KERNELS = {
    "logsumexp": Kernel(inputs=1, fields=2, columns=True),
    "log_softmax": Kernel(inputs=2, fields=0, columns=True),
    "weighted_sum": Kernel(inputs=1, fields=1, columns=True),
    "centred_dot": Kernel(inputs=1, fields=1),
    "scale": Kernel(inputs=2, fields=0, first_dtypes=(torch.float32,)),
    "kl_div": Kernel(inputs=2, fields=1),
    "kl_logits": Kernel(inputs=2, fields=7, values=2),
    "jsd": Kernel(inputs=2, fields=3, values=2),
    "cross_entropy": Kernel(inputs=1, fields=7, values=2, brief_fields=2),
    "token_stats": Kernel(inputs=1, fields=6, values=4),
}


def state_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype in which inputs of these dtypes accumulate."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
