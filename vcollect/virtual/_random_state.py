"""The state of Python's global generator, read without ``getstate``, which takes a tenth of a hand-over."""

from __future__ import annotations

import ctypes
import functools
import random
import struct
from typing import Any

from ._slot import Slot

# After the header of the object: the position among the Mersenne Twister's 624 words, and then those.
_LAYOUT = struct.Struct("625I")


@functools.cache  # or each run would check the layout again
def random_slot() -> Slot:
    generator: Any = vars(random)["_inst"]
    address = id(generator) + object.__basicsize__

    def read() -> tuple[bytes, float | None]:
        return ctypes.string_at(address, _LAYOUT.size), generator.gauss_next

    def write(state: tuple[bytes, float | None]) -> None:
        position, *words = _LAYOUT.unpack(state[0])
        generator.setstate((generator.VERSION, (*words, position), state[1]))

    *words, position = generator.getstate()[1]
    fits = type(generator).__basicsize__ >= object.__basicsize__ + _LAYOUT.size
    if fits and read()[0] == _LAYOUT.pack(position, *words):
        return Slot(read, write, comparable=True)
    return Slot(random.getstate, random.setstate)
