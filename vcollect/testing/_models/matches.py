"""`assert_model_matches_single_device`: compares the parallel model with the plain one at each world size."""

import contextlib
import copy
import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from vcollect._warnings import ToleranceWarning, warn_once
from vcollect.testing import _arguments, _causes, _rounding
from vcollect.testing._comparison import is_narrow
from vcollect.testing._models import guards, report, shards
from vcollect.testing._models.step import Job, Step
from vcollect.testing._models.verdict import Noise, Verdict
from vcollect.testing._splits import Split, splits
from vcollect.testing._trial import is_float, own_copies

__tracebackhide__ = True  # pytest then shows a failure at the caller's line

# Rounding in fp32 stays far below this share of the largest gradient, unless the model amplifies it.
_WIDE_MARGIN = 1e-3


def assert_model_matches_single_device(
    model: nn.Module,
    parallelize: Callable[[Any], nn.Module],
    loss_fn: Callable[..., Tensor],
    inputs: Sequence[Any],
    *,
    dims: Sequence[int | None],
    world_sizes: Sequence[int] = (2, 4),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check that a parallel model on virtual ranks has the loss and the gradients of the plain model.

    Each rank calls ``loss_fn(parallelize(a copy of model), *shards)`` and then backward. The plain model does
    the same on the whole inputs, in a world of one rank. Under ``torch.no_grad()`` only the loss is compared.
    Unless ``rtol`` is given, a 16-bit model is also compared in fp32.

    Args:
        model: The plain model, which is not modified.
        parallelize: Returns the parallel form of its argument, which it may change. It may wrap and replace
            modules, and slice, fuse or pad their parameters.
        loss_fn: Returns the whole loss on every rank, or losses whose mean or sum over the ranks is that. It
            may call backward itself, and then returns the loss detached.
        inputs: The whole inputs, which are not modified. Their gradients are not compared.
        dims: For each input, the dimension to split evenly over all ranks (as by `shard_range`), or None if
            every rank gets all of it. On a 2-D mesh, pass None and take the rank's rows in ``loss_fn``.
        world_sizes: The numbers of ranks to try.
        rtol: By default it suits the narrowest dtype that the models compute in.
        atol: By default ``rtol`` times the largest element of the plain model's tensor or, if that is more, a
            few times the noise of the plain model's own rounding.

    Raises:
        AssertionError: With the first module that differs, forward or backward, and the likely cause if one
            fits. Also if something cannot be compared, such as dropout or a parameter that no rank holds.

    Warns:
        ToleranceWarning: The model passed, but only at a tolerance that could hide an error.

    Example:
        >>> assert_model_matches_single_device(
        ...     nn.Linear(4, 2),
        ...     nn.parallel.DistributedDataParallel,
        ...     lambda model, x, y: F.mse_loss(model(x), y),
        ...     [torch.randn(8, 4), torch.randn(8, 2)],
        ...     dims=[0, 0],
        ... )
    """
    guards.check_model(model)
    dims = _arguments.check(
        {"parallelize": parallelize, "loss_fn": loss_fn}, inputs, dims, world_sizes, rtol, atol
    )
    own_copies(inputs, [])  # raises for an input that cannot be copied
    job = Job(model, parallelize, loss_fn, inputs, torch.is_grad_enabled())
    plain = job.run_plain()
    if fault := guards.vacuous(plain, job.grad_mode):
        raise AssertionError(f"nothing to compare: {fault}")

    doubt = None
    for ranks in world_sizes:
        # Only the even split: on any other, the mean that DDP and FSDP take is not that of the whole batch.
        split = splits(inputs, dims, ranks)[0]
        try:
            verdict, gap = _judge(job, plain, split, rtol, atol)
        except Exception as error:
            _causes.fail(split, f"{type(error).__name__}: {error}", _causes.of_error(error, split), error)
        # First in fp32, which tells better where an error begins.
        finest = _in_fp32(job, split, atol) if rtol is None and any(map(is_narrow, job.dtypes)) else None
        if not verdict.passes():
            _causes.fail(split, report.describe(job, split, verdict))
        if gap:
            _causes.fail(split, f"cannot compare: {gap}")
        doubt = doubt or _doubt(finest or verdict)
    if doubt and rtol is None:
        warn_once(f"{doubt}. Pass the rtol that you accept", ToleranceWarning)


def _judge(
    job: Job, plain: Step, split: Split, rtol: float | None, atol: float | None
) -> tuple[Verdict, str | None]:
    """The verdict on one split, and what it could not compare."""
    steps = job.run_parallel(split)
    placement = shards.place(job, plain, steps)
    verdict = Verdict(plain, steps, placement.shards, _coarsest([*job.dtypes, plain.loss.dtype]), rtol, atol)
    if not verdict.passes():
        # Rounding may explain it. Autocast and FSDP2's mixed precision round to dtypes that the model lacks.
        watcher = _rounding.NarrowWatcher()
        job.run_parallel(split, on_rank_0=watcher)
        dtype = _coarsest([verdict.dtype, *watcher.found])
        verdict = dataclasses.replace(verdict, dtype=dtype, noise=Noise.measure(job, plain, dtype))
    return verdict, placement.gap


def _in_fp32(job: Job, split: Split, atol: float | None) -> Verdict | None:
    """Fails if a 16-bit job differs on the same values in fp32. Returns None if it needs its 16 bits."""
    inputs = [
        wide.requires_grad_(x.requires_grad) if is_float(x) else wide
        for x, wide in zip(job.inputs, _rounding.widened(job.inputs), strict=True)
    ]
    job, verdict = dataclasses.replace(job, model=copy.deepcopy(job.model).float(), inputs=inputs), None
    with contextlib.suppress(Exception):  # nothing says that the code works in another dtype
        verdict, _ = _judge(job, job.run_plain(), split, None, atol)
    if verdict is None or is_narrow(verdict.dtype):
        return None
    if not verdict.passes():
        _causes.fail(
            split, f"{report.describe(job, split, verdict)}\n  note: these are the same values in fp32"
        )
    return verdict


def _doubt(verdict: Verdict) -> str | None:
    """Why a pass proves little, if it does."""
    if is_narrow(verdict.dtype):
        return (
            f"the model was only compared within the rounding of {verdict.dtype}, which can hide an error, "
            "since it does not run in fp32 alone. Compare it without mixed precision too"
        )
    if verdict.atol is None and verdict.widest_margin() > _WIDE_MARGIN:
        return (
            "the plain model is so sensitive to rounding that errors of up to "
            f"{verdict.widest_margin():.1%} of its largest gradient would pass. Compare it in float64 too"
        )
    return None


def _coarsest(dtypes: Iterable[torch.dtype]) -> torch.dtype:
    return max(dtypes, key=lambda dtype: torch.finfo(dtype).eps)
