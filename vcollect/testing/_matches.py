"""`assert_matches_single_device`: compares the sharded function with the reference on every split."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect._warnings import ToleranceWarning, warn_once
from vcollect.testing import _arguments, _causes, _vacuous
from vcollect.testing._comparison import Comparison
from vcollect.testing._second_look import SecondLook
from vcollect.testing._splits import Split, splits
from vcollect.testing._trial import Outcome, Task, Trial, is_float

__tracebackhide__ = True  # pytest then shows a failure at the caller's line


def assert_matches_single_device(
    sharded_fn: Callable[..., Any],
    reference_fn: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    dims: Sequence[int | None],
    out_dim: int | Sequence[int | None] | None = None,
    world_sizes: Sequence[int] = (1, 2, 3, 4),
    rtol: float | None = None,
    atol: float | None = None,
    allow_overwrite: bool = False,
) -> None:
    """Check that ``sharded_fn(*shards)`` on virtual ranks has the values and gradients of one device.

    The inputs are split evenly (as by `shard_range`), unevenly, and with an empty shard. Gradients are
    taken under a random upstream gradient, for the inputs that require one or, if none does, for every
    floating-point input. Under ``torch.no_grad()`` only values are compared.

    Unless ``rtol`` is given, code with 16-bit inputs also runs on the same values in fp32, and the small
    elements of a gradient are also compared with their own size.

    Args:
        sharded_fn: The program of one rank. It gets its own copies of the shards, in their dtypes, and
            returns a tensor or a tuple of tensors. To learn where its shard starts, it can take
            ``torch.arange(size)`` as one more split input.
        reference_fn: The same computation on the whole inputs. Floating-point ones arrive in float64.
        inputs: The whole inputs, which are not modified. Each call gets a deep copy of the non-tensors.
        dims: For each input, the dimension to split, or None if every rank gets all of it. Every rank
            has to end up with the whole gradient of such an input.
        out_dim: The dimension along which the result stays split, or None if every rank has all of it.
            For a tuple of results, one for all or one for each.
        world_sizes: The numbers of ranks to try.
        rtol: By default it suits the narrowest dtype among the inputs and the result.
        atol: By default ``rtol`` times the largest element of the reference. Pass it for a sum that
            cancels, whose error is in proportion to its terms.
        allow_overwrite: Lets ``sharded_fn`` use its inputs as scratch space. Otherwise it may change only
            those that it returns, and those that ``reference_fn`` changes.

    Raises:
        AssertionError: With the split, the rank, the worst element and, if one fits, the likely cause.
            Also if the reference leaves nothing to compare, as when it is all NaN.

    Warns:
        ToleranceWarning: The code passed, but the default tolerance is too wide to tell it from wrong code.

    Example:
        >>> assert_matches_single_device(
        ...     lambda x: vc.logsumexp(x, 1, group=dist.group.WORLD),
        ...     lambda x: x.logsumexp(1),
        ...     [torch.randn(4, 12)],
        ...     dims=[1],
        ... )
    """
    functions = {"sharded_fn": sharded_fn, "reference_fn": reference_fn}
    dims = _arguments.check(functions, inputs, dims, world_sizes, rtol, atol)
    grad_mode = torch.is_grad_enabled()
    floats = [i for i, x in enumerate(inputs) if is_float(x)]
    wanted = ([i for i in floats if inputs[i].requires_grad] or floats) if grad_mode else []
    task = Task(sharded_fn, reference_fn, out_dim, atol, grad_mode, [inputs[i].dtype for i in floats], wanted)
    trial = Trial(task, inputs)
    second_look = SecondLook(trial) if rtol is None else None

    for ranks in world_sizes:
        for split in splits(inputs, dims, ranks):
            outcomes = _run(trial, split)
            found = _check_values(trial, split, outcomes, rtol)
            if wanted and any(any(each.differentiable) for each in (trial.reference, *outcomes)):
                outcomes = _run(trial, split, outcomes)
                found += _check_gradients(trial, split, outcomes, rtol)
            if not allow_overwrite:
                _check_inputs(trial, split, outcomes)
            if second_look and (fault := second_look.fault(split, outcomes, found)):
                _causes.fail(split, fault)

    if fault := _vacuous.fault(trial):
        raise AssertionError(f"nothing to compare: {fault}")
    if second_look and (warning := second_look.warning()):
        warn_once(warning, ToleranceWarning)


def _run(trial: Trial, split: Split, earlier: Sequence[Outcome] | None = None) -> list[Outcome]:
    try:
        return trial.run(split, earlier)
    except Exception as error:
        _causes.fail(split, f"{type(error).__name__}: {error}", _causes.of_error(error, split), error)


def _check_values(
    trial: Trial, split: Split, outcomes: list[Outcome], rtol: float | None
) -> list[Comparison]:
    expected = len(trial.reference.results)
    for rank, outcome in enumerate(outcomes):
        if len(outcome.results) != expected:
            _causes.fail(
                split, f"rank {rank} has {len(outcome.results)} results, and the reference {expected}"
            )
    found = trial.values(outcomes, rtol)
    for i, each in enumerate(found):
        if fault := each.shape_fault():
            _causes.fail(split, fault)
        if fault := each.element_fault():
            _causes.fail(split, fault, _causes.of_elements(each, split, trial, i))
    return found


def _check_gradients(
    trial: Trial, split: Split, outcomes: list[Outcome], rtol: float | None
) -> list[Comparison]:
    found = trial.gradients(split, outcomes, rtol)
    missing = _causes.of_missing_reference_gradient(trial, outcomes)
    for i, each in enumerate(found):
        if not trial.reference_has_gradient and any(part.any() for part in each.parts):
            _causes.fail(split, f"nothing to compare {each.name} with: reference_fn gives none", missing)
        if fault := each.element_fault():
            _causes.fail(split, fault, missing or _causes.of_elements(each, split, trial, i))
    return found


def _check_inputs(trial: Trial, split: Split, outcomes: list[Outcome]) -> None:
    for rank, outcome in enumerate(outcomes):
        if overwritten := outcome.overwritten - trial.reference_changes:
            _causes.fail(
                split,
                f"rank {rank} overwrites input {min(overwritten)}, and reference_fn does not. "
                "Work on a clone of it or, if this is intended, pass allow_overwrite=True",
            )
