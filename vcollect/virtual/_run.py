"""`run`: checks its arguments, assembles a world of virtual ranks, and takes it down again."""

from __future__ import annotations

import contextlib
import contextvars
import copy
import functools
import numbers
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import torch.distributed as dist

from vcollect._warnings import VirtualRankWarning, warn_once

from . import _torch_internals, _trace
from ._endpoint import Endpoint
from ._fake import FakeRun
from ._group import VirtualGroup
from ._matching import Matcher
from ._nested_jobs import no_nested_jobs
from ._packages import PackageRule, isolation_for
from ._scenario import Scenario
from ._scheduler import Rank, Scheduler, current_rank
from ._slot import Slot
from ._state import RankStates
from ._store import cooperative_stores
from ._threads import PATIENCE, join_threads, owned_threads

T = TypeVar("T")

# A run takes over state of the whole process, so there is only one at a time.
_run_lock = threading.Lock()


def run(
    fn: Callable[..., T],
    world_size: int,
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    timeout: float | None = None,
    schedule: int | None = None,
    fake: bool = False,
    kill: Mapping[int, int] | None = None,
    isolate: Collection[str] = (),
    share: Collection[str] = (),
) -> list[T]:
    """Call ``fn(*args, **kwargs)`` on ``world_size`` virtual ranks, and return their results in rank order.

    Inside ``fn`` the default process group is initialised, as under ``torchrun``. Each rank has its own deep
    copy of the arguments, and starts from a copy of the caller's random generators, environment and context
    variables. Your globals and closures are shared, but each rank has its own state of the packages that
    depend on torch, such as Accelerate. Afterwards the caller's own state is back, whatever happened.

    Args:
        fn: The program of one rank.
        world_size: The number of ranks.
        args: Positional arguments of ``fn``, as a tuple or a list.
        kwargs: Keyword arguments of ``fn``.
        timeout: Seconds that the whole run may take. Mismatches and deadlocks are found without it; it is
            for a rank that loops forever, or blocks on something other than a collective or a store.
        schedule: A seed, which draws the order in which ranks start and resume, and the sender that a receive
            from any source takes. With None, ranks run in rank order.
        fake: Whether tensors have only shapes and dtypes, and no data.
        kill: ``{rank: n}`` ends that rank as it enters its n-th collective, counted from 1. Its result is
            None, and a rank that waits for it gets a ``RuntimeError`` in that call.
        isolate: Import names of further packages of which each rank has its own state.
        share: Import names of packages that all ranks share, although they depend on torch.

    Raises:
        CollectiveMismatch: The ranks of a group disagree on a collective.
        Deadlock: Ranks wait for a rank that has returned, or for each other.
        RuntimeError: ``fn`` uses the caller's import of a package whose state cannot be kept for each rank.
        TimeoutError: The run took longer than ``timeout``.
        BaseException: The first exception to leave ``fn``, with a note that names its rank.

    Example:
        >>> def total(x):
        ...     dist.all_reduce(x)
        ...     return x.item()
        >>> run(total, 3, args=(torch.ones(1),))
        [3.0, 3.0, 3.0]
    """
    _check_arguments(fn, world_size, args, kwargs, timeout)
    scenario = Scenario(world_size, schedule=schedule, kill=kill, fake=fake)
    rule = PackageRule(isolate, share)
    with exclusive():
        programs = [_bind(fn, args, kwargs or {}, scenario.fake) for _ in range(world_size)]
        packages = isolation_for(fn, (args, kwargs), world_size, rule)
        with packages.watching():
            return run_world(
                programs, None if timeout is None else float(timeout), scenario, [packages.slot()]
            )


def run_world(
    programs: Sequence[Callable[[], T]], timeout: float | None, scenario: Scenario, slots: Sequence[Slot] = ()
) -> list[T]:
    """Run each program as one rank, with its own value of ``slots``. It sets up its own groups."""
    _torch_internals.self_check()
    size = len(programs)
    matcher, store = Matcher(scenario.draws), dist.HashStore()
    results: list[Any] = [None] * size
    spared: dict[int, int] = {}
    fake = FakeRun() if scenario.fake else None
    over = threading.Event()
    context = contextvars.copy_context()
    thread_settings = _torch_internals.ThreadSettings.of_this_thread()

    def body(rank: Rank) -> None:
        endpoint = Endpoint(rank, matcher, scenario.kill.get(rank.index), fake=scenario.fake)
        identity = _torch_internals.Identity(
            rank.index,
            size,
            store,
            functools.partial(VirtualGroup, endpoint),
            is_forked=rank.is_forked,
            run_is_over=over.is_set,
        )
        with _torch_internals.rank_thread(identity, thread_settings), contextlib.closing(endpoint):
            result = context.copy().run(_simulate, programs[rank.index], fake)
            join_threads(PATIENCE)
            endpoint.drain()
            if rank.lost_at is None:  # or it has only caught the exception that unwinds it
                results[rank.index], spared[rank.index] = result, endpoint.collectives

    states = RankStates(size, slots)
    with (
        scenario.naming_the_seed(),
        _torch_internals.virtualized(),
        fake.surrounding() if fake else contextlib.nullcontext(),
        cooperative_stores(),
        owned_threads(),
        no_nested_jobs(),
        states.swapping(),
    ):
        try:
            Scheduler(size, body, states.install, scenario.draws).run(timeout, matcher.explain_stall)
        finally:
            over.set()
            matcher.clear()
    for rank in sorted(scenario.kill.keys() & spared.keys()):
        warn_once(
            f"rank {rank} was not killed: it made {spared[rank]} collectives, not {scenario.kill[rank]}",
            VirtualRankWarning,
        )
    return results


def _simulate(program: Callable[[], T], fake: FakeRun | None) -> T:
    with fake.on_rank() if fake else contextlib.nullcontext(), _trace.counting_memory():
        return program()


def _bind(
    fn: Callable[..., T], args: Sequence[Any], kwargs: Mapping[str, Any], fake: bool
) -> Callable[[], T]:
    # One copy of both, so that arguments which alias each other still do.
    arguments = args, dict(kwargs)
    copied = None if fake else _copy(arguments)

    def program() -> T:
        dist.init_process_group("gloo")
        # Only the rank can make its fake tensors.
        own_args, own_kwargs = copied or _copy(arguments, _torch_internals.fake_copy)
        return fn(*own_args, **own_kwargs)

    return program


def _copy(arguments: T, deepcopy: Callable[[T], T] = copy.deepcopy) -> T:
    if arguments == ((), {}):
        return arguments
    try:
        return deepcopy(arguments)
    except Exception as error:
        raise TypeError(
            "args and kwargs are deep-copied for each rank, and that failed. Detach tensors that have a "
            f"grad_fn, and reach objects that cannot be copied through a closure. The cause: {error}"
        ) from error


@contextlib.contextmanager
def exclusive() -> Iterator[None]:
    """Hold the process for one run."""
    if current_rank() is not None:
        raise RuntimeError("virtual runs cannot be nested; use dist.new_group to split the ranks of this one")
    if not _run_lock.acquire(blocking=False):
        raise RuntimeError("another thread is in a virtual run, and a process can hold only one at a time")
    try:
        yield
    finally:
        _run_lock.release()


def _check_arguments(fn: object, world_size: Any, args: object, kwargs: object, timeout: Any) -> None:
    if not callable(fn):
        raise TypeError(f"fn is of type {type(fn).__name__}, expected a callable")
    if isinstance(world_size, bool) or not isinstance(world_size, numbers.Integral):
        raise TypeError(f"world_size is {world_size!r}, expected an int")
    if int(world_size) < 1:
        raise ValueError(f"world_size is {world_size}, expected at least 1")
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args is of type {type(args).__name__}, expected a tuple or a list, as in args=(x,)")
    if kwargs is not None and not isinstance(kwargs, Mapping):
        raise TypeError(f"kwargs is of type {type(kwargs).__name__}, expected a mapping or None")
    if timeout is not None:
        if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real):
            raise TypeError(f"timeout is {timeout!r}, expected a number of seconds or None")
        if not float(timeout) > 0:
            raise ValueError(f"timeout is {timeout}, expected a positive number of seconds")
