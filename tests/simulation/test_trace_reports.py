"""A trace's traffic, timeline and peaks of memory."""

import inspect
import json

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard

from vcollect.virtual import Deadlock, run, trace

SIZE = 4
PIECE = 48  # bytes


def piece():
    return torch.zeros(PIECE // 4)


def whole():
    return torch.zeros(SIZE * PIECE // 4)


def pieces(on_rank=None):
    return list(whole().chunk(SIZE)) if on_rank in (None, dist.get_rank()) else None


def uneven_all_to_all():
    rank = dist.get_rank()
    dist.all_to_all_single(torch.zeros(SIZE * rank), torch.zeros(6), [rank] * SIZE, [0, 1, 2, 3])


def message():
    if dist.get_rank() < 2:
        dist.recv(piece(), 1) if dist.get_rank() == 0 else dist.send(piece(), 0)


SENT = {
    "all_reduce": (lambda: dist.all_reduce(whole()), [6 * PIECE] * 4),
    "all_gather": (lambda: dist.all_gather(pieces(), piece()), [3 * PIECE] * 4),
    "all_gather_single": (lambda: dist.all_gather_into_tensor(whole(), piece()), [3 * PIECE] * 4),
    "reduce_scatter": (lambda: dist.reduce_scatter(piece(), pieces()), [3 * PIECE] * 4),
    "reduce_scatter_single": (lambda: dist.reduce_scatter_tensor(piece(), whole()), [3 * PIECE] * 4),
    "all_to_all": (lambda: dist.all_to_all(pieces(), pieces()), [3 * PIECE] * 4),
    "uneven all_to_all": (uneven_all_to_all, [24, 20, 16, 12]),
    "broadcast": (lambda: dist.broadcast(piece(), 2), [PIECE, 0, PIECE, PIECE]),
    "reduce": (lambda: dist.reduce(piece(), 2), [PIECE, PIECE, 0, PIECE]),
    "gather": (lambda: dist.gather(piece(), pieces(2), 2), [PIECE, PIECE, 0, PIECE]),
    "scatter": (lambda: dist.scatter(piece(), pieces(2), 2), [0, 0, 3 * PIECE, 0]),
    "message": (message, [0, PIECE, 0, 0]),
    "barrier": (dist.barrier, [0] * 4),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("fake", [False, True])
@pytest.mark.parametrize(("fn", "expected"), SENT.values(), ids=SENT)
def test_the_bytes_that_each_rank_sends(fn, expected, fake):
    with trace() as record:
        run(fn, SIZE, fake=fake)
    assert [sum(row.sent.get(rank, 0) for row in record.traffic()) for rank in range(SIZE)] == expected


def two_groups():
    pair = [dist.new_group(ranks) for ranks in ([0, 1], [2, 3])][dist.get_rank() // 2]
    for _ in range(1 + dist.get_rank() // 2):
        dist.all_reduce(piece(), group=pair)
    dist.barrier()


def test_traffic_is_summed_for_each_group_and_line():
    with trace() as record:
        run(two_groups, SIZE)
    rows = {row.group: row for row in record.traffic() if row.operation == "all_reduce"}
    assert {group: row.sent for group, row in rows.items()} == {
        (0, 1): {0: 48, 1: 48},
        (2, 3): {2: 96, 3: 96},
    }
    lines = [line.split() for line in record.summary(traffic=True).split("\n\n")[1].splitlines()]
    assert ["all_reduce", "2,", "3", "2", "96", rows[2, 3].site] in lines


def slices(record, path):
    record.export_chrome_trace(path)
    events = json.loads(path.read_text())["traceEvents"]
    tracks = {event["tid"]: event["args"]["name"] for event in events if event["name"] == "thread_name"}
    return sorted((tracks[e["tid"]], e["ts"] // e["dur"], e["name"]) for e in events if e["ph"] == "X")


def test_the_timeline_has_a_track_for_each_rank_with_the_calls_of_a_collective_aligned(tmp_path):
    with trace() as record:
        run(two_groups, SIZE)
    steps = [[(0, "all_reduce"), (2, "barrier")], [(0, "all_reduce"), (1, "all_reduce"), (2, "barrier")]]
    expected = [(f"rank {rank}", *step) for rank in range(SIZE) for step in steps[rank // 2]]
    assert slices(record, tmp_path / "trace.json") == expected


def test_the_timeline_shows_a_collective_that_never_completed(tmp_path):
    with trace() as record, pytest.raises(Deadlock):
        run(lambda: dist.get_rank() or dist.barrier(), 2)
    assert slices(record, tmp_path / "trace.json") == [("rank 0", 0, "barrier")]


def next_line():
    return f"{__file__}:{inspect.currentframe().f_back.f_lineno + 1}"


def peak_of(fn, size=1, **options):
    with trace(memory=True) as record:
        results = run(fn, size, **options)
    return record, results


@pytest.mark.parametrize("fake", [False, True])
def test_the_peak_counts_live_storages_once_and_names_its_line(fake, device):
    def fn():
        kept = torch.zeros(1000 * (dist.get_rank() + 1), device=device)
        views = kept.chunk(2), kept.mul_(2)
        dist.all_reduce(views[0][0][:10])
        site = next_line()
        freed = torch.zeros(500, device=device, dtype=torch.float64)
        del freed
        torch.zeros(999, device=device)
        torch.zeros(10**9, device="meta")
        return site

    record, sites = peak_of(fn, 2, fake=fake)
    assert (record.peak_memory, record.peak_sites) == ([8000, 12000], sites)
    assert record.summary().splitlines()[-1].split() == ["1", "12,000", sites[1]]


@pytest.mark.parametrize("fake", [False, True])
def test_the_peak_follows_a_storage_that_is_resized_and_what_backward_keeps(fake):
    def resized():
        x = torch.zeros(1000)
        x.untyped_storage().resize_(0)
        y = torch.zeros(500)
        x.untyped_storage().resize_(3000)
        return y

    def saved():
        x = torch.zeros(1000, requires_grad=True)
        x.sin().sin().sin()

    assert peak_of(resized, fake=fake)[0].peak_memory == [5000]
    assert peak_of(saved, fake=fake)[0].peak_memory == [16000]


@pytest.mark.parametrize("fake", [False, True])
def test_a_dtensor_counts_by_its_shard(fake):
    def fn():
        x = torch.distributed.tensor.zeros(
            4000, device_mesh=init_device_mesh("cpu", (4,)), placements=[Shard(0)]
        )
        return x + x

    assert all(8000 <= peak < 8100 for peak in peak_of(fn, 4, fake=fake)[0].peak_memory)


def test_memory_is_counted_only_if_asked_for_or_fake_and_inside_a_rank_for_that_rank():
    def fn():
        with trace(memory=True) as own:
            torch.zeros(10 + dist.get_rank())
        return own.peak_memory

    with trace() as plain:
        assert run(fn, 2) == [[40], [44]]
    with trace() as fake:
        run(fn, 2, fake=True)
    assert (plain.peak_memory, fake.peak_memory) == (None, [40, 44])


def test_the_timeline_aligns_a_send_with_its_receive(tmp_path):
    def chain():
        rank = dist.get_rank()
        if rank < 2:
            dist.recv(piece(), rank + 1)
        if rank > 0:
            dist.send(piece(), rank - 1)

    with trace() as record:
        run(chain, 3)
    expected = [("rank 0", 1, "recv"), ("rank 1", 0, "recv"), ("rank 1", 1, "send"), ("rank 2", 0, "send")]
    assert slices(record, tmp_path / "trace.json") == expected


def test_a_failed_run_has_a_peak_for_every_rank():
    with trace(memory=True) as record, pytest.raises(ZeroDivisionError):
        run(lambda: len(torch.zeros(2)) / 0, 3)
    assert record.peak_memory == [8, 0, 0]
