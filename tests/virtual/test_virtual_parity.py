"""Unmodified programs give on virtual ranks what they give on real ones, and on a single device."""

import pytest
import rank_programs
import torch
from rank_programs import SIZE, TRAINING, everything, problem, single_device, train_on_own_rows
from real_ranks import TESTS, forked_torchrun
from torch.testing import assert_close

from vcollect.virtual import run

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*deprecated"),
    # Torch's own layers must not set off the warnings that are meant for the user's mistakes.
    pytest.mark.filterwarnings("error:.*[Rr]eal backends:RuntimeWarning"),
]


def plain(value):
    """Nested results in a form that compares exactly with ``==``."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    return [plain(each) for each in value] if isinstance(value, (list, tuple)) else value


def test_virtual_ranks_match_gloo_and_repeat_to_the_bit(tmp_path):
    virtual = run(everything, SIZE, (tmp_path / "first",))
    assert plain(run(everything, SIZE, (tmp_path / "second",))) == plain(virtual)

    preload = [
        "torch._dynamo",
        *(f"torch.distributed.{name}" for name in ("checkpoint", "fsdp", "pipelining")),
    ]
    # Torch's own caches keep these programs' groups. A fork skips Python's exit, so they cannot abort it.
    watched = [TESTS / "watch" / "forked_watch.py", rank_programs.__file__]  # which must raise no alarm
    done = forked_torchrun(SIZE, *watched, tmp_path, preload=preload, strict=False, timeout=300)
    assert done.returncode == 0, done.stderr
    for rank, (exact, rounded) in enumerate(virtual):
        real_exact, real_rounded = torch.load(tmp_path / f"{rank}.pt")
        assert plain(exact) == plain(real_exact)
        assert_close(rounded, real_rounded, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("program", TRAINING)
def test_parallel_training_matches_a_single_device(program, device):
    assert_close(run(program, SIZE, (device,), timeout=120), [single_device(device)] * SIZE)


def test_a_compiled_ddp_model_matches_a_single_device(device):
    def fn():
        model, x, target = problem(device)
        return train_on_own_rows(torch.compile(torch.nn.parallel.DistributedDataParallel(model)), x, target)

    assert_close(run(fn, SIZE, timeout=120), [single_device(device)] * SIZE)
