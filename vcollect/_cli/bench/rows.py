"""The sizes at which `vcollect bench` times each computation. A new operation adds entries to `ROWS`."""

import math
from dataclasses import dataclass

import torch

from vcollect._cli.bench import work
from vcollect._cli.bench.timing import Ceiling
from vcollect._cli.bench.work import Work, logsumexp

BF16 = torch.bfloat16
GPU_LOGITS = (4096, 128256)
CPU_LOGITS = (256, 32000)


@dataclass(frozen=True)
class Row:
    """Work at one size. Its limit is the time of `passes` over one input at the rate of `ceiling`.

    A row with no ceiling is too small for memory to matter: it measures the cost of a call.
    """

    name: str
    work: Work
    shape: tuple[int, ...]
    dtype: torch.dtype = torch.float32
    passes: float = 1
    ceiling: Ceiling | None = "read"
    is_view: bool = False
    """Whether each input is `x[:, :-1]` of a larger tensor."""

    def inputs(self, device: torch.device) -> tuple[torch.Tensor, ...]:
        """New random arguments for the work."""

        def randn() -> torch.Tensor:
            shape = [size + (self.is_view and dim == 1) for dim, size in enumerate(self.shape)]
            x = torch.randn(shape, dtype=self.dtype, device=device)
            return x[:, :-1] if self.is_view else x

        return self.work.inputs(randn)

    @property
    def bytes_moved(self) -> int:
        return round(self.passes * math.prod(self.shape) * self.dtype.itemsize)


def _losses_from_logits(shape: tuple[int, ...], dtype: torch.dtype) -> tuple[Row, ...]:
    """Forward reads each input once, or for JSD twice. Backward reads it again and writes one gradient."""
    return (
        Row("cross_entropy/backward", work.CROSS_ENTROPY, shape, dtype, passes=3, ceiling="copy"),
        Row("token_stats/backward", work.TOKEN_STATS, shape, dtype, passes=3, ceiling="copy"),
        Row("jsd_with_logits/backward", work.JSD, shape, dtype, passes=7, ceiling="copy"),
        Row("kl_div_with_logits/forward", work.KL_OF_LOGITS_FORWARD, shape, dtype, passes=2),
        Row("kl_div_with_logits/backward", work.KL_OF_LOGITS, shape, dtype, passes=5, ceiling="copy"),
    )


ROWS: dict[str, tuple[Row, ...]] = {
    "cuda": (
        Row("kl_div/probs", work.KL_OF_PROBS, (8192, 32768), passes=2),
        Row("kl_div/log-probs", work.KL_OF_LOG_PROBS, (8192, 32768), passes=2),
        Row("kl_div/small", work.KL_OF_PROBS, (128, 4096), ceiling=None),
        Row("kl_div/from-host", work.KL_FROM_HOST, (4096, 32768), passes=2, ceiling="host_to_device"),
        Row("logsumexp/dim0", logsumexp(0), (8, 4096, 8192), passes=9 / 8, ceiling="copy"),
        Row("logsumexp/dim0-bf16", logsumexp(0), (8, 4096, 8192), BF16, passes=9 / 8, ceiling="copy"),
        Row("logsumexp/rows-bf16", logsumexp(1), GPU_LOGITS, BF16),
        Row("logsumexp/odd-rows-bf16", logsumexp(1), (8192, 50257), BF16),
        Row("logsumexp/long-rows", logsumexp(1), (4, 2**26)),
        Row("logsumexp/short-rows", logsumexp(1), (2**22, 64)),
        Row("logsumexp/small", logsumexp(0), (4, 10, 32), ceiling=None),
        *_losses_from_logits(GPU_LOGITS, BF16),
        Row("kl_div_with_logits/shard", work.KL_OF_LOGITS, (16384, 16032), BF16, passes=5, ceiling="copy"),
        Row("merge_states/forward", work.MERGE_STATES, (8, 8192, 32, 128), BF16, 9 / 8, ceiling="copy"),
    ),
    "cpu": (
        Row("kl_div/probs", work.KL_OF_PROBS, CPU_LOGITS, passes=2),
        Row("kl_div/log-probs", work.KL_OF_LOG_PROBS, CPU_LOGITS, passes=2),
        Row("logsumexp/dim0", logsumexp(0), CPU_LOGITS),
        Row("logsumexp/rows", logsumexp(1), CPU_LOGITS),
        *_losses_from_logits(CPU_LOGITS, torch.float32),
        Row("merge_states/forward", work.MERGE_STATES, (8, 250, 32, 128), passes=9 / 8, ceiling="copy"),
    ),
}
