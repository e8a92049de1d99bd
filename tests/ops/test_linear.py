"""The losses fused with the output layer."""

import contextlib

import pytest
import references
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import (
    DTYPES,
    NAN,
    Draw,
    assert_value,
    assert_within,
    counting_collectives,
    exact,
    meshes,
    mine,
    on_ranks,
    peak_gpu_bytes,
)
from test_bad_data import assert_fault
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import vcollect as vc

BOTH = pytest.mark.parametrize("is_kl", [False, True], ids=["cross_entropy", "kl"])


def layer(draw, rows, classes, size, dtype, *, bias=True):
    """Small multiples of 1/4. Their logits are exact in bf16, however a library orders its roundings."""
    shapes = [(*rows, size), (classes, size), *[(classes,)] * bias]
    return [(draw.normal(*shape) * 3).round().div(4).to(dtype) for shape in shapes]


def run(student, teacher, labels_or_mask, **options):
    """Cross-entropy if there is no teacher."""
    if len(student) == 3:
        options["bias"] = student[2]
    if not teacher:
        return vc.linear_cross_entropy(*student[:2], labels_or_mask, **options)
    return vc.linear_kl_div(
        *student[:2],
        *teacher[:2],
        teacher_bias=teacher[2] if teacher[2:] else None,
        mask=labels_or_mask,
        **options,
    )


def simple(device, is_kl, dtype=torch.float32, rows=(10,)):
    draw = Draw(0, device)
    student = [x.requires_grad_() for x in layer(draw, rows, 24, 8, dtype)]
    return (
        student,
        layer(draw, rows, 24, 16, dtype) if is_kl else [],
        torch.ones(rows, dtype=torch.int64, device=device),
    )


def check(draw, is_kl, batch=None, vocab=None):
    rows, classes, pad = (
        (draw.choice([0, 1, 7, 12]), *[3] * draw.randint(0, 1)),
        draw.choice([2, 13, 64]),
        draw.choice([0, 0, 5]),
    )
    dtype = draw.choice(DTYPES)
    student = layer(draw, rows, classes, draw.choice([1, 8, 11]), dtype, bias=draw.random() < 0.5)
    teacher = (
        layer(draw, rows, classes, 16, draw.choice(DTYPES[:2]), bias=draw.random() < 0.5) if is_kl else []
    )
    counts = draw.normal(*rows) < draw.choice([9, 0.5])
    if is_kl:
        options, labels_or_mask = (
            {"temperature": draw.choice([1, 2.5]), "reverse": draw.random() < 0.4},
            counts,
        )
    else:
        options = {"label_smoothing": draw.choice([0, 0.1]), "ignore_index": draw.choice([-100, -1])}
        labels_or_mask = torch.where(
            counts, (draw.normal(*rows).abs() * 99).long() % classes, options["ignore_index"]
        )
    reduction = draw.choice(["mean", "sum", "none"])
    denominator = draw.choice([None, 3]) if reduction == "mean" else None
    divisor = (denominator or max(1, counts.sum().item())) if reduction == "mean" else 1

    def logits_of(tensors):
        return exact(F.linear(*[x.double() for x in tensors]))

    logits = logits_of(student)
    losses = (
        references.kl(logits, logits_of(teacher), **options) * counts
        if is_kl
        else references.cross_entropy(logits, labels_or_mask, **options)
    )
    expected = losses if reduction == "none" else losses.sum() / divisor
    upstream = draw.normal(*expected.shape)
    (grad_logits,) = torch.autograd.grad(expected, logits, upstream.double())
    # This gradient is rounded to the layer's dtype, as on its way into the backward of F.linear.
    error = (
        torch.finfo(dtype).eps * grad_logits.abs()
        + 1e-5 * upstream.abs()[..., None] / divisor * (1 + losses.detach()[..., None])
        + (6e-8 if dtype is torch.float16 else 0)
    )

    my_rows = slice(None) if batch is None else mine(draw.bounds(rows[0], batch.size()), batch)
    columns = slice(0, None) if vocab is None else mine(draw.bounds(classes + pad, vocab.size()), vocab)
    grad_sync = draw.choice(["sum", "mean"])
    sharding = vc.Sharding(
        vocab=vocab,
        batch=batch,
        vocab_start=columns.start,
        vocab_size=classes if pad else None,
        grad_sync=grad_sync,
    )

    def my_classes(x, fill):
        return torch.cat([x, x.new_full((pad, *x.shape[1:]), fill)])[columns]

    def shards(tensors):
        hidden = [x.masked_fill(~counts[..., None], NAN)[my_rows] for x in tensors[:1]]
        return [draw.restride(x) for x in hidden + [my_classes(x, NAN) for x in tensors[1:]]]

    ours, theirs = shards(student), [x.requires_grad_() for x in shards(teacher)]
    for x, wanted in zip(ours, draw.choice([(1, 1, 1), (1, 1, 1), (1, 0, 0), (0, 1, 0)]), strict=False):
        x.requires_grad_(bool(wanted))
    options |= {
        "reduction": reduction,
        "denominator": denominator,
        "sharding": sharding,
        "chunk_size": draw.choice([None, 1, 4, 5]),
    }
    part = my_rows if reduction == "none" else ...
    with vc.checked() if draw.random() < 0.2 else contextlib.nullcontext():
        value = run(ours, theirs, labels_or_mask[my_rows], **options)
    value.backward(upstream[part])
    assert value.dtype == torch.float32
    assert_value(value, expected[part], 1 if reduction == "none" else counts.sum().item() / divisor)
    assert all(x.grad is None for x in theirs)
    with torch.no_grad():
        assert torch.equal(run(ours, theirs, labels_or_mask[my_rows], **options), value)

    def through_layer(grad_logits, hidden, weight):
        flat = grad_logits[my_rows].reshape(-1, classes)
        grad_weight = flat.T @ hidden[my_rows].reshape(len(flat), weight.shape[1])
        return grad_logits[my_rows] @ weight, my_classes(grad_weight, 0), my_classes(flat.sum(0), 0)

    factor = batch.size() if batch is not None and grad_sync == "mean" and reduction != "none" else 1
    wide = [x.double() for x in student[:2]]
    for x, gradient, bound in zip(
        ours,
        through_layer(grad_logits * factor, *wide),
        through_layer(error * factor, *map(abs, wide)),
        strict=False,
    ):
        if x.requires_grad:
            assert x.grad.dtype == dtype
            assert_within(x.grad, gradient, bound + torch.finfo(dtype).eps * gradient.abs())


@BOTH
def test_any_shape_stride_dtype_and_option(device, backend, is_kl):
    draw = Draw(0, device)
    for _ in range(100):
        check(draw, is_kl)


@on_ranks(1, 2, 3, 4)
def test_any_split_with_any_numbers_of_chunks(device):
    draw = Draw(dist.get_world_size(), device)
    for batch, vocab in meshes():
        for is_kl in (False, True) * 5:
            check(draw, is_kl, batch, vocab)


@on_ranks(4)
def test_one_gather_and_one_sum_for_each_chunk_and_one_sum_of_the_batch(device):
    batch, vocab = meshes()[1]
    student, teacher, labels_or_mask = simple(device, True, rows=(10 if batch.rank() else 3,))
    options = {"chunk_size": 4, "sharding": vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum")}
    found = []
    for reduce_hidden_grad in (True, False):
        with counting_collectives() as calls:
            loss = run(student, teacher, labels_or_mask, reduce_hidden_grad=reduce_hidden_grad, **options)
            found.append(torch.autograd.grad(loss, student[0])[0])
        of_chunk = ["gather", *["total"] * reduce_hidden_grad]
        assert [name for name, _ in calls] == of_chunk * (3 if batch.rank() else 1) + ["total"]
    torch.testing.assert_close(found[0], 2 * found[1])  # the two ranks of vocab hold equal shards


class Work(TorchDispatchMode):
    """Counts matrix products, and notes the shapes of the fp32 tensors that are made."""

    def __init__(self):
        super().__init__()
        self.products, self.shapes = 0, set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        self.products += "mm" in operator.__name__
        if isinstance(result, torch.Tensor) and "empty" in operator.__name__:
            self.shapes.add(tuple(result.shape))
        return result


@BOTH
@pytest.mark.parametrize("dtype", DTYPES[:2])
def test_no_product_is_computed_twice_or_for_nothing(device, native_only, is_kl, dtype):
    student, teacher, labels_or_mask = simple(device, is_kl, dtype)
    for wanted, grad_mode, more in [
        ((True, True), True, 2),
        ((True, False), True, 1),
        ((False, True), True, 1),
        ((True, True), False, 0),
    ]:
        leaves = [x.detach().requires_grad_(needed) for x, needed in zip(student, wanted, strict=False)]
        with Work() as work, torch.set_grad_enabled(grad_mode):
            loss = run(leaves, teacher, labels_or_mask, chunk_size=5)
            if grad_mode:
                loss.backward()
        assert work.products == 2 * (1 + is_kl + more)
        assert ((24, 8) in work.shapes) == (wanted[1] and grad_mode)


def test_weight_gradients_accumulate_in_fp32(device, native_only):
    hidden = torch.ones(1000, 8, dtype=torch.bfloat16, device=device)
    weight, bias = (hidden.new_zeros(shape).requires_grad_() for shape in ((8, 8), (8,)))
    labels = torch.zeros(1000, dtype=torch.int64, device=device)
    vc.linear_cross_entropy(hidden, weight, labels, bias=bias, chunk_size=1, reduction="sum").backward()
    assert weight.grad[1, 0] == bias.grad[1] == 125  # a bf16 sum would stop at 32


@BOTH
@pytest.mark.parametrize("dtype", DTYPES[1:])
def test_autocast_and_gradscaler_work_as_with_the_plain_layer(device, backend, is_kl, dtype):
    student, teacher, labels_or_mask = simple(device, is_kl)
    scaler, found = torch.amp.GradScaler(device, init_scale=2.0**30), []
    for fused in (True, False):
        leaves = [x.detach().requires_grad_() for x in student]
        with torch.autocast(device, dtype):
            # Without the scale, the fp16 gradient of every logit would underflow under this denominator.
            if fused:
                loss = run(leaves, teacher, labels_or_mask, denominator=2**30, chunk_size=4)
            elif is_kl:
                loss = vc.kl_div_with_logits(F.linear(*leaves), F.linear(*teacher), denominator=2**30)
            else:
                loss = vc.cross_entropy(F.linear(*leaves), labels_or_mask, denominator=2**30)
            scaler.scale(loss).backward()
        found.append([loss * 2**30, *[x.grad for x in leaves]])
    assert all(x.dtype == torch.float32 and x.abs().max() > 0.1 for x in found[0])
    torch.testing.assert_close(*found, rtol=torch.finfo(dtype).eps, atol=torch.finfo(dtype).eps)


@BOTH
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_autograd_features(device, is_kl, reduction):
    student, teacher, labels_or_mask = simple(device, is_kl, torch.float64, rows=(3,))

    def loss(*student):
        return run(student, teacher, labels_or_mask, chunk_size=2, reduction=reduction)

    assert torch.autograd.gradcheck(loss, student, fast_mode=True)  # which also runs backward twice
    expected = torch.autograd.grad(loss(*student).sum(), student, create_graph=True)
    torch.testing.assert_close(
        torch.autograd.grad(checkpoint(loss, *student, use_reentrant=False).sum(), student), expected
    )
    with pytest.raises(RuntimeError, match="double backward"):
        expected[0].sum().backward()


@on_ranks(2)
def test_the_default_chunks_are_the_same_whatever_a_rank_holds_or_trains(device):
    hidden, labels = (
        torch.zeros(9000, 4, device=device, requires_grad=True),
        torch.zeros(9000, dtype=torch.int64, device=device),
    )
    weight = hidden.new_zeros(5 - 4 * dist.get_rank(), 4).requires_grad_(dist.get_rank() == 1)
    loss = vc.linear_cross_entropy(
        hidden, weight, labels, sharding=vc.Sharding(vocab=dist.group.WORLD, vocab_start=5 * dist.get_rank())
    )
    loss.backward()
    assert loss.exp().item() == pytest.approx(6, rel=1e-5)


def test_the_teacher_may_come_from_inference_mode(device):
    student, teacher, labels_or_mask = simple(device, True)
    with torch.inference_mode():
        inferred = [x.clone() for x in teacher]
    torch.testing.assert_close(
        *[
            torch.autograd.grad(run(student, x, labels_or_mask, reduction="none").sum(), student)
            for x in (teacher, inferred)
        ]
    )


@BOTH
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_it_runs_inside_a_compiled_function(is_kl, reduction):
    student, teacher, labels_or_mask = simple("cpu", is_kl)
    losses = [
        f(student, teacher, labels_or_mask, chunk_size=4, reduction=reduction).sum()
        for f in (run, torch.compile(run, backend="aot_eager"))
    ]
    torch.testing.assert_close(*[(loss, torch.autograd.grad(loss, student)) for loss in losses])


H, W, Y = torch.zeros(3, 4), torch.zeros(5, 4), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: vc.linear_cross_entropy(H, W.T, Y), ValueError, r"weight has shape \(4, 5\); expected"),
        (lambda: vc.linear_cross_entropy(H, W, Y, bias=W[0]), ValueError, r"bias has shape \(4,\)"),
        (lambda: vc.linear_cross_entropy(H, W.bfloat16(), Y), TypeError, "expected one dtype"),
        (lambda: vc.linear_cross_entropy(H, W, Y[:2]), ValueError, r"target has shape \(2,\)"),
        (lambda: vc.linear_cross_entropy(H, W, Y, chunk_size=0), ValueError, "chunk_size is 0"),
        (
            lambda: vc.linear_kl_div(H, W, H, W[:4]),
            ValueError,
            r"teacher_weight.T \(3, 4\); expected one shape",
        ),
        (lambda: vc.linear_kl_div(H, W, H.to("meta"), W), ValueError, "teacher_hidden is on meta"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_ranks(4)
def test_a_fault_in_one_chunk_leaves_no_rank_waiting(device):
    batch, vocab = meshes()[1]
    (hidden, weight, _), _, labels = simple(device, False)
    labels[1], weight = 99 if batch.rank() else 1, weight + vocab.rank()
    options = {"chunk_size": 3, "sharding": vc.Sharding(vocab=vocab, batch=batch, grad_sync="sum")}
    assert_fault(
        lambda x: vc.linear_cross_entropy(x, weight, labels, **options),
        hidden.detach(),
        "target is 99",
        here=batch.rank(),
    )
    with vc.checked(), pytest.raises(ValueError, match="disagree on hidden"):
        vc.linear_cross_entropy(hidden + vocab.rank(), weight, labels * 0, **options)
    with vc.checked(), pytest.raises(ValueError, match="disagree on chunk_size"):
        vc.linear_cross_entropy(hidden, weight, labels * 0, **options | {"chunk_size": 3 + vocab.rank()})


@pytest.mark.gpu
@BOTH
def test_only_one_chunk_of_logits_exists_and_nothing_waits(native_only, is_kl):
    draw = Draw(0, "cuda")
    student, teacher = (layer(draw, (8, 1025), 32000, 64, torch.bfloat16, bias=False) for _ in range(2))
    for tensors in (student, teacher):
        tensors[0] = tensors[0][:, :-1]
    leaves, labels_or_mask = (
        [x.requires_grad_() for x in student],
        torch.ones(8, 1024, dtype=torch.int64, device="cuda"),
    )

    def step():
        torch.autograd.grad(run(leaves, teacher * is_kl, labels_or_mask, chunk_size=1024), leaves)

    assert peak_gpu_bytes(step) < (1.4 + is_kl) * 1024 * 32000 * 2
    torch.cuda.set_sync_debug_mode("error")
    try:
        step()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
@pytest.mark.parametrize("trains_weight", [False, True])
def test_default_chunks_take_at_most_608_mib_beyond_the_gradients_sums(native_only, trains_weight):
    hidden, weight = (
        torch.randn(rows, 2304, dtype=torch.bfloat16, device="cuda") / 8 for rows in (9000, 128256)
    )
    leaves = [hidden.requires_grad_(), weight.requires_grad_(trains_weight)][: 1 + trains_weight]
    teacher = hidden.detach(), weight.detach()
    peak = peak_gpu_bytes(lambda: torch.autograd.grad(vc.linear_kl_div(hidden, weight, *teacher), leaves))
    sums = hidden.nbytes + 2 * weight.nbytes * trains_weight
    assert 500 < (peak - sums) / 2**20 < 608
