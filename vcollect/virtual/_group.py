"""The ``ProcessGroup`` that torch calls. It translates torch's arguments, and leaves the rest to others."""

# Torch's stubs describe the overloads of the C++ class, of which ``torch.distributed`` calls only these.
# mypy: disable-error-code="override"

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch.distributed as dist
from torch import Tensor

from . import _collectives, _torch_internals
from ._call import Call
from ._collectives import Reduction, Share, Tensors
from ._endpoint import Endpoint, Work
from ._messages import Route


class VirtualGroup(_torch_internals.PythonProcessGroup):
    """One rank's handle on a group. ``opts`` is torch's options object for the collective in question."""

    def __init__(self, endpoint: Endpoint, name: str, members: Sequence[int]) -> None:
        self._rank, self._size = members.index(endpoint.rank.index), len(members)
        super().__init__(self._rank, self._size, name)
        self._endpoint = endpoint
        self._channel = endpoint.join(name, members)
        self._batch: list[Call] | None = None

    def barrier(self, opts: Any = None) -> Work:
        return self._start(_collectives.barrier())

    def monitored_barrier(self, timeout: Any = None, wait_all_ranks: bool = False) -> None:
        self.barrier().wait()

    def broadcast(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.broadcast(_listed(tensors), self._rank, self._size, _root(opts)))

    def allreduce(self, tensors: Tensor | Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.all_reduce(_listed(tensors), self._size, _reduction(opts)))

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce(tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any = None) -> Work:
        share = _collectives.reduce(_listed(tensors), self._rank, self._size, _root(opts), _reduction(opts))
        return self._start(share)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.all_gather(list(outputs[0]), inputs[0], self._rank, self._size))

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.all_gather_coalesced(outputs, inputs, self._size))

    def all_gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.all_gather_single(outputs, inputs, self._size))

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        root = _root(opts)
        pieces = list(outputs[0]) if self._rank == root else []
        return self._start(_collectives.gather(pieces, inputs[0], self._rank, self._size, root))

    def gather_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self._start(_collectives.gather_single(output, tensor, self._rank, self._size, _root(opts)))

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        root = _root(opts)
        pieces = inputs[0] if self._rank == root else []
        return self._start(_collectives.scatter(outputs[0], pieces, self._rank, self._size, root))

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        share = _collectives.reduce_scatter(outputs[0], inputs[0], self._rank, self._size, _reduction(opts))
        return self._start(share)

    def reduce_scatter_single(self, output: Tensor, tensor: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.reduce_scatter_single(outputs, inputs, self._size, _reduction(opts)))

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._start(_collectives.all_to_all(list(outputs), inputs, self._size))

    def all_to_all_single(
        self,
        output: Tensor,
        tensor: Tensor,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        share = _collectives.all_to_all_single(output, tensor, output_splits, input_splits, self._size)
        return self._start(share)

    def send(self, tensors: Tensors, destination: int, tag: int = 0) -> Work:
        share = _collectives.send(tensors[0], self._global_rank("send", destination), tag)
        return self._start(share, Route(self._rank, destination, tag))

    def recv(self, tensors: Tensors, source: int, tag: int = 0) -> Work:
        share = _collectives.recv(tensors[0], self._global_rank("recv", source), tag)
        return self._start(share, Route(source, self._rank, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._start(_collectives.recv(tensors[0], None, tag), Route(None, self._rank, tag))

    def begin_batch(self) -> None:
        self._batch = []

    def end_batch(self) -> Work:
        """One handle for all calls since `begin_batch`."""
        calls, self._batch = self._batch, None
        return Work(self._endpoint, calls or ())

    def _start(self, share: Share, route: Route | None = None) -> Work:
        call = self._endpoint.start(self._channel, self._rank, share, route)
        if self._batch is not None:
            self._batch.append(call)
        return Work(self._endpoint, (call,))

    def _global_rank(self, name: str, peer: int) -> int:
        if not 0 <= peer < self._size:
            raise ValueError(f"{name}: the peer is {peer}, expected a rank from 0 to {self._size - 1}")
        return self._channel.members[peer]


def _listed(tensors: Tensor | Tensors) -> Tensors:
    return [tensors] if isinstance(tensors, Tensor) else list(tensors)


def _root(opts: Any) -> int:
    return int(getattr(opts, "rootRank", opts or 0))


def _reduction(opts: Any) -> Reduction:
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    return Reduction(*_torch_internals.unpack_reduce_op(op))
