"""Looks for errors that hide inside the default tolerance, once a split has passed.

The tolerance of 16-bit code is wide, so that code runs again on the same values in fp32. And `atol` follows
the largest element, so the small elements of a gradient are also compared with their own size.
"""

import contextlib
import dataclasses
from collections.abc import Sequence

import torch

from vcollect.testing import _causes, _doubts, _rounding
from vcollect.testing._comparison import Comparison, is_narrow
from vcollect.testing._splits import Split
from vcollect.testing._trial import Outcome, Trial

# Ten times the tolerance of fp32, since code for 16 bits may take small liberties, such as an epsilon.
_WIDE_RTOL = 1e-4

# An error is not put down to rounding if it is this many times the rounding noise: in any one element, or
# in most of them.
_ONE_ELEMENT, _MOST_ELEMENTS = 8, 2

_IN_FP32 = "it passes in the inputs' own types, but not on the same values in fp32"
_OPT_OUT = "If this much error is intended, pass rtol"


class SecondLook:
    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._narrow = any(map(is_narrow, trial.task.dtypes))
        # None if the inputs are wide already, and from the moment that the code turns out to need 16 bits.
        self._wide: Trial | None = None
        if self._narrow:
            with contextlib.suppress(Exception):  # the reference may need a module in 16 bits
                self._wide = Trial(trial.task, _rounding.widened(trial.inputs))
        self._doubts = _doubts.Doubts(trial)
        self._doubts_in_fp32 = _doubts.Doubts(trial)

    def fault(self, split: Split, outcomes: Sequence[Outcome], found: Sequence[Comparison]) -> str | None:
        """`found` has the comparisons that passed, values first, and `outcomes` their run."""
        self._doubts.add(split, found)
        try:
            if not self._narrow and any(map(self._small_elements_fault, found)):
                return self._fault_in(self._trial, split, outcomes, found)
            if self._wide is not None:
                return self._fault_in_fp32(self._wide, split, outcomes, found)
        except Exception:  # nothing says that the code works on other inputs than the caller's
            self._wide = None
        return None

    def warning(self) -> str | None:
        """After the last split, why the pass proves little, if it does."""
        return (self._doubts if self._wide is None else self._doubts_in_fp32).message()

    def _fault_in_fp32(
        self, wide: Trial, split: Split, outcomes: Sequence[Outcome], narrow: Sequence[Comparison]
    ) -> str | None:
        found = wide.compare(split, outcomes, _WIDE_RTOL)[: len(narrow)]  # with no gradients if it had none
        self._doubts_in_fp32.add(split, found)
        if not any(each.element_fault() or self._small_elements_fault(each) for each in found):
            return None
        # Code that is made for 16 bits casts to them itself, or computes something else when given fp32.
        if any(map(_is_far_off, found, narrow)) or _rounding.rounds_to_16_bits(wide, split, outcomes):
            self._wide = None
            return None
        fault = self._fault_in(wide, split, outcomes, found)
        return fault and f"{fault}\n  note: {_IN_FP32}"

    def _fault_in(
        self, trial: Trial, split: Split, outcomes: Sequence[Outcome], found: Sequence[Comparison]
    ) -> str | None:
        """The first fault that rounding does not explain."""
        noises = _rounding.noise(trial, split, outcomes, found)
        for i, (each, noise) in enumerate(zip(found, noises, strict=True)):
            atol = max(each.tolerance.atol, _ONE_ELEMENT * noise)
            each = dataclasses.replace(each, tolerance=dataclasses.replace(each.tolerance, atol=atol))
            if fault := each.element_fault():
                return _causes.explained(f"{fault}. {_OPT_OUT}", _causes.of_elements(each, split, trial, i))
            if fault := self._small_elements_fault(each, noise):
                cause = "backward omits or adds a small term, such as that of label smoothing"
                return _causes.explained(f"{fault}. {_OPT_OUT}", cause)
        return None

    def _small_elements_fault(self, found: Comparison, noise: float = 0.0) -> str | None:
        if self._trial.task.atol is not None:
            return None
        floor = max(_MOST_ELEMENTS * noise, 2 * torch.finfo(torch.float32).eps * found.scale)
        return found.small_elements_fault(1e-2, floor)


def _is_far_off(wide: Comparison, narrow: Comparison) -> bool:
    """Whether the run in fp32 is well outside even the tolerance that the run in 16 bits met."""
    tolerance = narrow.tolerance
    doubled = dataclasses.replace(tolerance, rtol=2 * tolerance.rtol, atol=2 * tolerance.atol)
    return not all(doubled.accepts(*pair) for pair in wide.pairs())
