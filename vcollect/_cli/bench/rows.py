"""The sizes at which `vcollect bench` times the operations."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from vcollect import _catalog
from vcollect._catalog import (
    CrossEntropy,
    JSDWithLogits,
    KLDiv,
    KLDivFromHost,
    KLDivWithLogits,
    LogitStats,
    LogSumExp,
    MergeStates,
    TokenLoss,
    TokenStats,
    TopK,
    WeightedCrossEntropy,
)
from vcollect._catalog.operation import Operation
from vcollect._catalog.tensors import Shape
from vcollect._cli.bench.timing import Ceiling, pinned

BF16 = torch.bfloat16
GPU_LOGITS = (4096, 128256)
CPU_LOGITS = (256, 32000)
SMALL_LOGITS = (128, 32000)
USUAL_LOGITS = {"cuda": (GPU_LOGITS, BF16), "cpu": (CPU_LOGITS, torch.float32)}


class Mode(enum.Enum):
    """How much of a training step is timed. In all but `FORWARD`, the first input requires a gradient."""

    FORWARD = enum.auto()
    RECORDED = enum.auto()
    """Forward alone, recorded for autograd."""
    BACKWARD = enum.auto()
    """Forward and backward, as users run them. On a GPU, autograd hands backward to a thread of its own."""
    BACKWARD_ON_CALLING_THREAD = enum.auto()
    FIRST_CALL = enum.auto()
    """Forward and backward, once, in a new process with an empty cache of kernels."""

    @property
    def has_backward(self) -> bool:
        return self not in (Mode.FORWARD, Mode.RECORDED)


@dataclass(frozen=True)
class Row:
    """An operation at one size. Its limit is the time that its bytes take at the rate of `ceiling`.

    A row has no ceiling if something other than memory sets its time, such as the cost of a call.
    """

    name: str
    operation: Operation
    shape: Shape
    dtype: torch.dtype = torch.float32
    ceiling: Ceiling | None = "read"
    mode: Mode = Mode.FORWARD
    is_view: bool = False
    """Whether each input is `x[:, :-1]` of a larger tensor."""
    is_narrow: bool = False
    """Whether the limit also counts the bytes that move once for each row of the input."""

    def inputs(self, device: torch.device) -> tuple[Tensor, ...]:
        """New random arguments for the operation."""

        def randn(shape: Shape) -> Tensor:
            larger = [size + (self.is_view and dim == 1) for dim, size in enumerate(shape)]
            x = torch.randn(larger, dtype=self.dtype, device=device)
            return x[:, :-1] if self.is_view else x

        inputs = self.operation.random_inputs(randn, self.shape)
        inputs[0].requires_grad_(self.mode is not Mode.FORWARD)
        return tuple(map(pinned, inputs)) if self.operation.from_host else inputs

    @property
    def bytes_moved(self) -> int | None:
        traffic = self.operation.traffic(self.shape, self.dtype.itemsize, self.mode.has_backward)
        return None if traffic is None else traffic.bulk + self.is_narrow * traffic.per_row


def usual_rows(device_type: str) -> list[Row]:
    """The rows of `ROWS`, then a default row for each other operation that runs on one such device."""
    rows = list(ROWS[device_type])
    covered = {row.operation.name for row in rows}
    for operation in _catalog.OPERATIONS:
        can_run = not operation.across_ranks and (device_type == "cuda" or not operation.from_host)
        if can_run and operation.name not in covered:
            rows.append(_default_row(operation(), device_type))
    return rows


def _default_row(operation: Operation, device_type: str) -> Row:
    mode = Mode.BACKWARD if operation.is_loss else Mode.FORWARD
    row = Row(f"{operation.name}/{mode.name.lower()}", operation, *USUAL_LOGITS[device_type], "copy", mode)
    return row if row.bytes_moved else replace(row, ceiling=None)


def _losses_from_logits(device_type: str) -> list[Row]:
    with_options = [
        WeightedCrossEntropy(z_loss=1e-4, with_token_weight=True, with_class_weight=True),
        LogitStats(entropy=True, argmax=True, with_many_ids=True),
        TokenLoss(kl_temperature=2.0),
    ]
    return [
        *(_default_row(loss, device_type) for loss in (CrossEntropy(), TokenStats(), JSDWithLogits())),
        Row("kl_div_with_logits/forward", KLDivWithLogits(), *USUAL_LOGITS[device_type]),
        _default_row(KLDivWithLogits(), device_type),
        *(_default_row(loss, device_type) for loss in with_options),
    ]


def _topk(device_type: str, sizes: Sequence[int]) -> list[Row]:
    return [
        Row(f"topk/{k}{suffix}", TopK(k, with_sorted_rows=bool(suffix)), *USUAL_LOGITS[device_type])
        for suffix in ("", "-sorted")
        for k in sizes
    ]


def _cost_of_a_call(name: str, shape: Shape, mode: Mode) -> Row:
    return Row(f"cross_entropy/{name}", CrossEntropy(), shape, BF16, None, mode)


ROWS: dict[str, tuple[Row, ...]] = {
    "cuda": (
        Row("kl_div/probs", KLDiv(log_input=False), (8192, 32768)),
        Row("kl_div/log-probs", KLDiv(), (8192, 32768)),
        Row("kl_div/small", KLDiv(log_input=False), (128, 4096), ceiling=None),
        Row("kl_div/from-host", KLDivFromHost(log_input=False), (4096, 32768), ceiling="host_to_device"),
        Row("logsumexp/dim0", LogSumExp(0), (8, 4096, 8192), ceiling="copy", is_narrow=True),
        Row("logsumexp/dim0-bf16", LogSumExp(0), (8, 4096, 8192), BF16, "copy", is_narrow=True),
        Row("logsumexp/rows-bf16", LogSumExp(1), GPU_LOGITS, BF16),
        Row("logsumexp/odd-rows-bf16", LogSumExp(1), (8192, 50257), BF16),
        Row("logsumexp/long-rows", LogSumExp(1), (4, 2**26)),
        Row("logsumexp/short-rows", LogSumExp(1), (2**22, 64)),
        Row("logsumexp/small", LogSumExp(0), (4, 10, 32), ceiling=None),
        *_losses_from_logits("cuda"),
        Row("kl_div_with_logits/shard", KLDivWithLogits(), (16384, 16032), BF16, "copy", Mode.BACKWARD),
        *_topk("cuda", (8, 64, 256)),
        Row("merge_states/forward", MergeStates(), (8, 8192, 32, 128), BF16, "copy"),
        _cost_of_a_call("small-forward", SMALL_LOGITS, Mode.RECORDED),
        _cost_of_a_call("small-backward", SMALL_LOGITS, Mode.BACKWARD),
        _cost_of_a_call("small-calling-thread", SMALL_LOGITS, Mode.BACKWARD_ON_CALLING_THREAD),
        _cost_of_a_call("micro-batch", (1024, 16032), Mode.BACKWARD),
        _cost_of_a_call("first-call", SMALL_LOGITS, Mode.FIRST_CALL),
    ),
    "cpu": (
        Row("kl_div/probs", KLDiv(log_input=False), CPU_LOGITS),
        Row("kl_div/log-probs", KLDiv(), CPU_LOGITS),
        Row("logsumexp/dim0", LogSumExp(0), CPU_LOGITS),
        Row("logsumexp/rows", LogSumExp(1), CPU_LOGITS),
        *_losses_from_logits("cpu"),
        *_topk("cpu", (64,)),
        Row("merge_states/forward", MergeStates(), (8, 250, 32, 128), ceiling="copy"),
    ),
}
