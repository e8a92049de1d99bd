"""Finds which elements of the plain model's parameters each rank holds.

Most parameters keep their place and their full value, as DTensors do. A hand-written layer may instead keep a
slice, or fuse, transpose or pad its weights. To follow those, `parallelize` runs once more, on a model in
which every element holds its own serial number.
"""

import copy
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from vcollect import virtual
from vcollect.testing._models.step import Held, Job, Step
from vcollect.testing._models.tensors import gathered

# Serial numbers are consecutive fp32 values, counted from the bits of 2**20. So padding is not taken for
# one, and there are far more of them than the 2**24 integers that fp32 can count.
_FIRST_SERIAL = 0x49800000


class Shard(NamedTuple):
    """What one parameter of one rank holds of one parameter of the plain model."""

    rank: int
    own_name: str
    plain_name: str
    positions: Tensor | None  # in the flattened plain parameter, or None for all of it in its own shape
    gradient: Tensor  # at those positions, with zeros if there is none
    same_value: bool

    def of(self, whole: Tensor) -> Tensor:
        return whole if self.positions is None else whole.flatten()[self.positions]


@dataclasses.dataclass
class Placement:
    shards: list[Shard]
    gap: str | None  # says which gradient cannot be compared, if any


def place(job: Job, plain: Step, steps: Sequence[Step]) -> Placement:
    shards: list[Shard] = []
    gap, serials = None, None
    for rank, step in enumerate(steps):
        for name, held in step.parameters.items():
            found = list(_by_name(rank, name, held, plain))
            if not (found and found[0].same_value):
                serials = serials or _serial_numbers(job, len(steps))
                found = _by_serial_numbers(rank, name, held, plain, serials[rank].get(name)) or found
            shards += found
            if not found and held.gradient is not None and held.gradient.any():
                gap = gap or (
                    f"`{name}` on rank {rank}, of shape {[*held.value.shape]}, is no part of the plain "
                    "model. parallelize has to copy each parameter from its argument, with its values and "
                    "its dtype"
                )
    return Placement(shards, gap or _left_out(plain, shards))


def _by_name(rank: int, name: str, held: Held, plain: Step) -> Iterator[Shard]:
    if (
        held.plain_name is not None
        and (whole := plain.parameters[held.plain_name].value).shape == held.value.shape
    ):
        yield Shard(rank, name, held.plain_name, None, _gradient(held), _is_copy(held.value, whole))


def _by_serial_numbers(rank: int, name: str, held: Held, plain: Step, serials: Tensor | None) -> list[Shard]:
    if serials is None or serials.shape != held.value.shape:
        return []
    shards, start = [], 0
    for plain_name, whole in plain.parameters.items():
        here = (serials >= start) & (serials < start + whole.value.numel())
        if here.any():
            positions = serials[here] - start
            if not _is_copy(held.value[here], whole.value.flatten()[positions]):
                return []
            shards.append(Shard(rank, name, plain_name, positions, _gradient(held)[here], True))
        start += whole.value.numel()
    return shards


def _serial_numbers(job: Job, ranks: int) -> list[dict[str, Tensor]]:
    """For each rank's parameters, where each element comes from, counted through all the plain parameters."""
    numbered, start = copy.deepcopy(job.model), _FIRST_SERIAL
    for parameter in numbered.parameters():
        if parameter.is_floating_point():
            bits = torch.arange(start, start + parameter.numel(), dtype=torch.int32, device=parameter.device)
            dtype = torch.promote_types(parameter.dtype, torch.float32)
            parameter.data = bits.view(torch.float32).view(parameter.shape).to(dtype)
        start += parameter.numel()

    def program() -> dict[str, Tensor]:
        return {
            name: gathered(x).float().view(torch.int32).long() - _FIRST_SERIAL
            for name, x in job.parallelized(copy.deepcopy(numbered)).named_parameters()
            if x.dtype in (torch.float32, torch.float64)
        }

    return virtual.run(program, ranks)


def _left_out(plain: Step, shards: Sequence[Shard]) -> str | None:
    missing = {
        name: torch.ones(held.value.numel(), dtype=torch.bool, device="cpu")
        for name, held in plain.parameters.items()
        if held.gradient is not None
    }
    for shard in shards:
        if shard.plain_name in missing:
            missing[shard.plain_name][slice(None) if shard.positions is None else shard.positions] = False
    for name, elements in missing.items():
        if elements.any():
            return (
                f"no rank has a parameter for {int(elements.sum())} of the {len(elements)} elements of "
                f"`{name}`. Keep each shard as an nn.Parameter of the module that parallelize returns"
            )
    return None


def _gradient(held: Held) -> Tensor:
    return torch.zeros_like(held.value) if held.gradient is None else held.gradient


def _is_copy(value: Tensor, whole: Tensor) -> bool:
    return value.equal(whole.to(value.dtype))
