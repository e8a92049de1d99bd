"""`checked()`: ranks compare what they were asked to do before they do it."""

import contextlib
import contextvars
import os
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import torch
from torch.distributed import ProcessGroup

from vcollect import _tracing
from vcollect._ranks.headers import SHARED_ERRORS, Facts, Mesh, all_equal, exchange
from vcollect._warnings import ShardingWarning, warn_once

T = TypeVar("T")

_checking = contextvars.ContextVar("vcollect_checking", default=False)
in_checked_block = _checking.get
# torch.compile cannot see a context variable, but it does guard on this list: one entry for each open block.
_open_blocks: list[None] = []


@contextlib.contextmanager
def checked() -> Iterator[None]:
    """Makes the ranks check each call against each other. `VCOLLECT_CHECK=1` does so for a whole program.

    One rank's bad argument, ranks that disagree, or a fault in the data then raises on every rank and names
    the ranks at fault, and the group stays usable. Every rank has to use it. It costs extra collectives and
    waits for the GPU, so it raises under `torch.compile` and CUDA graph capture.
    """
    token = _checking.set(True)
    _open_blocks.append(None)
    try:
        yield
    finally:
        _open_blocks.pop()
        _checking.reset(token)


def active() -> bool:
    """Whether checks are on."""
    everywhere = os.environ.get("VCOLLECT_CHECK", "0") not in ("", "0")
    if torch.compiler.is_compiling():
        if everywhere or len(_open_blocks):
            raise RuntimeError(
                "vcollect.checked() waits for the device, so it cannot run under torch.compile"
            )
        return False
    if not (everywhere or in_checked_block()):
        return False
    if torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "vcollect.checked() waits for the device, so it cannot run in a CUDA graph capture"
        )
    return True


def validate(
    operation: str, mesh: Mesh, data: object, check: Callable[[], T], facts: Callable[[T], Sequence[Facts]]
) -> T:
    """Returns `check()`, which raises on a bad argument. With checks on, it then raises on every rank.

    `facts(result)` gives, for each group of `mesh`, what its ranks have to agree on. A tensor among the facts
    is compared by checksum. `data` is the call's first argument, which shows the device.
    """
    if (mesh[0] is None and mesh[-1] is None) or not active():
        return check()
    try:
        result = check()
    except SHARED_ERRORS as error:
        share_error(operation, mesh, data, error)
        raise
    exchange(operation, mesh, data, facts(result), None)
    return result


def share_error(operation: str, mesh: Mesh, data: object, error: Exception | None) -> None:
    """Raises on every rank if any rank has an error. Every rank of the mesh calls it, or `validate`."""
    exchange(operation, mesh, data, [{} for _ in mesh], error)


def expect_shards(name: str, x: torch.Tensor, dims: tuple[int, ...], group: ProcessGroup | None) -> None:
    """With checks on, warns if x, which `group` is said to split along `dims`, is the same on every rank."""
    if group is None or not dims or not active() or not all_equal(x, group):
        return
    if not x.numel() or x.is_meta or _tracing.is_traced(x):
        return
    # Shards that are constant along the split are equal for a good reason, as after a layer of zeros.
    if (x.amax(dims) > x.amin(dims)).any():
        warn_once(
            f"{name} is identical on all the ranks that are said to split it, so each of its values is "
            "counted once for every rank. Pass each rank its own part, as vcollect.shard gives it, or "
            "leave out the group",
            ShardingWarning,
        )


def mesh_to_check(*mesh: ProcessGroup | None) -> Mesh:
    """What a forward pass keeps for `same_upstream`: the groups, or nothing if checks are off."""
    return mesh if (mesh[0] is not None or mesh[-1] is not None) and active() else ()


def same_upstream(operation: str, mesh: Mesh, *upstream: torch.Tensor | None) -> None:
    """Raises on every rank unless the ranks of each group got the same upstream gradient."""
    if not mesh:
        return
    facts: Facts = {
        f"the upstream gradient{f' of result {index}' if len(upstream) > 1 else ''}": gradient
        for index, gradient in enumerate(upstream)
    }
    data = next((gradient for gradient in upstream if gradient is not None), None)
    advice = ". A result that feeds rank-local work has to pass through vcollect.replicate"
    exchange(f"backward of {operation}", mesh, data, [facts for _ in mesh], None, advice)
