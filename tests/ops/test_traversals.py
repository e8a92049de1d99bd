"""Shapes that reach every traversal and tail, against float64. tests/sanitize.sh runs them too."""

import itertools

import pytest
import references
import test_class_losses as class_losses
import test_kl_div as kl_div
import test_log_softmax as log_softmax
import test_logsumexp as logsumexp
import test_merge_states as merge_states
import test_properties as properties
import torch
import torch.distributed as dist
from harness import DTYPES, NAN, Draw, assert_gradient, assert_value, exact, on_ranks
from shards import assert_close
from test_bad_data import assert_fault

import vcollect as vc
from vcollect import _backend, _catalog
from vcollect._catalog.logits import picked_gradient_size
from vcollect._ops.losses.backward import Gradient

pytestmark = pytest.mark.filterwarnings("ignore:reduction. 'mean' divides")

# Every remainder of a 16-byte pack and of the widest CPU vector, and both sides of a batch and of a split.
TAILS = (*range(1, 35), 63, 64, 65, 127, 129, 32767, 32769)
ROWS = 17  # one more than the widest CPU vector holds, and enough to start at every alignment
TILED_ROWS = 33  # the fewest that fill a warp, and one more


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
        ((3, 200, 1001), (1,)),  # unaligned columns, whose states start anywhere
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
    unaligned = [whole[0][:, 1:], whole[1][:, :-1].clone()]
    kl_div.check(draw, unaligned, "none", form, restride=False, wanted=(False, True))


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


class Sliced(Draw):
    """Lays out [sequences, tokens, classes] as `logits[:, :-1]` does, some way into its memory."""

    def choose_offset(self, x):
        return self.choice([0, 0, 0, 1, 4, 8])

    def restride(self, x):
        if x.ndim != 3:
            return x.detach()
        (sequences, tokens, classes), offset = x.shape, self.choose_offset(x)
        memory = x.new_full((offset + sequences * (tokens + 1) * classes,), NAN)
        return memory[offset:].view(sequences, tokens + 1, classes)[:, :-1].copy_(x).detach()


def tiles():
    """Narrow rows: each last batch, each permutation of shared memory, and one chunk to all eight."""
    for width in (2, 4, 5, 6, 7, 10, 11, 12, 13, 14, 17, 20, 28):
        yield (TILED_ROWS,), width
    for width in (1, 3, 8, 9, 15, 24, 31, 32, 64, 65, 96, 128, 200, 255, 256, 380, 513, 750):
        for rows in ((TILED_ROWS,), (2, TILED_ROWS), (700 if width < 32 else 70,)):
            yield rows, width


def test_the_tiles_of_logsumexp(device, native_only):
    draw = Sliced(0, device)
    for rows, width in tiles():
        for dtype in DTYPES:
            logsumexp.check(draw, draw.normal(*rows, width).to(dtype), (len(rows),))


@pytest.mark.parametrize("name", class_losses.NAMES)
def test_the_tiles_of_the_losses_from_logits(device, native_only, name):
    draw = Sliced(0, device)
    for rows, width in tiles():
        dtypes = draw.choice([DTYPES[:1] * 2, DTYPES[1:2] * 2, DTYPES[1::-1]])
        class_losses.check(draw, class_losses.random_case(draw, name, rows, width, dtypes))


@pytest.mark.parametrize("dtypes", [DTYPES[:2], DTYPES[1::-1]], ids=["fp32-bf16", "bf16-fp32"])
def test_tiles_whose_wider_input_starts_halfway_through_a_pack(device, native_only, dtypes):
    draw = Sliced(0, device)
    draw.choose_offset = lambda x: 16 // x.itemsize
    for width in (8, 16, 32, 104):
        case = class_losses.random_case(draw, "kl", (1, TILED_ROWS), width, dtypes)
        case.labels_or_mask = None
        class_losses.check(draw, case)


# One block, a few, and enough for two levels of the tree; in tiles, in teams, in whole blocks and in splits.
SUMMED = [((32,), 2), ((3, 65), 9), ((1200,), 8), ((4200,), 255), ((1,), 40), ((31,), 40), ((4200,), 800)]
SUMMED += [((1,), 9000), ((130,), 9000), ((1,), 70001)]
SUMMED_LONG_ROWS = {"cuda": 131, "cpu": 9}  # the CPU sums its rows with no tree


@pytest.mark.parametrize("name", ["kl", "jsd", "cross_entropy"])
def test_every_traversal_sums_its_rows(device, native_only, name):
    draw = Sliced(0, device)
    for rows, width in (*SUMMED, ((SUMMED_LONG_ROWS[device],), 70001)):
        case = class_losses.random_case(draw, name, rows, width, DTYPES[1:2] * 2)
        case.reduction, case.denominator = draw.choice(["mean", "sum"]), None
        class_losses.check(draw, case, restride=width % 2)


def test_a_fault_among_summed_rows_is_found_and_checking_changes_no_bits(device, native_only):
    logits, labels = Draw(0, device).normal(3, 400, 8), torch.ones(3, 400, dtype=torch.int64, device=device)
    unchecked = vc.cross_entropy(logits, labels)
    with vc.checked():
        assert torch.equal(vc.cross_entropy(logits, labels), unchecked)
        labels[2, 399] = 8
        with pytest.raises(ValueError, match=r"target is 8 in row \[2, 399\]"):
            vc.cross_entropy(logits, labels)
    assert device == "cpu" or vc.cross_entropy(logits, labels).isnan()


@on_ranks(2)
def test_tiles_that_leave_whole_states_or_change_the_dtype(device):
    draw, world = Draw(0, device), dist.group.WORLD
    for width in (8, 24, 18, 130, 512):
        half = slice(dist.get_rank() * width // 2, (dist.get_rank() + 1) * width // 2)
        case = class_losses.random_case(draw, "cross_entropy", (TILED_ROWS,), width, DTYPES[1:2] * 2)
        class_losses.check(draw, case, columns=half, sharding=vc.Sharding(vocab=world))
        for dtype, result in (DTYPES[:2], DTYPES[1::-1]):
            x = draw.normal(TILED_ROWS, width).to(dtype)
            value = vc.log_softmax(x[:, half].contiguous(), 1, group=world, dtype=result)
            assert_value(value, x.double().log_softmax(1)[:, half])


@pytest.mark.parametrize("name", ["kl", "cross_entropy"])
@pytest.mark.parametrize(
    "dtypes", [DTYPES[:1] * 2, DTYPES[1:2] * 2, DTYPES[1::-1]], ids=["fp32", "bf16", "mixed"]
)
def test_rows_whose_alignments_differ_by_every_amount(device, native_only, name, dtypes):
    draw = Sliced(0, device)
    draw.choose_offset = lambda _: draw.randrange(8)
    for width in (13, 1001, 1024, 9001):
        class_losses.check(draw, class_losses.random_case(draw, name, (9, 2), width, dtypes))


def test_every_last_batch_of_a_column(device, native_only):
    draw = Draw(0, device)
    for length, columns, dtype in itertools.product(range(1, 10), (8, 9, 23), DTYPES[:2]):
        logsumexp.check(draw, draw.normal(2, length, columns).to(dtype), (1,), restride=False)


def flat_beside_a_peak(*shape, dim):
    """What drifts most in a long sum. The peaks differ, so that no result can stand in for another."""
    x = torch.zeros(shape, dtype=torch.bfloat16, device="cuda")
    peaks = x.select(dim, 0)
    peaks.copy_(torch.linspace(2, 22, len(peaks), device="cuda"))
    return x


# A thread takes a second run only where the work fills the GPU, which the CPU would take too long over.
@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(101, 2**21), (195, 2**20 + 1)], ids=["cuda-aligned", "cuda-unaligned"])
def test_several_runs_down_a_column(native_only, shape):
    x = flat_beside_a_peak(*shape, dim=0)
    x[-1] += 3
    assert_value(vc.logsumexp(x, 0, dtype=torch.float32), x.double().logsumexp(0))


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["kl", "jsd"], ids=["cuda-kl", "cuda-jsd"])
def test_two_runs_along_a_row(native_only, name):
    student = flat_beside_a_peak(4400, 40001, dim=1)
    teacher = student.roll(7, 0)
    teacher[:, -9] += 9
    value = class_losses.Case(name, [student, teacher], None, {}).run([student, teacher], None)
    expected = getattr(references, name)(student[::50].double(), teacher[::50].double())
    assert_value(value[::50], expected)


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


COMPOSED = {
    "every statistic": _catalog.LogitStats(
        entropy=True, argmax=True, with_many_ids=True, with_ignored_ids=True, with_teacher=True
    ),
    "cross-entropy and KL": _catalog.TokenLoss(kl_temperature=2.0, with_ignored_labels=True),
    "weights": _catalog.WeightedCrossEntropy(
        label_smoothing=0.1, z_loss=1e-4, with_token_weight=True, with_class_weight=True
    ),
}


@pytest.mark.parametrize("operation", COMPOSED.values(), ids=COMPOSED)
def test_every_traversal_and_tail_of_a_composed_state(device, native_only, operation):
    shapes = [(3, 128256), (5, 50257), (1, 600001), (70001, 3), (9, 1500)]
    shapes += [(ROWS if width < 1000 else 2, width) for width in TAILS]
    shapes += [(*rows, width) for rows, width in tiles()]
    for seed, shape in enumerate(shapes):
        layout = properties.Layout(offset=seed % 2, step=1, gap=seed % 2, rotation=0)
        problem = properties.Problem(operation, shape, DTYPES[seed // 2 % 2], seed)
        properties.check(problem, [layout], properties.Split(), device)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tails_of_the_picks(device, backend, dtype):
    for picks in (2, 3, 31, 32, 33, 65, 257):
        draw = Draw(picks, device)
        for rows in [(), (1,), (4,), (5,), (2, 3, 3)]:
            x = draw.restride(draw.normal(*rows, 41).to(dtype)).requires_grad_()
            ids = (draw.normal(*rows, picks) * 1e3).long() % 48
            ids, wanted, wide = ids.where(ids < 41, -100), ids < 41, exact(x)
            log_p, logprob = wide.log_softmax(-1), vc.logit_stats(x, ids).logprob
            expected = log_p.gather(-1, ids * wanted) * wanted
            assert_close(logprob, expected)
            # One upstream gradient for each pick, with NaN for those that are ignored, and one for all.
            for upstream in (draw.normal(*ids.shape).where(wanted, NAN), logprob.new_ones(()).expand_as(ids)):
                (actual,) = torch.autograd.grad(logprob, x, upstream, retain_graph=True)
                counted = upstream.double().where(wanted, 0)
                (reference,) = torch.autograd.grad(expected, wide, counted, retain_graph=True)
                assert_gradient(
                    actual, reference, picked_gradient_size(log_p.exp(), ids * wanted, counted.abs())
                )


def test_one_id_decides_for_its_row_wherever_it_stands(device, backend):
    x, place = Draw(0, device).normal(67, 9), torch.eye(67, dtype=torch.bool, device=device)
    stats = vc.logit_stats(x, torch.where(place, 8, -100))
    assert_close(stats.logprob, x.double().log_softmax(-1)[:, 8].diag())
    assert_close(stats.logsumexp, x.double().logsumexp(-1))
    for row in (0, 31, 32, 66):
        ids, mask = torch.where(place, 9, 0), place[row]
        assert_fault(lambda x: vc.logit_stats(x, ids, mask=mask).logsumexp, x, rf"9 in row \[{row}\]")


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


# The fused losses' passes, without the matrix products, which compute-sanitizer cannot follow in 16 bits.
@pytest.mark.parametrize("name", ["kl", "cross_entropy"])
def test_gradients_that_overwrite_their_logits(device, native_only, monkeypatch, name):
    run, draw, overwritten = _backend.run, Draw(0, device), []

    def overwriting(request, logits, params):
        if not isinstance(request, _backend.Map):
            return run(request, logits, params)
        copies = tuple(x.clone() for x in logits)
        results = run(request._replace(overwrite=True), copies, params)
        overwritten.append(
            all(
                result is None or result.is_set_to(copy) for result, copy in zip(results, copies, strict=True)
            )
        )
        return results

    monkeypatch.setattr(_backend, "run", overwriting)
    monkeypatch.setattr(Gradient, "run_if_known", lambda *_: None)  # so that backward goes through `run`
    for rows, width, dtype in itertools.product((5, TILED_ROWS), (9, 64, 1001), DTYPES[:2]):
        class_losses.check(draw, class_losses.random_case(draw, name, (rows,), width, (dtype, dtype)))
    assert overwritten == [True] * 12


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tails_of_a_scaled_sum(device, native_only, dtype):
    draw, factor = Draw(0, device), torch.tensor(0.3, device=device)
    for size in TAILS:
        total = draw.normal(size)
        (rounded,) = _backend.run(_backend.Map("scale.forward", (0,), (dtype,)), (total,), {"factor": factor})
        assert torch.equal(rounded, (total * factor).to(dtype))
