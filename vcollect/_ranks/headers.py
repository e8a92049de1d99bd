"""The exchange behind `checked()`: each rank sends a fixed-size header with its facts or its error."""

import json
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import ProcessGroup

from vcollect._ranks import checksums, collectives
from vcollect._warnings import ShardingWarning

Facts = dict[str, object]
Mesh = Sequence[ProcessGroup | None]
Fault = tuple[str, str, list[int]]
"""The name of an exception, a message, and the ranks that raised it."""

_HEADER_BYTES = 2048
_MESSAGE_CHARACTERS = 900
# A filter can turn the warning into an error, which some ranks may be alone in raising.
SHARED_ERRORS = (TypeError, ValueError, IndexError, ShardingWarning)
_ERRORS = {error.__name__: error for error in SHARED_ERRORS}


def exchange(
    operation: str,
    mesh: Mesh,
    data: object,
    facts: Sequence[Facts],
    error: Exception | None,
    advice: str = "",
) -> None:
    """Raises on every rank if any has an `error`, or if the ranks of a group differ in its `facts`."""
    axes = [(group, agreed) for group, agreed in zip(mesh, facts, strict=True) if group is not None]
    if not axes:
        if error is not None:
            raise error
        return
    # What a later axis finds is news to the rest of the earlier ones, so those go again.
    axes += [(group, {}) for group, _ in axes[:-1]]
    faults = []
    if error is not None:
        kind = next(name for name, base in _ERRORS.items() if isinstance(error, base))
        faults = [(kind, str(error), [dist.get_rank()])]
    for group, agreed in axes:
        header = {"the operation": operation, **{name: _summary(value) for name, value in agreed.items()}}
        headers = _gather_json([_fit(faults), {} if faults else header], group, _device(group, data))
        faults = _join([fault for theirs, _ in headers for fault in theirs]) or _disagreement(
            [theirs for _, theirs in headers], dist.get_process_group_ranks(group), advice
        )
    if faults:
        text = "; ".join(f"{_name(ranks)}: {message}" if ranks else message for _, message, ranks in faults)
        raise _ERRORS[faults[0][0]](f"{operation}: {text}") from error


def all_equal(tensor: torch.Tensor, group: ProcessGroup) -> bool:
    """Whether every rank holds the same values, going by a checksum with no allowance for rounding."""

    def agree(part: torch.Tensor) -> bool:
        first, *others = _gather_json([tensor.shape, _summary(part)], group, _device(group, tensor))
        return all(other == first for other in others)

    return agree(checksums.sample(tensor)) and agree(tensor)  # the sample usually settles it


def _join(faults: list[Fault]) -> list[Fault]:
    """One fault for each message, with all of its ranks."""
    ranks_of: dict[tuple[str, str], set[int]] = {}
    for kind, message, ranks in faults:
        ranks_of.setdefault((kind, message), set()).update(ranks)
    return [(kind, message, sorted(ranks)) for (kind, message), ranks in ranks_of.items()]


def _fit(faults: list[Fault]) -> list[Fault]:
    """As many of the faults as a header has room for, and at least one."""
    kept = [
        (kind, message.encode("ascii", "replace").decode()[:_MESSAGE_CHARACTERS], ranks[:16])
        for kind, message, ranks in faults
    ]
    while len(kept) > 1 and len(json.dumps(kept)) > _HEADER_BYTES - 16:
        kept.pop()
    return kept


def _disagreement(headers: list[dict[str, Any]], ranks: list[int], advice: str) -> list[Fault]:
    for name in headers[0]:
        camps: list[tuple[Any, list[int]]] = []
        for rank, header in zip(ranks, headers, strict=True):
            camp = next((camp for camp in camps if _same(camp[0], header.get(name))), None)
            if camp is None:
                camps.append((header.get(name), [rank]))
            else:
                camp[1].append(rank)
        if len(camps) > 1:
            views = ", ".join(f"{_show(value)} on {_name(members)}" for value, members in camps[:8])
            return [("ValueError", f"the ranks disagree on {name}: {views}{advice}", [])]
    return []


def _summary(value: object) -> object:
    """A fact in a few characters."""
    return checksums.checksum(value) if isinstance(value, torch.Tensor) else str(value)[:200]


def _same(a: Any, b: Any) -> bool:
    return checksums.agree(a, b) if isinstance(a, dict) and isinstance(b, dict) else bool(a == b)


def _show(value: Any) -> str:
    return checksums.show(value) if isinstance(value, dict) else str(value)


def _name(ranks: list[int]) -> str:
    listed = ", ".join(map(str, ranks[:16])) + (", ..." if len(ranks) > 16 else "")
    return f"rank {listed}" if len(ranks) == 1 else f"ranks {listed}"


def _device(group: ProcessGroup, data: object) -> torch.device:
    """Where a header has to be for the group to carry it, whatever device a bad argument is on."""
    # Such as "cpu:gloo,cuda:nccl". The backend's name will not do: it is "undefined" if the user gave none.
    kinds = [pair.partition(":")[0] for pair in dist.get_backend_config(group).split(",")]
    if "cpu" in kinds or not torch.accelerator.is_available():
        return torch.device("cpu")
    on_device = isinstance(data, torch.Tensor) and data.device.type in kinds
    return data.device if on_device else torch.device(kinds[0])  # type: ignore[attr-defined]


def _gather_json(value: object, group: ProcessGroup, device: torch.device) -> list[Any]:
    """Every rank's value. The size is fixed, so the collective matches whatever the ranks disagree on."""
    text = bytearray(json.dumps(value).encode().ljust(_HEADER_BYTES))
    gathered = collectives.gather(
        torch.frombuffer(text, dtype=torch.uint8).to(device), group, sizes_agree=True
    )
    return [json.loads(row.tobytes()) for row in gathered.cpu().numpy()]
