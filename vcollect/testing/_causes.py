"""Guesses which of the usual sharding bugs is behind a failure."""

from collections.abc import Sequence
from typing import NoReturn

import torch
from torch import Tensor

from vcollect import virtual
from vcollect.testing._comparison import Comparison
from vcollect.testing._splits import Split
from vcollect.testing._trial import Outcome, Trial

__tracebackhide__ = True

CUT_GRAPH = "no gradient arrives: the graph is cut, by detach or by a collective that autograd does not see"


def fail(split: Split, fault: str, cause: str | None = None, error: Exception | None = None) -> NoReturn:
    raise AssertionError(f"{split}: {explained(fault, cause)}") from error


def explained(fault: str, cause: str | None) -> str:
    return f"{fault}\n  likely cause: {cause}" if cause else fault


def of_error(error: Exception, split: Split) -> str | None:
    if isinstance(error, virtual.Deadlock | virtual.CollectiveMismatch):
        if split.has_empty:
            return "a rank skips a collective, or changes it, when its shard is empty"
        return "a rank skips a collective, or gives it a tensor whose size depends on the shard"
    return "the code does not allow for an empty shard" if split.has_empty else None


def of_elements(found: Comparison, split: Split, trial: Trial, index: int) -> str | None:
    """If `found` compares a result, `index` says which."""
    return _of_gradient(found, split) if found.is_gradient else _of_value(found, split, trial, index)


def of_missing_reference_gradient(trial: Trial, outcomes: Sequence[Outcome]) -> str | None:
    for i, differentiable in enumerate(trial.reference.differentiable):
        if not differentiable and any(outcome.differentiable[i] for outcome in outcomes):
            return (
                f"result {i} of reference_fn has no gradient, and that of sharded_fn has. Write the "
                "reference in differentiable torch operations, or detach that result in both"
            )
    return None


def _of_value(found: Comparison, split: Split, trial: Trial, index: int) -> str | None:
    if cause := of_not_finite(found, split):
        return cause
    if split.ranks == 1:
        return "not the sharding, since one rank holds everything: the formula or the tolerance"
    accepts, first = found.tolerance.accepts, found.parts[0]
    if (own := trial.alone(split, index)) is not None:
        if all(map(accepts, found.parts, own)):
            return "a skipped collective: each rank has the result of its own shard alone"
        if found.dim is None and _is_mean(found, own) and not is_scaled(found, 1 / split.ranks):
            return "a mean of means: the result averages each shard's own. Add up sums and counts instead"
    if cause := _factor(found, split, "result", "a sum where a mean belongs", "it is divided once too often"):
        return cause
    if found.dim is None and not all(accepts(part, first.to(found.whole.dtype)) for part in found.parts):
        return "a skipped collective: the ranks disagree on a result that they should share"
    if split.kind != "evenly":
        return "the even split passes, so the code assumes its sizes, in a mean or in where a shard starts"
    return None


def _of_gradient(found: Comparison, split: Split) -> str | None:
    if not any(part.any() for part in found.parts):
        return CUT_GRAPH
    if cause := of_not_finite(found, split):
        return cause
    if found.dim is None and found.tolerance.accepts(
        torch.stack([*found.parts]).double().sum(0), found.whole
    ):
        return "each rank has only its own part of a replicated input's gradient: sum it with vc.replicate"
    too_large = "backward sums an upstream gradient that is already the same on every rank"
    if cause := _factor(found, split, "gradient", too_large, "backward averages what it should not"):
        return cause
    if split.ranks > 1:
        return (
            "the values match, so look at backward. A shared value that feeds local work needs vc.replicate"
        )
    return None


def of_not_finite(found: Comparison, split: Split) -> str | None:
    if not any((expected.isfinite() & ~actual.isfinite()).any() for actual, expected in found.pairs()):
        return None
    if split.has_empty:
        return "an empty shard gives NaN or infinity, as its mean (0/0) or its maximum (-inf) does"
    return "a missing max shift, so that exp overflows or underflows; or else 0/0 or inf - inf"


def _is_mean(found: Comparison, own: list[Tensor]) -> bool:
    if any(x.shape != found.whole.shape for x in own):
        return False
    mean = torch.stack(own).double().mean(0)
    return all(found.tolerance.accepts(part, mean) for part in found.parts)


def is_scaled(found: Comparison, factor: float) -> bool:
    return all(found.tolerance.accepts(part.double() / factor, expected) for part, expected in found.pairs())


def _factor(found: Comparison, split: Split, what: str, too_large: str, too_small: str) -> str | None:
    if is_scaled(found, split.ranks):
        return f"the {what} is {split.ranks}× the reference: the world size. Perhaps {too_large}"
    if is_scaled(found, 1 / split.ranks):
        return f"the {what} is 1/{split.ranks} of the reference: one over the world size. Perhaps {too_small}"
    return None
