"""What a run simulates besides the program: another order of the ranks, lost ranks, and fake tensors."""

from __future__ import annotations

import contextlib
import numbers
import random
from collections.abc import Iterator, Mapping
from typing import Any

from ._faults import add_note


class Scenario:
    """The checked options ``schedule``, ``kill`` and ``fake`` of a run on ``world_size`` ranks."""

    def __init__(self, world_size: int, *, schedule: Any = None, kill: Any = None, fake: Any = False) -> None:
        if schedule is not None and _as_int("schedule", schedule) < 0:
            raise ValueError(f"schedule is {schedule}, expected a seed of at least 0")
        if kill is not None and not isinstance(kill, Mapping):
            raise TypeError(f"kill is of type {type(kill).__name__}, expected a mapping such as {{1: 3}}")
        if not isinstance(fake, bool):
            raise TypeError(f"fake is {fake!r}, expected True or False")
        self.fake = fake
        self.seed = None if schedule is None else int(schedule)
        self.draws = None if schedule is None else random.Random(self.seed)
        self.kill = {
            _as_int("a rank in kill", r): _as_int("a count in kill", n) for r, n in (kill or {}).items()
        }
        for rank, count in self.kill.items():
            if not 0 <= rank < world_size:
                raise ValueError(f"kill names rank {rank}, expected a rank from 0 to {world_size - 1}")
            if count < 1:
                raise ValueError(f"kill names collective {count} of rank {rank}, but they are counted from 1")

    @contextlib.contextmanager
    def naming_the_seed(self) -> Iterator[None]:
        """Tell how to repeat a run that fails."""
        try:
            yield
        except BaseException as error:
            if self.seed is not None:
                add_note(error, f"the ranks ran in the order of schedule={self.seed}")
            raise


def _as_int(what: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{what} is {value!r}, expected an int")
    return int(value)
