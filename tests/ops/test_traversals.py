"""Shapes that reach every traversal and tail, against float64. tests/sanitize.sh runs them too."""

import itertools

import pytest
import test_class_losses as class_losses
import test_kl_div as kl_div
import test_linear as linear
import test_log_softmax as log_softmax
import test_logsumexp as logsumexp
import test_merge_states as merge_states
import torch
from harness import DTYPES, Draw, on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

# Every remainder of a 16-byte pack and of the widest CPU vector, and both sides of a batch and of a split.
TAILS = (*range(1, 35), 63, 64, 65, 127, 129, 32767, 32769)
ROWS = 17  # one more than the widest CPU vector holds, and enough to start at every alignment


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("shape", "dims"),
    [
        ((4, 10, 32), (0,)),  # packed columns
        ((5, 3, 7), (0,)),  # columns that no pack divides
        ((3, 1031, 24), (1,)),  # threads share a column
        ((70001, 3), (0,)),  # few columns and many parts to merge
        ((3, 70001), (0,)),  # many tiles of columns
        ((70001, 3), (1,)),  # more rows than a grid's second dimension holds
        ((300, 64), (1,)),  # several rows in a warp
        ((9, 1500), (1,)),  # several warps on a row
        ((5, 50257), (1,)),  # rows that start at every alignment
        ((2, 700001), (1,)),  # rows split across blocks
        ((37, 5, 11), (0, 2)),  # reduced dimensions that no single stride covers
    ],
)
def test_logsumexp(device, backend, dtype, shape, dims):
    draw = Draw(0, device)
    x = (draw.normal(*shape) * 4).to(dtype)
    logsumexp.check(draw, x, dims, dtype=torch.float32, restride=False)
    logsumexp.check(draw, x[..., 1:], dims, restride=False)


@pytest.mark.parametrize(
    "dtypes", [DTYPES[:1] * 2, DTYPES[1:2] * 2, DTYPES[1::-1]], ids=["fp32", "bf16", "mixed"]
)
@pytest.mark.parametrize("shape", [(128, 4096), (7, 50257), (70001, 5)], ids=str)
def test_kl_div(device, backend, shape, dtypes):
    draw, form = Draw(1, device), kl_div.FORMS[0]
    whole = kl_div.distributions(draw, shape, **form, dtypes=dtypes)
    kl_div.check(draw, whole, "batchmean", form, restride=False)
    kl_div.check(draw, [x[:, 1:] for x in whole], "sum", form, restride=False)  # a state for each row
    out_of_step = [whole[0][:, 1:], whole[1][:, :-1].clone()]
    kl_div.check(draw, out_of_step, "none", form, restride=False, wanted=(False, True))


@pytest.mark.parametrize("name", class_losses.NAMES)
@pytest.mark.parametrize("shape", [(3, 128256), (5, 50257), (1, 600001), (70001, 3)], ids=str)
def test_losses_from_logits(device, backend, name, shape):
    draw = Draw(1, device)
    for dtype in DTYPES[:2]:
        case = class_losses.random_case(draw, name, shape[:1], shape[1], (dtype, dtype))
        class_losses.check(draw, case, restride=False)


def tails(dtypes=DTYPES[:2]):
    """Dense tensors end where their memory does, so a sanitizer sees an overrun. The others lie among NaN."""
    for width, dtype, restride in itertools.product(TAILS, dtypes, (False, True)):
        yield (ROWS if width < 1000 else 2, width), dtype, restride


@pytest.mark.parametrize("dim", [0, 1])
def test_the_tails_of_logsumexp(device, native_only, dim):
    draw = Draw(0, device)
    for shape, dtype, restride in tails(DTYPES):
        logsumexp.check(draw, draw.normal(*shape).to(dtype), (dim,), restride=restride)


def test_the_tails_of_kl_div(device, native_only):
    draw = Draw(0, device)
    for shape, dtype, restride in tails():
        form = draw.choice(kl_div.FORMS)
        whole = kl_div.distributions(draw, shape, **form, dtypes=(dtype, dtype))
        kl_div.check(draw, whole, draw.choice(kl_div.REDUCTIONS), form, restride=restride)


@pytest.mark.parametrize("name", class_losses.NAMES)
def test_the_tails_of_the_losses_from_logits(device, native_only, name):
    draw = Draw(0, device)
    for (rows, width), dtype, restride in tails():
        case = class_losses.random_case(draw, name, (rows,), width, (dtype, dtype))
        class_losses.check(draw, case, restride=restride)


def test_the_tails_of_merge_states(device, native_only):
    draw = Draw(0, device)
    for width in TAILS:
        merge_states.check(draw, [5, 3], width, draw.randrange(2))
    merge_states.check(draw, [2, 70001], 3, 0)


@on_ranks(3)
def test_the_tails_of_log_softmax_and_of_the_merge_across_ranks(device):
    draw = Draw(0, device)
    for shape, dtype, _ in tails():
        log_softmax.check(draw, draw.normal(*shape).to(dtype), draw.randrange(2), None)
    log_softmax.check(draw, draw.normal(70001, 3), 1, None)


@linear.BOTH
def test_gradients_that_overwrite_their_logits(device, native_only, is_kl):
    draw = Draw(1, device)
    for _ in range(12):
        linear.check(draw, is_kl)
