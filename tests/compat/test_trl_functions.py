"""What the patch puts in the place of TRL's two functions, beside those, in value and gradient."""

import contextlib
import functools
import math

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
import trl_functions
from harness import Draw, exact
from libraries import require
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import vcollect as vc
from vcollect.compat._trl import layer as trl_layer
from vcollect.compat._trl.divergence import chunked_divergence_loss
from vcollect.compat._trl.log_probs import chunked_log_probs

F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
CLASSES, WIDTH, TEACHER_WIDTH, TILE = 1003, 64, 96, 512
EVERYTHING = "entropy", "log_sum_sq_probs", "mean_logits", "is_top1"
RESULTS = "log_probs", *EVERYTHING, "score_log_probs"


@pytest.fixture
def trl():
    require("trl")
    return trl_functions.load()


@pytest.fixture(params=["one chunk", "chunks"])
def chunks(request, monkeypatch):
    """Logits that are one chunk are kept for backward, and others not. Gives the numbers of rows to try."""
    if request.param == "one chunk":
        return [70, 1, 0, 45]
    monkeypatch.setattr(trl_layer, "LinearLogits", functools.partial(vc.LinearLogits, chunk_size=32))
    return [71, 97]


def layer(
    draw, rows, width=WIDTH, dtypes=(F32, F32), bias=False, autocast=None, frozen=False, classes=CLASSES
):
    """Hidden states, a weight and any bias, whose sums are exact in fp32.

    So every implementation rounds the logits alike and finds the same ties. TRL rounds once more as it adds a
    bias, so with one the logits are exact in bf16 too.
    """
    steps = (2, 4, 8) if bias else (32, 64)
    shapes, spreads = ((*rows, width), (classes, width), (classes,)), (1, 0.25, 1)
    tensors = [(draw.normal(*a) * b * c).round() / c for a, b, c in zip(shapes, spreads, steps, strict=False)]
    if autocast is not None:  # digits that only the cast takes away
        tensors[:2] = [x * (1 + 2**-13) for x in tensors[:2]]
    hidden, *parameters = tensors
    parameters = [x.to(dtypes[1]).requires_grad_(not frozen) for x in parameters]
    return [hidden.to(dtypes[0]).requires_grad_(), *parameters, None][:3]


def casting(device, dtype):
    return contextlib.nullcontext() if dtype is None else torch.autocast(device, dtype)


def gradients(results, upstream, inputs):
    trained = [x for x in inputs if x is not None and x.requires_grad]
    loss = sum((results[at] * factor).sum() for at, factor in upstream.items())
    return torch.autograd.grad(loss, trained)


def assert_same_values(ours, theirs, name, atol=2e-5):
    assert (ours is None) == (theirs is None), name
    if ours is not None:
        assert ours.requires_grad == theirs.requires_grad, name
        torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=atol, msg=lambda text: f"{name}: {text}")


def assert_same_gradients(ours, theirs, dtypes):
    """Each side rounds the logits' gradient to the narrowest of `dtypes`, and then the products of that."""
    rounding = max(2 * torch.finfo(dtype).eps for dtype in dtypes if dtype is not None)
    for actual, expected in zip(ours, theirs, strict=True):
        largest = expected.abs().max().item() if expected.numel() else 0
        torch.testing.assert_close(actual, expected, rtol=0, atol=max(rounding, 2e-5) * largest)


def some_ids(draw, rows, count):
    """Ids that often repeat, with padding among them."""
    ids = torch.randint(-6, 24, (rows, count), generator=draw.generator).to(draw.device)
    return (ids * 43).clamp(min=-1)


def log_prob_inputs(draw, rows, *, support=None, score=False, **of_layer):
    tensors = layer(draw, (rows,), **of_layer)
    targets = torch.randint(len(tensors[1]), (rows,), generator=draw.generator).to(draw.device)
    targets[::2] = F.linear(*[x if x is None else x.double() for x in tensors]).argmax(1)[::2]
    support_ids = score_ids = None
    if support is not None:
        support_ids = some_ids(draw, rows, 9)
        if support == "with the target":
            support_ids[:, 4] = targets
            support_ids[2:3] = targets[2:3, None]  # a token that was forced
        else:
            support_ids[2:3] = -1
    if score:
        score_ids = some_ids(draw, rows, 5) if support is None else support_ids[:, 2:7].clone()
    return tensors, targets, support_ids, score_ids


LOG_PROB_CASES = {
    "fp32": {},
    "fp64": {"dtypes": (F64, F64)},
    "bf16": {"dtypes": (BF16, BF16)},
    "fp16": {"dtypes": (F16, F16)},
    "only log_probs": {"dtypes": (BF16, BF16), "outputs": ("log_probs",)},
    "as SFT": {"dtypes": (BF16, BF16), "outputs": ("log_probs", "entropy", "is_top1"), "upstream": (0,)},
    "frozen": {"dtypes": (BF16, BF16), "frozen": True, "upstream": (0,)},
    "frozen, with an entropy bonus": {"dtypes": (BF16, BF16), "frozen": True},
    "autocast": {"autocast": BF16, "temperature": 0.7},
    "autocast of a bf16 model": {"dtypes": (F32, BF16), "autocast": BF16, "bias": True},
    "cast_lm_head_to_fp32": {"dtypes": (F32, BF16), "bias": True},
    "an fp32 weight": {"dtypes": (BF16, F32)},
    "bias and scale": {"bias": True, "scale": 0.5, "temperature": 1.3},
    "softcap": {"bias": True, "scale": 1.5, "softcap": 5.0, "temperature": 0.7},
    "softcap in bf16": {"dtypes": (BF16, BF16), "softcap": 30.0},
    "scale 0": {"bias": True, "scale": 0.0},
    "negative scale": {"bias": True, "scale": -0.5},
    "support": {"support": "with the target", "temperature": 0.7},
    "support in bf16": {"support": "with the target", "dtypes": (BF16, BF16), "frozen": True},
    "support without the target": {"support": "any"},
    "score": {"score": True, "bias": True},
    "score and support": {"score": True, "support": "with the target", "softcap": 5.0, "scale": 1.5},
}


@pytest.mark.parametrize("case", LOG_PROB_CASES)
def test_the_log_probs_are_trls(trl, device, chunks, case, request):
    options, draw = dict(LOG_PROB_CASES[case]), Draw(0, device)
    temperature, outputs = options.pop("temperature", 1.0), options.pop("outputs", EVERYTHING)
    softcap, scale = options.pop("softcap", None), options.pop("scale", 1.0)
    used, autocast = options.pop("upstream", (0, 1, 5)), options.get("autocast")
    dtypes = *options.get("dtypes", (F32, F32)), autocast
    if F64 not in dtypes:  # which the kernels do not serve
        request.getfixturevalue("native_only")
    for rows in chunks:  # on a GPU, TRL passes only the rows that count, so their number changes
        tensors, targets, *ids = log_prob_inputs(draw, rows, **options)
        arguments = *tensors, targets, temperature, TILE, softcap, scale, outputs, *ids
        with casting(device, autocast):
            ours, theirs = chunked_log_probs(*arguments), trl.log_probs(*arguments)
            with torch.no_grad():
                evaluated = chunked_log_probs(*arguments)
        for name, actual, again, expected in zip(RESULTS, ours, evaluated, theirs, strict=True):
            atol = 2e-5
            if name == "mean_logits":  # TRL's is the mean of rounded logits, whose size is about 2
                atol += 4 * torch.finfo(autocast or dtypes[0]).eps / math.sqrt(CLASSES)
            assert_same_values(actual, expected, name, atol)
            assert_same_values(again, None if expected is None else expected.detach(), name, atol)
        upstream = {at: draw.normal(*ours[at].shape) for at in used if ours[at] is not None}
        assert_same_gradients(*[gradients(x, upstream, tensors) for x in (ours, theirs)], dtypes)


def dense(tensors, scale, softcap, temperature):
    logits = F.linear(*tensors) * scale
    return (logits if softcap is None else softcap * (logits / softcap).tanh()) / temperature


@pytest.mark.parametrize("softcap", [None, 5.0])
@pytest.mark.parametrize("support", [None, "with the target"])
def test_the_log_probs_are_those_of_float64(device, softcap, support):
    draw = Draw(1, device)
    tensors, targets, support_ids, score_ids = log_prob_inputs(
        draw, 40, bias=True, support=support, score=True
    )
    ours = chunked_log_probs(*tensors, targets, 0.7, TILE, softcap, 1.5, EVERYTHING, support_ids, score_ids)

    wide = [exact(x) for x in tensors]
    logits = allowed = dense(wide, 1.5, softcap, 0.7)
    if support is not None:
        is_member = (torch.arange(CLASSES, device=device)[:, None] == support_ids[:, None]).any(-1)
        allowed = logits.masked_fill(~is_member, -math.inf)
    log_p, p = allowed.log_softmax(1), logits.softmax(1)
    expected = (
        log_p.gather(1, targets[:, None])[:, 0],
        -(p * p.log()).sum(1),
        p.detach().square().sum(1).log(),
        logits.detach().mean(1),
        logits.argmax(1) == targets,
        log_p.gather(1, score_ids.clamp(min=0)).masked_fill(score_ids < 0, 0),
    )
    for name, actual, value in zip(RESULTS, ours, expected, strict=True):
        assert_same_values(actual, value.to(actual.dtype), name)
    upstream = {at: draw.normal(*ours[at].shape) for at in (0, 1, 5)}
    of_float64 = [x.float() for x in gradients(expected, upstream, wide)]
    assert_same_gradients(gradients(ours, upstream, tensors), of_float64, [F32])


@pytest.mark.parametrize("support", [False, True])
def test_a_confident_row_keeps_its_digits_as_in_trl(trl, device, support):
    hidden, weight, bias = layer(Draw(2, device), (4,), bias=True)
    with torch.no_grad():
        bias[7] += 40
    targets = torch.full((4,), 7, device=device)
    ids = torch.arange(5, 10, device=device).expand(4, 5) if support else None
    arguments = hidden, weight, bias, targets, 1.0, TILE, None, 1.0, (), ids, None
    ours, theirs = chunked_log_probs(*arguments)[0], trl.log_probs(*arguments)[0]
    assert ((theirs < 0) & (theirs > -1e-9)).all()
    torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=0)
    assert_same_gradients(*[torch.autograd.grad(x.sum(), (hidden, weight)) for x in (ours, theirs)], [F32])


def divergence_arguments(student, teacher, mask, beta, **options):
    biases = {"student_lm_head_bias": student[2], "teacher_lm_head_bias": teacher[2]}
    return (student[0], teacher[0], student[1], teacher[1], mask, beta), {**biases, **options}


TRANSFORMS = {
    "student_logit_scale": 1.5,
    "teacher_logit_scale": 0.5,
    "student_final_logit_softcapping": 5.0,
    "teacher_final_logit_softcapping": 8.0,
    "temperature": 0.7,
}
DIVERGENCE_CASES = {  # the student's layer, the teacher's, and the function's options
    "fp32": ({}, {}, {}),
    "bf16": ({"dtypes": (BF16, BF16)}, {"dtypes": (BF16, BF16)}, {"num_items_in_batch": 7}),
    "fp16": ({"dtypes": (F16, F16)}, {"dtypes": (F16, F16)}, {"num_items_in_batch": 1}),
    "frozen": ({"dtypes": (BF16, BF16), "frozen": True}, {"dtypes": (BF16, BF16)}, {}),
    "autocast": ({"autocast": BF16}, {"autocast": BF16, "dtypes": (F32, BF16)}, {}),
    "a bf16 teacher": ({}, {"dtypes": (BF16, BF16)}, {"num_items_in_batch": torch.tensor(90)}),
    "an fp32 teacher": ({"dtypes": (BF16, BF16)}, {}, {}),
    "weights of other dtypes": ({"dtypes": (F32, BF16)}, {"dtypes": (BF16, F32)}, {}),
    "transforms": ({"bias": True}, {"bias": True}, TRANSFORMS),
    "scale 0": ({"bias": True}, {}, {"student_logit_scale": 0.0}),
    "the teacher's scale 0": ({}, {"bias": True}, {"teacher_logit_scale": 0.0}),
}


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
@pytest.mark.parametrize("case", DIVERGENCE_CASES)
def test_the_divergence_is_trls(trl, device, native_only, chunks, case, beta):
    (of_student, of_teacher, options), draw = DIVERGENCE_CASES[case], Draw(3, device)
    autocast = of_student.get("autocast")
    for rows in chunks:
        student = layer(draw, (2, 50), **of_student)
        teacher = layer(draw, (2, 50), TEACHER_WIDTH, **of_teacher)
        mask = (torch.randperm(100, generator=draw.generator) < rows).view(2, 50).long().to(device)
        arguments, keywords = divergence_arguments(student, teacher, mask, beta, **options)
        with casting(device, autocast):
            ours, theirs = [f(*arguments, **keywords) for f in (chunked_divergence_loss, trl.divergence)]
        for name, actual, expected in zip(("loss", "entropy", "count"), ours, theirs, strict=True):
            assert_same_values(actual, expected, name)
        assert torch.autograd.grad(ours[0], teacher[:2], allow_unused=True, retain_graph=True) == (None, None)
        dtypes = *of_student.get("dtypes", (F32,)), autocast
        assert_same_gradients(*[gradients(x, {0: 3.0}, student) for x in (ours, theirs)], dtypes)


@pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])
def test_the_divergence_is_that_of_float64(device, beta):
    draw = Draw(4, device)
    student, teacher = layer(draw, (2, 20), bias=True), layer(draw, (2, 20), TEACHER_WIDTH, bias=True)
    mask = draw.normal(2, 20) > -0.5
    arguments, keywords = divergence_arguments(student, teacher, mask, beta, **TRANSFORMS)
    ours = chunked_divergence_loss(*arguments, **keywords)

    wide = [exact(x) for x in student]
    q = dense(wide, 1.5, 5.0, 0.7).softmax(-1)[mask]
    p = dense([x.detach().double() for x in teacher], 0.5, 8.0, 0.7).softmax(-1)[mask]
    mixture = beta * p + (1 - beta) * q
    of_p, of_q = [(x * (x / mixture).log()).sum(1).mean() for x in (p, q)]
    loss = {0: of_p, 1: of_q}.get(beta, beta * of_p + (1 - beta) * of_q)
    assert_same_values(ours[0], loss.float(), "loss")
    assert_same_values(ours[1], -(q * q.log()).sum().detach().float(), "entropy")
    of_float64 = [x.float() for x in torch.autograd.grad(loss, wide)]
    assert_same_gradients(torch.autograd.grad(ours[0], student), of_float64, [F32])


@pytest.mark.gpu
@pytest.mark.parametrize("frozen", [False, True])
def test_a_real_vocabulary_takes_the_plans_for_large_layers(trl, native_only, frozen):
    draw, sizes = Draw(9, "cuda"), {"width": 128, "classes": 50257, "dtypes": (BF16, BF16)}
    for rows in (3001, 12345):
        tensors, targets, *_ = log_prob_inputs(draw, rows, frozen=frozen, **sizes)
        arguments = *tensors, targets, 0.7, 32768, None, 1.0, ("entropy", "is_top1"), None, None
        ours, theirs = chunked_log_probs(*arguments), trl.log_probs(*arguments)
        for name, actual, expected in zip(RESULTS, ours, theirs, strict=True):
            assert_same_values(actual, expected, name, atol=1e-4)  # of fp32 sums over 50 times the classes
        upstream = {0: draw.normal(rows)}
        assert_same_gradients(*[gradients(x, upstream, tensors) for x in (ours, theirs)], [BF16])

        student, teacher = layer(draw, (1, rows), frozen=frozen, **sizes), layer(draw, (1, rows), **sizes)
        for beta in (0.0, 0.3, 1.0):
            arguments, _ = divergence_arguments(student, teacher, draw.normal(1, rows) > -1, beta)
            ours, theirs = chunked_divergence_loss(*arguments), trl.divergence(*arguments)
            for name, actual, expected in zip(("loss", "entropy", "count"), ours, theirs, strict=True):
                assert_same_values(actual, expected, name)
            assert_same_gradients(*[gradients(x, {0: 1.0}, student) for x in (ours, theirs)], [BF16])


def test_the_log_probs_compile_whole_for_any_number_of_rows(trl):
    compiled = torch.compile(chunked_log_probs, backend="aot_eager", fullgraph=True)
    draw = Draw(10)
    for rows in (20, 33):
        tensors, targets, *_ = log_prob_inputs(draw, rows)
        arguments = *tensors, targets, 1.0, TILE, None, 1.0, EVERYTHING, None, None
        ours, theirs = compiled(*arguments), trl.log_probs(*arguments)
        for name, actual, expected in zip(RESULTS, ours, theirs, strict=True):
            assert_same_values(actual, expected, name)
        upstream = {0: draw.normal(rows)}
        assert_same_gradients(*[gradients(x, upstream, tensors) for x in (ours, theirs)], [F32])


@pytest.mark.ranks(2)
def test_the_divergence_gathers_fsdps_weights_as_trl_does(trl):
    mesh, draw = init_device_mesh("cpu", (2,)), Draw(5)
    student, teacher = layer(draw, (2, 5), bias=True), layer(draw, (2, 5), TEACHER_WIDTH, (BF16, F32))
    for tensors in (student, teacher):
        tensors[1:] = [x if x is None else distribute_tensor(x, mesh, [Shard(0)]) for x in tensors[1:]]
    mask = torch.arange(10).view(2, 5) < 7 * dist.get_rank()  # rank 0 has no rows
    arguments, keywords = divergence_arguments(student, teacher, mask, 1.0)
    ours, theirs = [f(*arguments, **keywords) for f in (chunked_divergence_loss, trl.divergence)]
    for name, actual, expected in zip(("loss", "entropy", "count"), ours, theirs, strict=True):
        assert_same_values(actual, expected, name)
    grads = [gradients(x, {0: 1.0}, student) for x in (ours, theirs)]
    assert [x.placements for x in grads[0][1:]] == [x.placements for x in grads[1][1:]]
    assert_same_gradients(*[[hidden, *[x.to_local() for x in rest]] for hidden, *rest in grads], [F32])


def test_what_cannot_give_trls_result_is_refused_by_name():
    draw = Draw(6)
    student, teacher, mask = layer(draw, (1, 4)), layer(draw, (1, 4)), torch.ones(1, 4)
    of_rows = student[0][0], student[1], None, torch.arange(4)
    with pytest.raises(ValueError, match="softcap is 0"):
        chunked_log_probs(*of_rows, 1.0, TILE, 0.0)
    with pytest.raises(ValueError, match="temperature is -1"):
        chunked_log_probs(*of_rows, -1.0, TILE)
    with pytest.raises(ValueError, match="beta is 2"):
        chunked_divergence_loss(*divergence_arguments(student, teacher, mask, 2.0)[0])

    student[1].ds_status = "available"  # by which TRL, too, knows a parameter of ZeRO-3
    with pytest.raises(NotImplementedError, match="ZeRO-3"):
        chunked_log_probs(*of_rows, 1.0, TILE)
    for pair in ((student, teacher), (teacher, student)):
        with pytest.raises(NotImplementedError, match="ZeRO-3"):
            chunked_divergence_loss(*divergence_arguments(*pair, mask, 1.0)[0])


class Products(TorchDispatchMode):
    """Counts the work of matrix products, in units of one product of all the rows with a whole weight."""

    def __init__(self, rows):
        super().__init__()
        self.count, self._unit = 0, rows * CLASSES * WIDTH

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if "mm" in operator.__name__:
            self.count += args[-2].numel() * args[-1].shape[1] / self._unit
        return operator(*args, **(kwargs or {}))


def products_of(call, rows):
    with Products(rows) as products:
        if (result := call()[0]).requires_grad:
            result.sum().backward()
    return round(products.count, 1)


@pytest.mark.parametrize("chunks", ["chunks"], indirect=True)
@pytest.mark.parametrize(
    ("outputs", "softcap", "more"),
    [
        (("entropy", "is_top1", "mean_logits"), None, 0),
        (("entropy", "is_top1"), 5.0, 0),
        (("mean_logits",), 5.0, 1),
        (("log_sum_sq_probs",), None, 1),
    ],
)
def test_the_log_probs_take_the_products_that_the_manual_says(trl, chunks, outputs, softcap, more):
    rows = chunks[0]
    for frozen, grad_mode, ours, theirs in ((False, True, 4, 4), (True, True, 2, 3), (False, False, 1, 1)):
        tensors, targets, *_ = log_prob_inputs(Draw(7), rows, frozen=frozen)
        arguments = *tensors, targets, 1.0, TILE, softcap, 1.0, outputs, None, None
        with torch.set_grad_enabled(grad_mode):
            assert products_of(lambda: chunked_log_probs(*arguments), rows) == ours + more
            assert products_of(lambda: trl.log_probs(*arguments), rows) == theirs


@pytest.mark.parametrize(
    ("chunks", "options", "differentiated", "expected"),
    [
        ("one chunk", {}, 0, 3),
        ("chunks", {"frozen": True}, 1, 4),
        ("chunks", {"frozen": True, "dtypes": (F16, F16)}, 0, 3),
        ("chunks", {"frozen": True, "support": "with the target", "score": True}, 0, 3),
        ("chunks", {"support": "with the target", "score": True}, 0, 4),
    ],
    indirect=["chunks"],
)
def test_the_other_cases_take_the_products_that_the_manual_says(chunks, options, differentiated, expected):
    tensors, targets, *ids = log_prob_inputs(Draw(7), chunks[0], **options)
    arguments = *tensors, targets, 1.0, TILE, None, 1.0, ("entropy",), *ids
    assert products_of(lambda: chunked_log_probs(*arguments)[differentiated:], chunks[0]) == expected


@pytest.mark.parametrize("chunks", ["chunks"], indirect=True)
@pytest.mark.parametrize(("beta", "ours", "theirs"), [(0.0, 4, 7.8), (1.0, 5, 7.8), (0.3, 5, 9.6)])
def test_the_divergence_takes_the_products_that_the_manual_says(trl, chunks, monkeypatch, beta, ours, theirs):
    # TRL keeps one tile of each model's logits from pass to pass, which here is a tenth of a product.
    kernels = trl.divergence.__globals__["ChunkedDivergenceFunction"].forward.__globals__
    monkeypatch.setitem(kernels, "VOCAB_CHUNK_SIZE", 101)
    draw, rows = Draw(8), chunks[0]
    for frozen in (False, True):
        student, teacher = layer(draw, (1, rows), frozen=frozen), layer(draw, (1, rows))
        arguments, _ = divergence_arguments(student, teacher, torch.ones(1, rows), beta)
        assert products_of(lambda: chunked_divergence_loss(*arguments), rows) == ours - frozen
        assert products_of(lambda: trl.divergence(*arguments), rows) == round(theirs - frozen, 1)

        student, teacher = [layer(draw, (1, rows), dtypes=(F16, F16), frozen=frozen) for _ in range(2)]
        arguments, _ = divergence_arguments(student, teacher, torch.ones(1, rows), beta)
        assert products_of(lambda: chunked_divergence_loss(*arguments), rows) == ours - frozen + 2
