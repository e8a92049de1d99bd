"""What goes wrong in a run is reported to the caller: what it was, on which ranks, and where."""

import inspect
import queue
import signal
import threading
import traceback

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as funcol

from vcollect.virtual import CollectiveMismatch, Deadlock, _coroutine, _torch_internals, run


def site(fn, text):
    """The ``file:line`` of the line of ``fn`` that contains ``text``."""
    lines, first = inspect.getsourcelines(fn)
    (offset,) = (i for i, line in enumerate(lines) if text in line)
    return f"{__file__}:{first + offset}"


def report_of(error_type, fn, world_size, **options):
    with pytest.raises(error_type) as caught:
        run(fn, world_size, **options)
    return str(caught.value).splitlines()


@pytest.fixture(autouse=True)
def the_next_run_works():
    yield
    assert not dist.is_initialized()
    assert run(lambda: dist.barrier() or dist.get_rank(), 2) == [0, 1]


def test_a_mismatch_lists_every_rank_and_equal_ranks_share_a_line():
    def fn():
        if dist.get_rank() == 3:
            dist.barrier()
        else:
            dist.all_reduce(torch.ones(2, 3))

    all_reduce = "all_reduce(shape=[2, 3], dtype=float32, device=cpu, op=SUM)"
    assert report_of(CollectiveMismatch, fn, 6) == [
        "in collective 1 of group 0 (ranks 0-5), the ranks call different collectives:",
        f"  ranks 0-2, 4, 5: {all_reduce} at {site(fn, 'all_reduce')}",
        f"  rank 3: barrier() at {site(fn, 'barrier')}",
    ]


@pytest.mark.parametrize(
    ("term", "call", "shown"),
    [
        ("shape", lambda r: dist.all_reduce(torch.ones(2 + r, 3 - r)), "shape=[3, 2]"),
        ("shape", lambda r: dist.all_gather(list(torch.ones(2, 1 + r)), torch.ones(1 + r)), "shape=[2]"),
        ("shape", lambda r: funcol.all_reduce(torch.ones(1 + r), "sum", dist.group.WORLD) + 1, "shape=[2]"),
        ("dtype", lambda r: dist.all_reduce(torch.tensor([1.0, 1][r])), "dtype=int64"),
        ("op", lambda r: dist.all_reduce(torch.ones(1), [dist.ReduceOp.SUM, dist.ReduceOp.MAX][r]), "op=MAX"),
        ("root", lambda r: dist.broadcast(torch.ones(1), src=r), "root=1"),
    ],
)
def test_a_mismatch_names_what_differs(term, call, shown):
    headline, _, second = report_of(CollectiveMismatch, lambda: call(dist.get_rank()), 2)
    assert headline.endswith(f"the ranks disagree on {term}:")
    assert shown in second
    assert second.endswith(f"{__file__}:{call.__code__.co_firstlineno}")


def test_all_to_all_pieces_must_fit_their_receivers():
    def fn():
        dist.all_to_all_single(torch.empty(3), torch.ones(3), [1, 2], [1, 2])

    assert report_of(CollectiveMismatch, fn, 2)[0].endswith(
        "rank 1 sends 1 elements to rank 0, which expects 2:"
    )


def test_a_mismatch_is_found_although_a_member_never_arrives():
    def fn():
        if dist.get_rank() < 2:
            dist.all_reduce(torch.ones(1 + dist.get_rank()))

    assert report_of(CollectiveMismatch, fn, 3)[-1] == "  rank 2: returned"


def test_a_rank_cannot_swallow_a_mismatch():
    def fn():
        try:
            dist.all_reduce(torch.ones(1 + dist.get_rank()))
        except BaseException:
            return

    assert "shape" in report_of(CollectiveMismatch, fn, 2)[0]


@pytest.mark.parametrize(("async_op", "state"), [(False, "waits in"), (True, "returned without waiting for")])
def test_a_rank_that_returns_early_is_a_deadlock(async_op, state):
    def fn():
        if dist.get_rank() != 1:
            dist.barrier(async_op=async_op)

    assert report_of(Deadlock, fn, 3) == [
        "no rank can continue:",
        f"  ranks 0, 2: {state} barrier() on group 0 (ranks 0-2) at {site(fn, 'barrier')}",
        "  rank 1: returned",
    ]


@pytest.mark.parametrize("default_device", [None, "cpu"])
def test_async_work_that_is_never_waited_for_fails_the_run(default_device):
    def fn():
        torch.set_default_device(default_device)
        works = [dist.broadcast(torch.ones(1), 0, async_op=True) for _ in range(3)]
        for work in works if dist.get_rank() == 1 else ():
            work.wait()

    call = "broadcast(shape=[1], dtype=float32, device=cpu, root=0) on group 0 (ranks 0-2)"
    assert report_of(RuntimeError, fn, 3) == [
        "async work was never waited for:",
        f"  ranks 0, 2: returned without waiting for {call} at {site(fn, 'dist.broadcast')}, and 2 more",
        "  rank 1: returned",
    ]


@pytest.mark.parametrize("careless", [0, 1])
def test_a_message_that_is_never_waited_for_fails_the_run(careless):
    def fn():
        rank = dist.get_rank()
        work = [dist.isend, dist.irecv][rank](torch.ones(1), 1 - rank)
        if rank != careless:
            work.wait()

    assert report_of(RuntimeError, fn, 2)[0] == "async work was never waited for:"


@pytest.mark.gpu
@pytest.mark.parametrize(
    "call", [lambda x, r: dist.all_reduce(x), lambda x, r: [dist.send, dist.recv][r](x, 1 - r)]
)
def test_ranks_must_agree_on_the_device(call):
    def fn():
        call(torch.ones(1, device=["cpu", "cuda"][dist.get_rank()]), dist.get_rank())

    assert report_of(CollectiveMismatch, fn, 2)[0].endswith("the ranks disagree on device:")


def test_polling_for_what_never_comes_is_a_deadlock():
    def fn():
        if dist.get_rank() > 0:
            work = dist.irecv(torch.ones(1))
            while not work.is_completed():
                pass

    assert report_of(Deadlock, fn, 3)[2].startswith("  ranks 1, 2: waits in recv(numel=1, ")


@pytest.mark.parametrize(("term", "buffer"), [("numel", torch.ones(3)), ("dtype", torch.ones(2).int())])
def test_a_message_must_fit_its_receiver(term, buffer):
    def fn():
        if dist.get_rank() == 0:
            dist.recv(buffer, 1)
        else:
            dist.send(torch.ones(2), 0)

    headline, sender, receiver = report_of(CollectiveMismatch, fn, 2)
    assert headline == f"in a message on group 0 (ranks 0, 1), the ranks disagree on {term}:"
    assert sender == f"  rank 1: send(numel=2, dtype=float32, device=cpu, dst=0, tag=0) at {site(fn, 'send')}"
    assert receiver.endswith(f"src=1, tag=0) at {site(fn, 'recv')}")


def test_a_ring_of_512_sends_is_a_deadlock_of_a_few_lines():
    def fn():
        if dist.get_rank() == 300:
            dist.barrier()
        dist.send(torch.ones(1), (dist.get_rank() + 1) % 512)

    world = "on group 0 (ranks 0-511) at"
    send = "waits in send(numel=1, dtype=float32, device=cpu"
    assert report_of(Deadlock, fn, 512)[1:] == [
        *(f"  rank {r}: {send}, dst={r + 1}, tag=0) {world} {site(fn, 'send')}" for r in range(3)),
        "  ranks 3-299, 301-511: likewise, with other numbers",
        f"  rank 300: waits in barrier() {world} {site(fn, 'barrier')}",
    ]


def test_long_lists_of_ranks_and_sizes_are_abridged():
    def fn():
        x = torch.ones(32, 1 + dist.get_rank() % 2)
        dist.all_to_all_single(x.clone(), x)

    _, even, odd = report_of(CollectiveMismatch, fn, 32)
    assert even.startswith("  ranks 0, 2, 4, 6, ..., 30 (16 in all): all_to_all_single(")
    assert "sends=[2, 2, 2, 2, ..., 2]" in odd


def test_a_cycle_of_waits_is_a_deadlock():
    def fn():
        groups = [dist.new_group(pair) for pair in ([0, 1], [1, 2], [2, 0])]
        dist.barrier(groups[dist.get_rank()])

    assert report_of(Deadlock, fn, 3)[1:] == [
        f"  rank {rank}: waits in barrier() on group {rank + 1} (ranks {pair}) at {site(fn, 'barrier')}"
        for rank, pair in enumerate(["0, 1", "1, 2", "0, 2"])
    ]


def test_a_deadlock_inside_backward(device):
    def fn():
        x = torch.ones(1, device=device, requires_grad=True)
        x.register_hook(lambda grad: dist.all_reduce(grad.clone()))
        if dist.get_rank() == 0:
            x.square().backward()

    assert report_of(Deadlock, fn, 2)[1].endswith(site(fn, "register_hook"))


def test_reports_skip_the_frames_of_vcollect():
    library = {"dist": dist}
    path = _coroutine.__file__.replace("virtual", "some_package")
    exec(compile("def operation(): dist.get_rank() or dist.barrier()", path, "exec"), library)

    def fn():
        library["operation"]()

    assert report_of(Deadlock, fn, 2)[1].endswith(site(fn, "operation"))
    assert report_of(Deadlock, library["operation"], 2)[1].endswith(f"{path}:1")


@pytest.mark.parametrize("error", [ValueError("bad"), KeyError("key"), SystemExit(3), KeyboardInterrupt()])
def test_an_exception_reaches_the_caller_with_its_rank_after_the_others_unwind(error):
    unwound = []

    def fn():
        try:
            dist.barrier()
            if dist.get_rank() == 1:
                raise error
            dist.barrier()
        finally:
            unwound.append(dist.get_rank())
            if dist.get_rank() == 0:
                raise OSError("a consequence, which must not hide the cause")

    with pytest.raises(type(error)) as caught:
        run(fn, 3)
    assert caught.value is error
    assert error.__notes__ == ["raised on virtual rank 1 of 3"]
    assert traceback.extract_tb(error.__traceback__)[-1].line == "raise error"
    assert unwound == [1, 0, 2]


def test_timeout_stops_a_rank_that_loops():
    stopped = []

    def fn():
        try:
            while dist.get_rank() == 1:
                pass
            dist.barrier()
        finally:
            stopped.append(dist.get_rank())

    headline, waiting, looping = report_of(TimeoutError, fn, 2, timeout=1)
    assert headline == "the run took more than 1.0 s, and it is the turn of rank 1:"
    assert waiting.startswith("  rank 0: waits in barrier()")
    assert looping.startswith(f"  rank 1: is at {__file__}:")
    assert stopped == [1, 0]


def test_timeout_stops_ranks_that_keep_handing_over():
    def fn():
        while True:
            dist.barrier()

    assert "more than 0.1 s" in report_of(TimeoutError, fn, 2, timeout=0.1)[0]


def test_timeout_leaves_a_blocked_rank_behind_which_unwinds_later(monkeypatch):
    monkeypatch.setattr(_coroutine, "GRACE", 0.01)
    release, unwound, went_on = threading.Event(), threading.Event(), []

    def fn():
        try:
            release.wait()
            went_on.append(True)
        finally:
            unwound.set()

    assert report_of(TimeoutError, fn, 2, timeout=1)[2] == "  rank 1: has not started"

    def next_run():
        release.set()
        return unwound.wait(30), funcol.all_reduce(torch.ones(()), "sum", dist.group.WORLD).item()

    assert run(next_run, 2) == [(True, 2.0)] * 2
    assert not went_on


def test_ctrl_c_unwinds_every_rank():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread receives signals")
    stopped = []

    def fn():
        try:
            if dist.get_rank() == 1:
                signal.raise_signal(signal.SIGINT)
                while True:
                    pass
            dist.barrier()
        finally:
            stopped.append(dist.get_rank())

    # A process that a shell started in the background ignores SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            run(fn, 2, timeout=30)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert stopped == [1, 0]


@pytest.mark.parametrize(
    ("arguments", "error_type", "message"),
    [
        ({"fn": 3}, TypeError, "fn is of type int"),
        ({"world_size": 0}, ValueError, "world_size is 0"),
        ({"world_size": 2.0}, TypeError, "world_size is 2.0"),
        ({"world_size": True}, TypeError, "world_size is True"),
        ({"args": torch.ones(2)}, TypeError, "args is of type Tensor"),
        ({"args": (torch.ones(1, requires_grad=True) * 2,)}, TypeError, "deep-copied for each rank"),
        ({"kwargs": [1]}, TypeError, "kwargs is of type list"),
        ({"timeout": "1"}, TypeError, "timeout is '1'"),
        ({"timeout": 0}, ValueError, "timeout is 0"),
        ({"timeout": float("nan")}, ValueError, "timeout is nan"),
    ],
)
def test_bad_arguments_of_run(arguments, error_type, message):
    with pytest.raises(error_type, match=message):
        run(**{"fn": print, "world_size": 2} | arguments)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: dist.all_gather([x], x), "got 1 output tensors"),
        (lambda x: dist.all_gather([x[:1], x], x), "has 1 elements .* expected 3"),
        (lambda x: dist.all_to_all_single(x, x), "3 rows do not split evenly over 2 ranks"),
        (lambda x: dist.all_reduce(x, dist.ReduceOp.BOR), "expected an integer dtype"),
        (lambda x: dist.broadcast(x, group_src=2), "the root is 2"),
        (lambda x: dist.isend(x, group_dst=2), "the peer is 2"),
    ],
)
def test_a_bad_argument_of_a_collective_raises_on_its_rank_and_the_group_goes_on(call, message):
    def fn():
        if dist.get_rank() == 0:
            with pytest.raises(ValueError, match=message):
                call(torch.ones(3))
        return dist.barrier() or "done"

    assert run(fn, 2) == ["done"] * 2


@pytest.mark.parametrize(
    "call",
    [
        lambda x: dist.all_reduce(x.to_sparse()),
        lambda x: dist.all_reduce(x.to("meta")),
        lambda x: dist.split_group(split_ranks=[[0], [1]]),
        lambda x: dist.group.WORLD._get_backend(x.device).options,
    ],
)
def test_what_is_not_supported_says_so(call):
    with pytest.raises(NotImplementedError, match="virtual ranks do not support"):
        run(call, 2, (torch.ones(1),))


def test_runs_do_not_nest():
    with pytest.raises(RuntimeError, match="cannot be nested"):
        run(run, 2, (print, 2))


def error_on_another_thread(fn):
    errors = []

    def target():
        try:
            fn()
        except RuntimeError as error:
            errors.append(str(error))

    thread = threading.Thread(target=target)
    thread.start()
    thread.join()
    return errors[0]


def test_another_thread_cannot_start_a_run():
    assert "only one at a time" in run(error_on_another_thread, 1, (lambda: run(print, 1),))[0]


def test_a_thread_of_the_caller_cannot_use_a_ranks_group():
    groups, errors = queue.SimpleQueue(), queue.SimpleQueue()
    threading.Thread(target=lambda: errors.put(error_on_another_thread(groups.get().barrier))).start()
    assert "from another thread" in run(lambda: groups.put(dist.group.WORLD) or errors.get(timeout=20), 1)[0]


def test_a_group_belongs_to_one_rank_of_one_run():
    groups = []

    def fn():
        groups.append(dist.group.WORLD)
        dist.barrier(groups[0])

    with pytest.raises(RuntimeError, match="virtual rank 0 was used by rank 1"):
        run(fn, 2)
    with pytest.raises(RuntimeError, match="after that rank returned"):
        run(fn, 2)


def test_a_torch_that_moved_something_is_named(monkeypatch):
    _torch_internals.self_check.cache_clear()
    with monkeypatch.context() as patch:
        patch.delattr(dist.distributed_c10d, "_pg_to_tag")
        message = report_of(RuntimeError, print, 1)[0]
    assert torch.__version__ in message
    assert "distributed_c10d._pg_to_tag" in message
