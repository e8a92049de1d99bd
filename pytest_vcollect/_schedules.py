"""``--rank-schedules`` and ``--rank-schedule``: marked tests under seeded orders of their virtual ranks."""

from typing import Any

import pytest

_SEED = "_vcollect_schedule"


def check_options(config: pytest.Config) -> None:
    count, seed = config.option.rank_schedules, config.option.rank_schedule
    if count is not None and count < 1:
        raise pytest.UsageError(f"--rank-schedules is {count}, expected at least 1")
    if seed is not None and seed < 0:
        raise pytest.UsageError(f"--rank-schedule is {seed}, expected a seed of at least 0")
    if count is not None and seed is not None:
        raise pytest.UsageError("give --rank-schedules or --rank-schedule, not both")
    if _seeds(config) and config.option.real_ranks:
        raise pytest.UsageError("schedules are for virtual ranks, so they do not work with --real-ranks")


def parametrize(metafunc: pytest.Metafunc) -> None:
    """Make a test for each seed, so that one order cannot leave files or state behind for the next."""
    if (seeds := _seeds(metafunc.config)) and metafunc.definition.get_closest_marker("ranks"):
        metafunc.fixturenames.append(_SEED)
        metafunc.parametrize(_SEED, seeds, ids=[f"schedule{seed}" for seed in seeds])


def options_of(item: pytest.Item) -> dict[str, Any]:
    """For ``run``. A test that got its mark too late to be multiplied runs under the first seed."""
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    seeds = _seeds(item.config)
    return {"schedule": parameters.get(_SEED, seeds[0])} if seeds else {}


def _seeds(config: pytest.Config) -> list[int]:
    seed = config.option.rank_schedule
    return list(range(config.option.rank_schedules or 0)) if seed is None else [seed]
