"""Follows the activations forward, and their gradients backward, to the first module that differs."""

import collections
import dataclasses
from collections.abc import Sequence

from torch import Tensor

from vcollect.testing._models.layouts import Match, group_sizes, match
from vcollect.testing._models.names import owner_of
from vcollect.testing._models.recording import Call, Event
from vcollect.testing._models.verdict import WrongGradient


@dataclasses.dataclass(frozen=True)
class Difference:
    """The comparison of one tensor at a module's boundary: of its values, or of its gradient."""

    event: Event  # of the plain model
    on_ranks: Sequence[Event]
    backward: bool
    parts: Sequence[Tensor]
    whole: Tensor
    match: Match

    @property
    def leaves_module(self) -> bool:
        """Whether the event's module made the tensor. Otherwise the code that calls the module did."""
        return self.event.is_output != self.backward

    @property
    def module(self) -> str | None:
        """The module that made the tensor, or None for `loss_fn`."""
        if self.leaves_module:
            return self.event.call.module
        return self.event.callers[-1].module if self.event.callers else None


class Search:
    def __init__(self, plain: Sequence[Event], ranks: Sequence[Sequence[Event]], rtol: float) -> None:
        self._rtol, self._ranks = rtol, len(ranks)
        # Calls pair up only for a module that every rank calls as often as the plain model does.
        expected, *counts = (collections.Counter(e.call.module for e in each) for each in (plain, *ranks))
        by_key = [{(event.call, event.is_output): event for event in events} for events in ranks]
        self._pairs = [
            (event, [events[event.call, event.is_output] for events in by_key])
            for event in plain
            if all(count[event.call.module] == expected[event.call.module] for count in counts)
        ]

    def forward(self, loss_differs: bool) -> Difference | None:
        compared = [found for pair in self._pairs if (found := self._compare(*pair, False, 1))]
        start, is_wrong = _first_difference(compared)
        return start if is_wrong or loss_differs else None

    def backward(self, wrong: Sequence[WrongGradient]) -> tuple[Difference | None, WrongGradient]:
        """The first wrong gradient of a parameter and, if the error began earlier, where it did."""
        places = [self._place_of(each.name) for each in wrong]
        # Of several in one place, the module that is defined last is usually the first in backward.
        place, index = max(zip(places, range(len(wrong)), strict=True))
        first = next(each for each in wrong if owner_of(each.name) == owner_of(wrong[index].name))
        before = self._pairs[place + 1 :][::-1]
        factor = self._gradient_factor(before)
        compared = [found for pair in before if (found := self._compare(*pair, True, factor))]
        return _first_difference(compared)[0], first

    def _place_of(self, parameter: str) -> int:
        """The event at which backward has finished this parameter's gradient, or -1 if none tells."""
        starts = {event.call: i for i, (event, _) in enumerate(self._pairs) if not event.is_output}
        module = owner_of(parameter)
        while module and Call(module, 0) not in starts:  # its parent uses its weights without calling it
            module = owner_of(module)
        return starts.get(Call(module, 0), -1)

    def _gradient_factor(self, pairs: Sequence[tuple[Event, list[Event]]]) -> int:
        """Where ranks average their gradients, those of the activations are larger by the number of ranks."""
        for pair in pairs:
            tried = [
                (self._compare(*pair, True, factor), factor) for factor in (1, *group_sizes(self._ranks))
            ]
            if matches := [(found.match, factor) for found, factor in tried if found]:
                return min(matches)[1]
        return 1

    def _compare(
        self, event: Event, on_ranks: Sequence[Event], backward: bool, factor: int
    ) -> Difference | None:
        """The worst of the event's tensors, or None if none can be compared."""
        found = []
        tensors = [each.gradients if backward else each.values for each in (event, *on_ranks)]
        for whole, *others in zip(*tensors, strict=False):
            parts = [part for part in others if part is not None]
            if whole is not None and len(parts) == len(others):
                whole = whole.double() * factor
                if (result := match(parts, whole, self._rtol)) is not None:
                    found.append(Difference(event, on_ranks, backward, parts, whole, result))
        return max(found, key=lambda each: each.match, default=None)


def _first_difference(compared: Sequence[Difference]) -> tuple[Difference | None, bool]:
    """The first wrong tensor, and whether there is one.

    A partial sum is right if the ranks add it up later. If it leads straight to the wrong tensor or to the
    end, they never do, and it is returned instead.
    """
    right = {found.event.call for found in compared if found.leaves_module and found.match is Match.SAME}
    start = None
    for found in compared:
        # A module with the right result may do anything inside, such as add its bias at another place.
        if right.isdisjoint(found.event.callers):
            start = None if found.match is Match.SAME else start or found
            if found.match is Match.WRONG:
                return start, True
    return start, False
