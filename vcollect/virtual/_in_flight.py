"""Tensors on their way from one rank to another."""

from __future__ import annotations

from collections.abc import Sequence

import torch


class InFlightTensors:
    """Tensors of one device, with the CUDA stream that produces them. Nobody writes to them afterwards."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.tensors = tensors
        on_gpu = bool(tensors) and tensors[0].is_cuda
        self._stream = torch.cuda.current_stream(tensors[0].device) if on_gpu else None

    def open(self) -> Sequence[torch.Tensor]:
        """The tensors, safe to read on the calling rank's current stream. The host does not wait."""
        if self._stream is not None:
            reader = torch.cuda.current_stream(self._stream.device)
            if reader != self._stream:
                reader.wait_stream(self._stream)
                # Otherwise the allocator could reuse their memory while the reader's kernels are queued.
                for tensor in self.tensors:
                    tensor.record_stream(reader)
        return self.tensors
