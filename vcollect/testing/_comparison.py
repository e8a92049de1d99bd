"""Compares what the ranks hold of one result or gradient with the reference."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

_RTOL = {torch.float64: 1e-9, torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

# Larger elements are taken for masks, such as -1e9, which must not loosen the check of the others.
_MASK = 1e4

# A smaller reference is taken for 0 but for float64's rounding, and so gives no scale.
ZERO = 1e-12

# Of fewer elements than this, most can be wrong by chance.
_MANY = 32


@dataclasses.dataclass(frozen=True)
class Tolerance:
    rtol: float
    atol: float
    # Where the reference has no gradient, as for a row of all -inf, any answer is as good as its NaN.
    nan_is_free: bool

    @classmethod
    def of(
        cls,
        whole: Tensor,
        dtypes: Sequence[torch.dtype],
        gradient: bool,
        rtol: float | None,
        atol: float | None,
    ) -> "Tolerance":
        """Fill in the defaults, for a reference `whole` of something that went through `dtypes`."""
        if not whole.is_floating_point():
            return cls(0, 0, False)
        floats = [dtype for dtype in (*dtypes, whole.dtype) if dtype.is_floating_point]
        if rtol is None:
            rtol = max(map(default_rtol, floats))
        if atol is None:
            # In proportion to the tensor: under a fixed atol, the small gradient of a mean would always pass.
            scale = _scale(whole)
            floor = min(rtol, 1e-5)  # for a sum that cancels
            if scale >= ZERO:
                # Far below the reference, or any small value would pass. But fp16 has no finer steps.
                step = max(map(smallest_step, floats))
                floor = 0.0 if gradient else min(floor, max(1e-2 * scale, 2 * step))
            atol = max(rtol * scale, floor)
        return cls(rtol, atol, gradient)

    def excess(self, actual: Tensor, expected: Tensor) -> Tensor:
        """By how much each element is out of tolerance: 0 if it is not, inf for a wrong NaN or infinity."""
        if not (actual.is_floating_point() or expected.is_floating_point()):
            return (actual != expected).double()  # float64 cannot tell large integers apart
        same = actual.double() == expected
        if actual.is_floating_point():
            same |= actual.isinf() & (actual == expected.to(actual.dtype))  # too large for the dtype
        same |= expected.isnan() & (actual.isnan() | self.nan_is_free)
        excess = (actual.double() - expected).abs() - (self.atol + self.rtol * expected.abs())
        return excess.nan_to_num(math.inf, math.inf).clamp(min=0).masked_fill(same, 0)

    def accepts(self, actual: Tensor, expected: Tensor) -> bool:
        return actual.shape == expected.shape and not self.excess(actual, expected).any()


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Each rank's part of `whole`: all of it if `dim` is None, and otherwise the slices in rank order."""

    name: str
    parts: Sequence[Tensor]
    whole: Tensor
    dim: int | None
    tolerance: Tolerance

    @property
    def is_gradient(self) -> bool:
        return self.tolerance.nan_is_free

    @property
    def scale(self) -> float:
        return _scale(self.whole)

    def errors(self) -> list[Tensor]:
        """Each rank's part less what it should be, with 0 where either is not finite."""
        return [
            (actual.double() - expected.double()).nan_to_num(0, 0, 0) for actual, expected in self.pairs()
        ]

    def pairs(self) -> list[tuple[Tensor, Tensor]]:
        """Each rank's part beside what it should be."""
        return list(zip(self.parts, slices_like(self.whole, self.parts, self.dim), strict=True))

    def shape_fault(self) -> str | None:
        def rest(x: Tensor) -> list[int]:
            return [-1 if axis == self.dim else size for axis, size in enumerate(x.shape)]

        if all(rest(part) == rest(self.whole) for part in self.parts) and (
            self.dim is None or sum(part.shape[self.dim] for part in self.parts) == self.whole.shape[self.dim]
        ):
            return None
        shapes = ", ".join(str(list(part.shape)) for part in self.parts)
        advice = (
            "pass out_dim if it stays split" if self.dim is None else f"they do not join along {self.dim}"
        )
        return f"{self.name} has the shapes {shapes}, and the reference {list(self.whole.shape)}: {advice}"

    def element_fault(self) -> str | None:
        """Describes the worst element of any rank, if there is a wrong one."""
        pairs = self.pairs()
        excesses = [self.tolerance.excess(*pair) for pair in pairs]
        wrong = [rank for rank, excess in enumerate(excesses) if excess.any()]
        if not wrong:
            return None
        rank = max(wrong, key=lambda rank: excesses[rank].max().item())
        excess = excesses[rank]
        index = [int(i) for i in torch.unravel_index(excess.argmax(), excess.shape)]
        actual, expected = (
            format(x[tuple(index)].item(), ".9g" if x.is_floating_point() else "") for x in pairs[rank]
        )
        where = f" at {index}" if index else ""
        if self.dim is not None:
            index[self.dim] += sum(part.shape[self.dim] for part in self.parts[:rank])
            where += f" of its shard, {index} of the whole"
        return (
            f"{self.name} differs from the reference on rank{'s' * (len(wrong) > 1)} {str(wrong)[1:-1]}\n"
            f"  worst: rank {rank}{where}: {actual}, expected {expected}\n"
            f"  wrong there: {excess.count_nonzero()} of {excess.numel()} elements, "
            f"with rtol={self.tolerance.rtol:.3g} and atol={self.tolerance.atol:.3g}"
        )

    def small_elements_fault(self, rtol: float, floor: float) -> str | None:
        """Describes a gradient with most of a rank's elements off by `rtol` of their size, and by `floor`."""
        if not self.is_gradient or self.scale < ZERO:
            return None
        for rank, ((_, expected), error) in enumerate(zip(self.pairs(), self.errors(), strict=True)):
            wrong = error.abs() > (rtol * expected.abs()).clamp(min=floor)
            count = int((expected.isfinite() & (expected != 0) | wrong).sum())
            if count >= _MANY and 2 * wrong.sum() > count:
                return (
                    f"{self.name} differs from the reference in its small elements: on rank {rank}, "
                    f"{wrong.sum()} of {count} are off, typically by {error[wrong].abs().median():.3g} "
                    f"in {expected[wrong].abs().median():.3g}, which atol={self.tolerance.atol:.3g} hides"
                )
        return None


def default_rtol(dtype: torch.dtype) -> float:
    return _RTOL.get(dtype, 2 * torch.finfo(dtype).eps)


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


def smallest_step(dtype: torch.dtype) -> float:
    return torch.finfo(dtype).smallest_normal * torch.finfo(dtype).eps


def largest_finite(tensors: Sequence[Tensor]) -> float:
    """The size of the largest finite element, or 0 if there is none."""
    return max((x.nan_to_num(0, 0, 0).abs().max().item() for x in tensors if x.numel()), default=0.0)


def _scale(whole: Tensor) -> float:
    """The size of the largest element that is not a mask."""
    sizes = whole.double().abs()
    return sizes.where(sizes < _MASK, 0).max().item() if sizes.numel() else 0.0


def slices_like(whole: Tensor, parts: Sequence[Tensor], dim: int | None) -> Sequence[Tensor]:
    return [whole] * len(parts) if dim is None else whole.split([part.shape[dim] for part in parts], dim)
