"""Words the warning for a pass that proves little, where no finer comparison was possible."""

import math
from collections.abc import Sequence

import torch

from vcollect.testing._comparison import ZERO, Comparison, is_narrow, largest_finite, smallest_step
from vcollect.testing._splits import Split
from vcollect.testing._trial import Trial, is_float

_TOO_WIDE = "the default tolerance is too wide to tell right code from wrong"
_OR_RTOL = "or pass the rtol that you accept"

# In fp32, a tolerance this large comes from a large offset. It nears log(2), the error of a logsumexp that
# misses half of its terms.
_LARGE = 0.1


class Doubts:
    """Collects the comparisons of one precision, split by split."""

    def __init__(self, trial: Trial) -> None:
        self._trial = trial
        self._message: str | None = None
        # The mildest split over several ranks, with the comparisons of its results.
        self._mildest: tuple[Split, Sequence[Comparison]] | None = None
        self._worst_errors = [0.0] * len(trial.reference.results)

    def add(self, split: Split, found: Sequence[Comparison]) -> None:
        values = found[: len(self._worst_errors)]
        if split.ranks > 1 and (self._mildest is None or split.ranks < self._mildest[0].ranks):
            self._mildest = split, values
        for i, each in enumerate(values):
            self._worst_errors[i] = max(self._worst_errors[i], largest_finite(each.errors()))
            self._message = self._message or self._narrowed(each, i)
        for each in found[len(values) :]:
            self._message = self._message or self._small_elements(each)

    def message(self) -> str | None:
        if self._message is None and self._mildest is not None:
            split, values = self._mildest
            for i, each in enumerate(values):
                self._message = self._message or self._hidden_by_offset(each, split, i)
        return self._message

    def _narrowed(self, found: Comparison, index: int) -> str | None:
        """A 16-bit result of wider inputs, which gets the tolerance of 16 bits."""
        dtypes, dtype = self._trial.task.dtypes, found.parts[0].dtype
        others = (*dtypes, self._trial.reference.results[index].dtype)
        if (
            not (dtypes and is_narrow(dtype))
            or any(map(is_narrow, others))
            or not largest_finite(found.errors())
        ):
            return None
        return (
            f"{_TOO_WIDE}: {found.name} is {dtype}, narrower than any input, so it was only compared with "
            f"rtol={found.tolerance.rtol:.3g}. Return it unrounded, cast the reference's too, {_OR_RTOL}"
        )

    def _small_elements(self, found: Comparison) -> str | None:
        """Most of a 16-bit gradient is wrong, and `atol` hides that."""
        dtype = found.parts[0].dtype
        if not is_narrow(dtype) or self._trial.task.atol is not None:
            return None
        fault = found.small_elements_fault(4 * found.tolerance.rtol, 2 * smallest_step(dtype))
        return fault and f"{_TOO_WIDE}: {fault}. Let the code compute in fp32 when given fp32, {_OR_RTOL}"

    def _hidden_by_offset(self, found: Comparison, split: Split, index: int) -> str | None:
        """Ranks that never talk would pass too, and the code's own error does not show that it is better."""
        tolerance, error = found.tolerance, self._worst_errors[index]
        if not (error and is_float(found.whole) and is_float(found.parts[0])):
            return None
        size = largest_finite([found.whole])
        # The inputs' types count only in the run that had them, and not in the one in fp32.
        dtypes = [found.parts[0].dtype, *(self._trial.task.dtypes if tolerance.rtol > 1e-3 else [])]
        if size < ZERO or not (any(map(is_narrow, dtypes)) or tolerance.rtol * size > _LARGE):
            return None
        alone, expected = self._trial.alone(split, index), [whole for _, whole in found.pairs()]
        if alone is None or not all(map(tolerance.accepts, alone, expected)):
            return None
        gap = largest_finite([a - b for a, b in zip(alone, expected, strict=True)])
        step = max(torch.finfo(dtype).eps for dtype in dtypes) * 2 ** math.floor(math.log2(size))
        if gap <= 1e-9 * size or error <= min(gap / 2, 2 * step):
            return None
        return (
            f"{_TOO_WIDE}: {found.name} is off by up to {error:.3g} in {size:.3g}, and with "
            f"rtol={tolerance.rtol:.3g} and atol={tolerance.atol:.3g} ranks that skip their collectives "
            f"would pass too. Try inputs with a smaller offset or shards that differ more, {_OR_RTOL}"
        )
