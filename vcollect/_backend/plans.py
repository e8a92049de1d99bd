"""Remembers plans, so that a repeated call only fills in addresses and values, and launches.

Checking a call's arguments and planning its kernels take several times as long as a launch. Both depend only
on the options and on what `key_of` notes of the tensors, and never on their values.
"""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

from vcollect import _warnings
from vcollect._backend.environment import switches
from vcollect._backend.memory import address
from vcollect._tracing import ORDINARY_TYPES

CAPACITY = 4096
ALIGNMENT = 32
"""A plan depends on an address only modulo this many bytes."""
_BEYOND_ANY_OFFSET = 1 << 44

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
        pointer = x.data_ptr()
        # The first three settle the usual case, in half the time.
        if (pointer < _BEYOND_ANY_OFFSET or pointer % 8 or x.is_neg()) and address(x) is None:
            return None
        key += (x.shape, x.stride(), x.dtype, x.device, x.requires_grad, pointer % ALIGNMENT)
    return tuple(key)


def remember(key: Hashable, make: Callable[[], Plan]) -> Plan:
    """Makes a plan, and keeps it in place of the oldest.

    One whose making warns is not kept, so that each place in the program that makes such a call is warned.
    """
    warnings_before = _warnings.calls()
    plan = make()
    if _warnings.calls() == warnings_before:
        _plans[key] = plan
        if len(_plans) > CAPACITY:
            _plans.popitem(last=False)
    return plan
