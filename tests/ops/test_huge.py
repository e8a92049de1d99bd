"""Tensors of more than 2³¹ elements, forward and backward."""

import contextlib
import fcntl
import math
import os
from pathlib import Path

import numpy as np
import pytest
import references
import torch
import torch.nn.functional as F
from harness import Draw, assert_gradient, assert_value, exact

import vcollect as vc

pytestmark = pytest.mark.slow

ROWS, WIDTH = 14136, 151936
GRADIENT_BYTES = 2 * ROWS * WIDTH

# Each takes logits, other logits and labels, and gives a result for each row: ours, then the reference.
PER_ROW = {
    "logsumexp": (lambda x, *_: vc.logsumexp(x, 1, dtype=torch.float32), lambda x, *_: x.logsumexp(1)),
    "kl": (
        lambda x, other, _: vc.kl_div_with_logits(x, other, reduction="none"),
        lambda x, other, _: references.kl(x, other),
    ),
    "jsd": (
        lambda x, other, _: vc.jsd_with_logits(x, other, reduction="none"),
        lambda x, other, _: references.jsd(x, other),
    ),
    "cross_entropy": (
        lambda x, _, labels: vc.cross_entropy(x, labels, reduction="none"),
        lambda x, _, labels: references.cross_entropy(x, labels),
    ),
    "token_stats": (
        lambda x, _, labels: vc.token_stats(x, labels).logprob,
        lambda x, _, labels: references.token_stats(x, labels)[0],
    ),
}


def host_memory():
    """The machine's bytes, or the container's if that has fewer."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for name in ("memory.max", "memory/memory.limit_in_bytes"):
        with contextlib.suppress(OSError, ValueError):  # no such file, or "max"
            limits.append(int(Path("/sys/fs/cgroup", name).read_text()))
    return min(limits)


@pytest.fixture(autouse=True)
def one_at_a_time():
    """Each xdist worker may be in one of these tests, and together they would run out of memory."""
    with Path(__file__).open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


@pytest.fixture
def zeros(device, native_only):
    """Makes bf16 zeros. On the CPU they take no memory until they are written, so only a gradient does."""
    room, copies = (torch.cuda.mem_get_info()[0], 4) if device == "cuda" else (host_memory(), 2)
    if room < copies * GRADIENT_BYTES:
        pytest.skip(f"needs {copies * GRADIENT_BYTES >> 30} GiB of memory")
    if device == "cuda":
        yield lambda *shape: torch.zeros(shape, dtype=torch.bfloat16, device=device)
        torch.cuda.empty_cache()
    else:
        yield lambda *shape: torch.from_numpy(np.zeros(shape, np.int16)).view(torch.bfloat16)


def with_gradient(operation, x, *others):
    value = operation(x.requires_grad_(), *others)
    return value.detach(), torch.autograd.grad(value.sum(), x)[0]


@pytest.mark.parametrize("name", PER_ROW)
def test_rows_past_2_to_the_31(device, zeros, name):
    """Every row is zeros but the last, so a wrapped offset would read or write the wrong one."""
    ours, reference = PER_ROW[name]
    x, other, labels = zeros(ROWS, WIDTH), zeros(ROWS, WIDTH), torch.full((ROWS,), WIDTH - 1, device=device)
    x[-1], other[-1] = Draw(0, device).normal(2, WIDTH)
    value, gradient = with_gradient(ours, x, other, labels)

    some = [0, 1, ROWS // 2, ROWS - 2, ROWS - 1]
    x, other = exact(x[some]), other[some].double()
    expected, expected_grad = with_gradient(reference, x, other, labels[some])
    assert_value(value[some], expected)
    assert_gradient(gradient[some], expected_grad, expected_grad.abs() + x.softmax(1) + other.softmax(1))
    assert (value[:-1] == value[0]).all()


@pytest.mark.parametrize("name", ["logsumexp", "kl", "cross_entropy"])
def test_one_row_past_2_to_the_31(device, zeros, name):
    """The zeros before the last column weigh as much as one column that holds their logsumexp."""
    ours, reference = PER_ROW[name]
    before = 2**31 + 12
    x, other = zeros(1, before + 1), zeros(1, before + 1)
    x[0, -1], other[0, -1] = 22, 20
    value, gradient = with_gradient(ours, x, other, torch.tensor([before], device=device))

    x, other = torch.tensor([[[math.log(before), last]] for last in (22, 20)], dtype=torch.float64).to(device)
    expected, expected_grad = with_gradient(reference, x.clone(), other, torch.tensor([1], device=device))
    expected_grad = torch.cat([(expected_grad[:, :1] / before).expand(1, 3), expected_grad[:, 1:]], 1)
    assert_value(value, expected)
    assert_gradient(gradient[:, [0, 2**31 - 1, -2, -1]], expected_grad, expected_grad)


def test_columns_past_2_to_the_31(device, zeros):
    x = zeros(ROWS, WIDTH)
    x[-1] = Draw(0, device).normal(WIDTH) + 8
    value, gradient = with_gradient(lambda x: vc.logsumexp(x, 0, dtype=torch.float32), x)

    expected = (x[-1].detach().double().exp() + (ROWS - 1)).log()
    expected_grad = (x[[0, -2, -1]].detach() - expected).exp()
    assert_value(value, expected)
    assert_gradient(gradient[[0, -2, -1]], expected_grad, expected_grad)


def test_kl_div_past_2_to_the_31(device, zeros):
    log_probs, target = zeros(ROWS, WIDTH), zeros(ROWS, WIDTH)
    logits = Draw(0, device).normal(2, WIDTH)
    log_probs[-1], target[-1] = logits[0].log_softmax(0), logits[1].softmax(0)
    value, gradient = with_gradient(lambda x: vc.kl_div(x, target, reduction="sum"), log_probs)

    expected_grad = -target[[0, -2, -1]].double()
    assert_value(value, F.kl_div(log_probs[-1].double(), target[-1].double(), reduction="sum"))
    assert_gradient(gradient[[0, -2, -1]], expected_grad, expected_grad)


def test_offsets_past_2_to_the_31(device, native_only):
    # Only the GPU gets real memory for every row. On the CPU, most rows are never touched.
    whole = torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device=device)
    x = (whole if device == "cuda" else whole[:: ROWS - 1]).zero_()
    x[-1, -1] = 12
    value = vc.logsumexp(x.requires_grad_(), 1, dtype=torch.float32)
    assert value[-1].item() == pytest.approx(12.65934264, rel=1e-6)
    assert value[:-1].unique().tolist() == pytest.approx([11.93121466], rel=1e-6)
    (gradient,) = torch.autograd.grad(value.sum(), x)
    expected = x[[0, -1]].detach().double().softmax(1)
    assert_gradient(gradient[[0, -1]], expected, expected)
