"""The state of NumPy's global generator, read without ``get_state``, which takes 60 us of a hand-over."""

from __future__ import annotations

import ctypes
import functools
from typing import Any

import numpy
from numpy import random

from ._slot import Slot

# The Mersenne Twister's 624 words, and then its position among them.
_TWISTER_BYTES = 625 * 4


def numpy_slot() -> Slot:
    return _slot_for(random.get_bit_generator() if hasattr(random, "get_bit_generator") else None)  # 1.24 on


@functools.lru_cache(1)  # or each run would check the layout again
def _slot_for(generator: Any) -> Slot:
    if type(generator) is random.MT19937:
        twister = _Twister(generator)
        if twister.layout_is_known():
            return Slot(twister.read, twister.write, comparable=True)
    return Slot(lambda: random.get_state(legacy=False), random.set_state)


class _Twister:
    """The default generator. Its state is its memory, and the spare one of the normals that come in pairs."""

    def __init__(self, generator: Any) -> None:
        self._generator = generator  # keeps the memory alive
        self._address = generator.ctypes.state_address

    def layout_is_known(self) -> bool:
        state = self._generator.state["state"]
        return self._memory() == numpy.array([*state["key"], state["pos"]], numpy.uint32).tobytes()

    def read(self) -> tuple[bytes, float | None]:
        memory, normal = self._memory(), random.standard_normal()
        if self._memory() == memory:  # so that was the spare
            self.write((memory, normal))
            return memory, normal
        random.standard_normal()  # uses up the spare that the first draw left
        ctypes.memmove(self._address, memory, _TWISTER_BYTES)
        return memory, None

    def write(self, state: tuple[bytes, float | None]) -> None:
        memory, spare = state
        *key, position = memoryview(memory).cast("I").tolist()
        set_state: Any = random.set_state
        set_state(("MT19937", key, position, int(spare is not None), spare or 0.0))

    def _memory(self) -> bytes:
        return ctypes.string_at(self._address, _TWISTER_BYTES)
