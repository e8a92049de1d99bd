"""A trace holds one entry per rank and call, and sums them up in a table."""

import dataclasses

import pytest
import torch
import torch.distributed as dist

from vcollect.virtual import Deadlock, run, trace


def program():
    pair, x = dist.new_group([1, 2]), torch.ones(3, 2)
    for _ in range(2):
        dist.all_reduce(x)
    if dist.get_rank() > 0:
        (dist.send if dist.get_rank() == 1 else dist.recv)(x.half(), 3 - dist.get_rank(), pair)
    dist.barrier()


def line(offset):
    return f"{__file__}:{program.__code__.co_firstlineno + offset}"


def test_entries_describe_each_call():
    with trace() as record:
        run(program, 3)
    assert [dataclasses.astuple(entry) for entry in record if entry.rank == 2] == [
        *[(2, "all_reduce", (0, 1, 2), (3, 2), torch.float32, 24, line(3))] * 2,
        (2, "recv", (1, 2), (3, 2), torch.float16, 12, line(5)),
        (2, "barrier", (0, 1, 2), None, None, 0, line(6)),
    ]
    assert [entry.rank for entry in record[:3]] == [0, 1, 2]
    with pytest.raises(AttributeError):
        record[0].bytes = 0


def test_the_summary_has_a_row_for_each_distinct_call():
    with trace() as record:
        assert record.summary() == "no collectives"
        run(program, 3)
    assert record.summary().splitlines() == [
        "operation   ranks  group size  shape   dtype    calls/rank  bytes/rank  site",
        f"all_reduce  0-2    3           [3, 2]  float32  2           48          {line(3)}",
        f"barrier     0-2    3           -       -        1           0           {line(6)}",
        f"send        1      2           [3, 2]  float16  1           12          {line(5)}",
        f"recv        2      2           [3, 2]  float16  1           12          {line(5)}",
    ]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize(
    ("call", "expected"),
    [
        (lambda x: dist.all_gather_into_tensor(x, x[:2].clone()), ("all_gather_single", (2, 3), 24)),
        (lambda x: dist.all_to_all_single(x.clone(), x), ("all_to_all_single", (4, 3), 48)),
        (lambda x: dist.reduce_scatter(x[:2].clone(), list(x.chunk(2))), ("reduce_scatter", (2, 3), 48)),
        (lambda x: dist.broadcast(x, 0), ("broadcast", (4, 3), 48)),
        (lambda x: dist.reduce(x, 0), ("reduce", (4, 3), 48)),
        (lambda x: dist.all_gather(list(x[:2]), x[3]), ("all_gather", (3,), 12)),
        (lambda x: dist.all_gather_coalesced([[x[0]], [x[1]]], [x[3]]), ("all_gather_coalesced", (3,), 12)),
        (lambda x: dist.gather(x[3], None if dist.get_rank() else list(x[:2]), 0), ("gather", (3,), 12)),
        (lambda x: dist.reduce_scatter_tensor(x[:2].clone(), x), ("reduce_scatter_single", (4, 3), 48)),
        (lambda x: dist.all_to_all(list(x[:2]), list(x[2:])), ("all_to_all", (3,), 24)),
    ],
)
def test_an_entry_describes_the_input(call, expected):
    with trace() as record:
        run(call, 2, (torch.ones(4, 3),))
    assert [(entry.operation, entry.shape, entry.bytes) for entry in record] == [expected] * 2
    assert record[0].site == f"{__file__}:{call.__code__.co_firstlineno}"


def test_a_rank_that_only_receives_is_described_by_its_output():
    with trace() as record:
        run(lambda x: dist.scatter(x[3], None if dist.get_rank() else list(x[:2]), 0), 2, (torch.ones(4, 3),))
    assert [(entry.operation, entry.bytes) for entry in record] == [("scatter", 24), ("scatter", 12)]


def test_an_object_collective_appears_as_those_that_carry_it():
    with trace() as record:
        run(lambda: dist.broadcast_object_list(["text"], 0), 1)
    assert [(entry.operation, entry.dtype) for entry in record] == [
        ("broadcast", torch.int64),
        ("broadcast", torch.uint8),
    ]


def test_a_trace_covers_its_block_and_in_a_rank_only_that_rank():
    def fn():
        dist.barrier()
        with trace() as own:
            dist.barrier()
        return [entry.rank for entry in own]

    with trace() as record:
        assert run(fn, 2) == [[0], [1]]
        run(dist.barrier, 1)
    run(dist.barrier, 1)
    assert len(record) == 5


def test_the_trace_of_a_failed_run_remains():
    with pytest.raises(Deadlock), trace() as record:
        run(lambda: dist.get_rank() or dist.barrier(), 2)
    assert [(entry.rank, entry.operation) for entry in record] == [(0, "barrier")]
