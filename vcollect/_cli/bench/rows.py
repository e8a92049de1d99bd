"""What `vcollect bench` times. A new operation adds entries to `ROWS`."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._cli.bench.timing import Ceiling, pinned

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Work:
    """One computation, written with vcollect and with torch.

    `inputs` turns a source of random tensors, of the row's shape and dtype, into the arguments of both. If
    any of them requires a gradient, the result must be a scalar, and backward is checked and timed with it.
    """

    inputs: Callable[[Callable[[], Tensor]], tuple[Tensor, ...]]
    vcollect: Callable[..., Tensor]
    eager: Callable[..., Tensor]


@dataclass(frozen=True)
class Row:
    """Work at one size. Its limit is the time of `passes` over one input at the rate of `ceiling`.

    A row with no ceiling is too small for memory to matter: it measures the cost of a call.
    """

    name: str
    work: Work
    shape: Shape
    dtype: torch.dtype = torch.float32
    passes: float = 1
    ceiling: Ceiling | None = "read"

    @property
    def bytes_moved(self) -> int:
        return round(self.passes * math.prod(self.shape) * self.dtype.itemsize)


KL_OF_PROBS = Work(
    inputs=lambda randn: (randn().softmax(-1), randn().softmax(-1)),
    vcollect=lambda p, q: vc.kl_div(p, q, log_input=False),
    eager=lambda p, q: F.kl_div(p.log(), q, reduction="batchmean"),
)
KL_OF_LOG_PROBS = Work(
    inputs=lambda randn: (randn().log_softmax(-1), randn().softmax(-1)),
    vcollect=lambda log_p, q: vc.kl_div(log_p, q),
    eager=lambda log_p, q: F.kl_div(log_p, q, reduction="batchmean"),
)
KL_FROM_HOST = Work(
    inputs=lambda randn: (pinned(randn().softmax(-1)), pinned(randn().softmax(-1))),
    vcollect=lambda p, q: vc.kl_div_from_host(p, q, log_input=False),
    eager=lambda p, q: KL_OF_PROBS.eager(p.to("cuda", non_blocking=True), q.to("cuda", non_blocking=True)),
)


def logsumexp(dim: int) -> Work:
    return Work(
        # At unit scale all long rows have the same logsumexp, and the check could not tell them apart.
        inputs=lambda randn: (randn().mul_(4),),
        vcollect=lambda x: vc.logsumexp(x, dim),
        eager=lambda x: torch.logsumexp(x, dim),
    )


ROWS: dict[str, tuple[Row, ...]] = {
    "cuda": (
        Row("kl_div/probs", KL_OF_PROBS, (8192, 32768), passes=2),
        Row("kl_div/log-probs", KL_OF_LOG_PROBS, (8192, 32768), passes=2),
        Row("kl_div/small", KL_OF_PROBS, (128, 4096), ceiling=None),
        Row("kl_div/from-host", KL_FROM_HOST, (4096, 32768), passes=2, ceiling="host_to_device"),
        Row("logsumexp/dim0", logsumexp(0), (8, 4096, 8192), passes=9 / 8, ceiling="copy"),
        Row("logsumexp/dim0-bf16", logsumexp(0), (8, 4096, 8192), torch.bfloat16, 9 / 8, ceiling="copy"),
        Row("logsumexp/rows-bf16", logsumexp(1), (4096, 128256), torch.bfloat16),
        Row("logsumexp/odd-rows-bf16", logsumexp(1), (8192, 50257), torch.bfloat16),
        Row("logsumexp/long-rows", logsumexp(1), (4, 2**26)),
        Row("logsumexp/short-rows", logsumexp(1), (2**22, 64)),
        Row("logsumexp/small", logsumexp(0), (4, 10, 32), ceiling=None),
    ),
    "cpu": (
        Row("kl_div/probs", KL_OF_PROBS, (256, 32000), passes=2),
        Row("kl_div/log-probs", KL_OF_LOG_PROBS, (256, 32000), passes=2),
        Row("logsumexp/dim0", logsumexp(0), (256, 32000)),
        Row("logsumexp/rows", logsumexp(1), (256, 32000)),
    ),
}
