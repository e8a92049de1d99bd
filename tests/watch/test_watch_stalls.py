"""Which waits count as a deadlock, from statuses alone. This covers NCCL's streams without a GPU."""

import pytest

from vcollect._watch._stalls import StallDetector, find_stall
from vcollect._watch._status import OpenCall, Status, Wait
from vcollect.virtual._agreement import Description

BUSY = Status(1, "is at train.py:1", False, [], [])
LEFT = Status(1, "returned", True, [], [])


def waits(key, blocks="host", *, beat=1):
    """A rank in a call with ranks 0 and 1. The call is on NCCL if its key says so."""
    call = OpenCall(key, Description("barrier", {}, {}), "train.py:2", True)
    return Status(beat, "waits", False, [call], [Wait(key, "", [0, 1], False, "nccl" in key, blocks)])


@pytest.mark.parametrize(
    ("statuses", "stuck", "stuck_while_held"),
    [
        ([waits("a"), BUSY], [], []),
        ([waits("a"), waits("a")], [], []),
        ([waits("a"), waits("b"), BUSY], [0, 1], [0, 1]),
        ([waits("a"), LEFT], [0], [0]),
        ([waits("a", "nothing"), waits("b")], [], []),
        ([waits("a", "nothing"), LEFT], [0], [0]),
        ([waits("nccl a", "default stream"), waits("nccl b", "default stream")], [0, 1], [0, 1]),
        ([waits("nccl a", "default stream"), waits("b")], [], [0, 1]),
        ([waits("nccl a", "side stream"), waits("nccl b", "default stream")], [], [0, 1]),
        ([waits("nccl a", "side stream"), LEFT], [0], [0]),
    ],
)
def test_which_ranks_are_stuck(statuses, stuck, stuck_while_held):
    assert sorted(rank for rank, _ in find_stall(statuses)) == stuck
    assert sorted(rank for rank, _ in find_stall(statuses, while_held=True)) == stuck_while_held


def test_a_stall_counts_only_when_every_rank_in_it_has_written_a_new_status():
    detector = StallDetector()
    for beats in [(1, 1), (2, 2), (9, 2)]:
        assert not detector.confirmed([waits("a", beat=beats[0]), waits("b", beat=beats[1])])
    assert detector.confirmed([waits("a", beat=10), waits("b", beat=3)]) == {(0, "a"), (1, "b")}


def test_ranks_that_move_on_to_other_calls_are_not_stuck():
    detector = StallDetector()
    for beat in range(10):
        assert not detector.confirmed([waits(f"a{beat}", beat=beat), waits(f"b{beat}", beat=beat)])
