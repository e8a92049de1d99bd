"""Remembers plans, so that a repeated call only fills in addresses and values, and launches.

Checking a call's arguments and planning its kernels take several times as long as a launch. Both depend only
on the options and on what `key_of` notes of the tensors, and never on their values.
"""

import operator
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch

from vcollect import _warnings
from vcollect._backend.environment import switches
from vcollect._backend.memory import address
from vcollect._tracing import ORDINARY_TYPES

CAPACITY = 4096
ALIGNMENT = 32
"""A plan depends on an address only modulo this many bytes."""
_BEYOND_ANY_OFFSET = 1 << 44
"""A tensor whose address is above this has memory. Without any, its address is its bare offset."""
_PATIENCE = 16
_UNKNOWN = object()
_TensorGuards = getattr(torch._C._dynamo.guards, "TensorGuards", None)

Plan = TypeVar("Plan")

_plans: OrderedDict[Hashable, Any] = OrderedDict()
find = _plans.get
forget = _plans.clear


def key_of(options: tuple[object, ...], tensors: Sequence[Any], ordinary: bool = False) -> Hashable:
    """All that a plan for these tensors may depend on. Any of them may be None.

    There is no key if a kernel cannot read one as it is, or if they have to be `ordinary` and one is not.
    """
    key: list[object] = [options, switches()]
    for x in tensors:
        if x is None:
            key.append(None)
            continue
        if ordinary and type(x) not in ORDINARY_TYPES:
            return None
        if (pointer := address(x)) is None:
            return None
        key += (
            x.shape,
            x.stride(),
            x.dtype,
            x.device,
            x.requires_grad,
            x.is_inference(),
            pointer % ALIGNMENT,
        )
    return tuple(key)


class Guard:
    """Tells whether tensors are like those that it was made from, in all that `key_of` notes of a tensor.

    Torch compares their types, dtypes, devices, sizes, strides and flags in one call, which takes a third of
    the time of a key. It may refuse tensors that are alike, such as empty ones, or any once autocast has been
    switched. The caller then makes the key.
    """

    def __init__(self, tensors: Sequence[Any]) -> None:
        """Any but the first may be None."""
        present = {index: x for index, x in enumerate(tensors) if x is not None}
        self._alignments = [(index, x.data_ptr() % ALIGNMENT) for index, x in present.items()]
        # Torch refuses one tensor that is given twice.
        first = {id(x): index for index, x in reversed(present.items())}
        self._repeats = [(index, first[id(x)]) for index, x in present.items() if first[id(x)] != index]
        self._distinct = operator.itemgetter(*first.values() if len(first) > 1 else [slice(1)])
        self._check: Callable[..., bool] = lambda *_: False  # torch's class is private, and may go
        if _TensorGuards is not None:
            distinct = self._distinct(tensors)
            self._check = _TensorGuards(*distinct, dynamic_dims_sizes=None, dynamic_dims_strides=None).check
        self._misses = 0

    def addresses(self, tensors: Sequence[Any]) -> list[int] | None:
        """Those of the tensors, if they are alike. A None has to be where it was, and is left out."""
        if not self._check(*self._distinct(tensors)):
            return None
        for index, first in self._repeats:
            if tensors[index] is not tensors[first]:
                return None
        found = []
        for index, alignment in self._alignments:
            pointer = tensors[index].data_ptr()
            if pointer % ALIGNMENT != alignment or (
                pointer < _BEYOND_ANY_OFFSET and not address(tensors[index])
            ):
                return None
            found.append(pointer)
        self._misses = 0
        return found

    def is_due_for_renewal(self) -> bool:
        """For after a refusal. A new guard costs more than a key, so it takes many refusals in a row."""
        self._misses = (self._misses + 1) % _PATIENCE
        return self._misses == 0


def for_tensor(make: Callable[..., Plan], x: torch.Tensor, options: tuple[Hashable, ...]) -> Plan | None:
    """`make(x, *options)`, or what that returned for a like tensor. None if a kernel cannot read x."""
    return find_or_make(key_of((make, options), (x,)), lambda: make(x, *options))


def find_or_make(key: Hashable, make: Callable[[], Plan]) -> Plan | None:
    """The plan that is kept for a `key_of`, which may be None, or else a new one. With no key, None."""
    if key is None:
        return None
    plan = find(key, _UNKNOWN)
    return make_and_keep(key, make) if plan is _UNKNOWN else plan


def make_and_keep(key: Hashable, make: Callable[[], Plan]) -> Plan:
    """Makes a plan, and keeps it unless its making warns, so that each place with such a call is warned."""
    warnings_before = _warnings.calls()
    plan = make()
    if _warnings.calls() == warnings_before:
        keep(key, plan)
    return plan


def keep(key: Hashable, plan: object) -> None:
    """Keeps a plan, in place of the oldest if need be."""
    _plans[key] = plan
    if len(_plans) > CAPACITY:
        _plans.popitem(last=False)
