"""The k largest of each row of one rank's tensor: natively or in plain torch, and as a torch operator.

It is no pass, since its state would grow with k.
"""

import torch

from vcollect._backend import memory, plans
from vcollect._backend.native import topk as native
from vcollect._backend.passes import state_dtype
from vcollect._backend.plain import topk as plain
from vcollect._tracing import needs_dispatcher

NO_ID = -1


def largest(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The k largest values along the last dimension, in the dtype of a state, and their int64 indices.

    They are sorted, with NaN first, and equal values in the order of their indices. Rows with fewer than k
    elements are filled up with -inf and `NO_ID`. The logits must not require a gradient.
    """
    if needs_dispatcher((logits,)):
        return torch.ops.vcollect.topk(logits, k)
    return _run(logits, k)


def _run(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    found = min(k, logits.shape[-1])
    values, ids = _allocate(logits, found)
    if logits.numel() and not logits.is_meta:
        logits = memory.readable(logits)
        (plans.for_tensor(native.plan, logits, (found,)) or plain.run)(logits, values, ids)
    if found == k:
        return values, ids
    pad, missing = torch.nn.functional.pad, (0, k - found)
    return pad(values, missing, value=-torch.inf).contiguous(), pad(ids, missing, value=NO_ID).contiguous()


def _allocate(logits: torch.Tensor, k: int) -> tuple[torch.Tensor, torch.Tensor]:
    shape = (*logits.shape[:-1], k)
    return logits.new_empty(shape, dtype=state_dtype(logits.dtype)), logits.new_empty(
        shape, dtype=torch.int64
    )


_library = torch.library.Library("vcollect", "FRAGMENT")
_library.define("topk(Tensor logits, SymInt k) -> (Tensor, Tensor)")
_library.impl("topk", _run, "CompositeExplicitAutograd")
torch.library.register_fake("vcollect::topk", _allocate, lib=_library)
