"""The list of kernels. Each is a header in kernels/states/ and a twin of the same name in plain/."""

from dataclasses import dataclass

import torch

NATIVE_DTYPES = (torch.float32, torch.bfloat16, torch.float16)


@dataclass(frozen=True)
class Kernel:
    """What Python has to know about a kernel."""

    inputs: int
    """How many leading inputs choose the library by their dtype."""
    fields: int
    """Floats in one row's state."""
    values: int = 1
    """Results that a finished state gives."""
    columns: bool = False
    """Whether it can reduce a leading dimension in place."""


KERNELS = {
    "logsumexp": Kernel(inputs=1, fields=2, columns=True),
    "kl_div": Kernel(inputs=2, fields=1),
}
