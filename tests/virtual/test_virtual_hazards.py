"""What real backends can get wrong in silence draws a warning at the user's line, and the right result."""

import warnings

import pytest
import torch
import torch.distributed as dist

from vcollect import VirtualRankWarning
from vcollect.virtual import run

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")


def warned(fn, text):
    """The results of a run on two ranks that warns once about ``text``."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default")
        results = run(fn, 2)
    (warning,) = (each for each in caught if each.category is VirtualRankWarning)
    assert text in str(warning.message)
    assert warning.filename == __file__
    return results


def test_a_non_contiguous_tensor(device):
    def fn():
        x = torch.ones(2, 2, device=device)
        dist.all_reduce(x[:, 0])
        return x.tolist()

    assert warned(fn, "all_reduce got a non-contiguous tensor") == [[[2, 1], [2, 1]]] * 2


def test_layouts_that_backends_handle_pass():
    def fn():
        image, columns = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last), torch.zeros(2, 2)
        dist.all_reduce(image)
        dist.all_gather(list(columns.T), torch.full((2,), float(dist.get_rank())))
        return image.unique().tolist(), columns.tolist()

    assert run(fn, 2) == [([2], [[0, 1], [0, 1]])] * 2


@pytest.mark.parametrize("op", ["MIN", "MAX"])
def test_a_nan_in_a_minimum_or_maximum(op):
    def fn():
        x = torch.tensor([1.0, torch.nan][dist.get_rank()])
        dist.all_reduce(x, getattr(dist.ReduceOp, op))
        return x.isnan().item()

    assert warned(fn, f"can drop in ReduceOp.{op}") == [True, True]


def test_an_input_that_changes_before_the_wait(device):
    def fn():
        x = torch.ones(2, device=device)
        work = dist.all_reduce(x, async_op=True)
        x += 1
        work.wait()
        return x.tolist()

    assert warned(fn, "all_reduce had its input changed before wait()") == [[2, 2]] * 2


def test_two_collectives_in_flight_on_one_tensor():
    def fn():
        x = torch.ones(())
        for work in [dist.all_reduce(x, async_op=True) for _ in range(2)]:
            work.wait()

    warned(fn, "had its input changed")


def test_a_write_next_to_an_input_passes(device):
    def fn():
        x = torch.tensor([[1.0, torch.nan], [1.0, 1.0]], device=device)
        work = dist.all_reduce(x[0], async_op=True)
        x[1] += 2
        work.wait()
        return x[:, 0].tolist()

    assert run(fn, 2) == [[2, 3]] * 2


@pytest.mark.parametrize(
    ("collective", "factor"),
    [(dist.all_reduce, 3), (lambda x: dist.reduce(x, 0), 3), (lambda x: dist.broadcast(x, 1), 2)],
)
def test_channels_last_on_some_ranks_only(collective, factor):
    image = torch.arange(8.0).view(1, 2, 2, 2)

    def fn():
        layout = [torch.contiguous_format, torch.channels_last][dist.get_rank()]
        collective(x := (image * (dist.get_rank() + 1)).contiguous(memory_format=layout))
        return x

    assert torch.equal(warned(fn, "channels-last tensor on some ranks only")[0], factor * image)
