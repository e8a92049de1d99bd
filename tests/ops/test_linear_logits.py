"""`LinearLogits` over ordinary tensors, in every function and module that takes logits."""

import contextlib
import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import NAN, Draw, exact, meshes, mine, on_ranks
from logit_functions import (
    CALLS,
    FUNCTIONS,
    Rows,
    assert_close,
    dense,
    draw_layer,
    draw_rows,
    expected,
    gradients,
    map_tensors,
    objective,
    picked,
    policy_loss,
    run,
    tensors_of,
)
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint

import vcollect as vc

CLASSES = 13
MAIN_CALLS = [("cross_entropy", "mean"), ("kl", "mean"), ("token_loss", "mean"), ("token_stats", "none")]
"""One for each way through a layer: reduced, with a teacher, through the caller's formula, and per token."""


def each_of(calls):
    return pytest.mark.parametrize("call", calls, ids="-".join)


def inputs(device, shape=(2, 5), classes=CLASSES, **options):
    """A student and a teacher, which differ in their H, scale and softcap, and the rows' arguments."""
    draw, options = Draw(0, device), {"chunk_size": 4, **options}
    student = draw_layer(draw, shape, classes, scale=0.7, softcap=3.0, **options)
    teacher = draw_layer(draw, shape, classes, 6, bias=False, scale=1.5, softcap=5.0, **options)
    return student, teacher, draw_rows(draw, shape, classes)


def outcome(call, student, teacher, rows, **options):
    """The results, and the gradients of the student's tensors and then the teacher's."""
    results = run(*call, student, teacher, rows, **options)
    return results, gradients(results, tensors_of(student) + tensors_of(teacher))


def check(call, student, teacher, rows):
    assert_close(outcome(call, student, teacher, rows), expected(*call, student, teacher, rows), call)


def as_dense(layer):
    return dense(layer).detach().requires_grad_()


def trained(layer, *needs_grad):
    """The layer on new leaves, of which hidden, weight and bias need gradients as given."""
    flags = iter(needs_grad)
    return map_tensors(lambda x: x.detach().requires_grad_(bool(next(flags, False))), layer)


def cast(layer, dtype):
    return map_tensors(lambda x: x.detach().to(dtype).requires_grad_(x.requires_grad), layer)


def approx(values):
    return pytest.approx(values, abs=2e-6)


@on_ranks(1, 2)
def test_known_values(device):
    world = dist.group.WORLD
    hidden = torch.tensor([[1, 2], [-1, 0.5]], device=device, requires_grad=True)
    weight = vc.shard(torch.tensor([[2.0, 1], [0, -1], [1, 3], [-2, 0]], device=device), 0, world)
    labels, sharding = torch.tensor([0, 3], device=device), vc.Sharding(vocab=world)

    def grad_hidden(result):
        return torch.autograd.grad(result.sum(), hidden)[0].flatten().tolist()

    loss = vc.cross_entropy(vc.LinearLogits(hidden, weight, softcap=3), labels, sharding=sharding)
    assert loss.item() == approx(0.622967)
    assert grad_hidden(loss) == approx([-0.135513, -0.041151, 0.320905, 0.266397])

    stats = vc.token_stats(vc.LinearLogits(hidden, weight), labels, temperature=2, sharding=sharding)
    assert stats.logprob.tolist() == approx([-1.719415, -0.658890])
    assert stats.entropy.tolist() == approx([0.568455, 1.184858])
    assert grad_hidden(stats.logprob + stats.entropy) == approx([0.457308, -1.125425, -0.285110, -0.253960])


@pytest.mark.parametrize(
    ("rest", "value", "gradient"),
    [
        ("bucket", 0.072154, [0.143914, -0.095620, -0.013117, -0.035177]),
        ("drop", -0.113005, [-0.017064, 0.065358, -0.072338, 0.024044]),
        ("zero", 0.137009, [-0.022752, 0.087144, -0.096451, 0.032059]),
        ("renormalize", 0.010081, [0.064392, 0, -0.064392, 0]),
    ],
)
def test_known_values_of_topk_kl_div(device, backend, rest, value, gradient):
    hidden = torch.tensor([[2.0, 0, 1, -1]], device=device, requires_grad=True)
    teacher = torch.tensor([[0.5, 0.25]], device=device).log(), torch.tensor([[0, 2]], device=device)
    loss = vc.topk_kl_div(vc.LinearLogits(hidden, torch.eye(4, device=device)), *teacher, rest=rest)
    loss.backward()
    assert loss.item() == approx(value)
    assert hidden.grad[0].tolist() == approx(gradient)


def test_logits_that_are_not_rounded(device, backend):
    hidden = torch.ones(1, 2, dtype=torch.bfloat16, device=device, requires_grad=True)
    weight, label = hidden.new_tensor([[16, 0.0625], [16, 0]]), torch.tensor([0], device=device)
    assert vc.cross_entropy(vc.LinearLogits(hidden, weight), label).item() == approx(0.693147)
    loss = vc.cross_entropy(vc.LinearLogits(hidden, weight, round_logits=False), label)
    loss.backward()
    assert loss.item() == approx(0.662385)
    assert hidden.grad[0].tolist() == pytest.approx([0, -0.030274], rel=torch.finfo(torch.bfloat16).eps)


def test_a_confident_row_keeps_its_digits(device, backend):
    hidden = torch.tensor([[25.0, 0, 0, 0]], device=device, requires_grad=True)
    logits = vc.LinearLogits(hidden, torch.eye(4, device=device))
    loss = vc.cross_entropy(logits, torch.tensor([0], device=device))
    loss.backward()
    wanted = [4.16638e-11, -4.16638e-11, *[1.38879e-11] * 3]
    assert [loss.item(), *hidden.grad[0].tolist()] == pytest.approx(wanted, rel=1e-5, abs=0)


@each_of([*CALLS, ("cross_entropy", "sum"), ("token_loss", "sum")])
def test_every_function_matches_torch(device, backend, call):
    for chunk_size in (None, 1, 4):
        check(call, *inputs(device, chunk_size=chunk_size))
    student, teacher, rows = inputs(device)
    for needs_grad in ((1, 0, 0), (0, 1, 0), (0, 0, 1), (0, 0, 0)):
        check(call, trained(student, *needs_grad), teacher, rows)


@each_of(MAIN_CALLS)
def test_any_shape_and_stride_with_no_softcap(device, backend, call):
    draw = Draw(0, device)
    for shape, scale in [((), 1.0), ((0,), 1.0), ((7,), 2.0), ((2, 0), 1.0), ((3, 2, 2), 1.0)]:
        student, teacher = (
            map_tensors(
                lambda x: draw.restride(x.detach()).requires_grad_(),
                draw_layer(draw, shape, CLASSES, bias=draw.random() < 0.5, scale=scale, chunk_size=5),
            )
            for _ in range(2)
        )
        check(call, student, teacher, draw_rows(draw, shape, CLASSES))


@each_of([call for call in CALLS if FUNCTIONS[call[0]].has_teacher])
def test_student_and_teacher_may_each_be_dense_or_linear(device, backend, call):
    """A dense teacher that needs a gradient gets it, and a linear one gets none."""
    student, teacher, rows = inputs(device)
    check(call, student, as_dense(teacher).detach(), rows)
    check(call, student, as_dense(teacher), rows)
    check(call, as_dense(student), teacher, rows)
    check(call, student, dataclasses.replace(teacher, softcap=None, chunk_size=None), rows)


def test_the_modules_take_it(device, native_only):
    student, teacher, rows = inputs(device)
    for call, loss in [
        ("cross_entropy", vc.nn.CrossEntropyLoss()(student, rows.labels)),
        ("kl", vc.nn.KLDivWithLogitsLoss(temperature=2.0)(student, teacher, mask=rows.mask)),
        ("jsd", vc.nn.JSDWithLogitsLoss(beta=0.3)(student, teacher, mask=rows.mask)),
        ("token_loss", vc.nn.TokenLoss(policy_loss, entropy=True)(student, rows.labels, rows.advantage)),
        ("topk_kl_div", vc.nn.TopKKLDivLoss()(student, rows.teacher_logprobs, rows.ids, mask=rows.mask)),
    ]:
        found = [loss], gradients([loss], tensors_of(student) + tensors_of(teacher))
        assert_close(found, expected(call, "mean", student, teacher, rows), call)


def with_nan_in_skipped_rows(layer, rows):
    hidden = layer.hidden.detach().masked_fill(~rows.mask[..., None], NAN)
    return dataclasses.replace(layer, hidden=hidden.requires_grad_())


@each_of([call for call in CALLS if call[0] != "topk"])
def test_rows_that_do_not_count_may_hold_nan(device, backend, call):
    for skip_ignored in (False, True):
        student, teacher, some = inputs(device, skip_ignored=skip_ignored)
        none = some._replace(mask=some.mask & False, labels=some.labels * 0 - 100, ids=some.ids * 0 - 100)
        for rows in (some, none):
            layers = [with_nan_in_skipped_rows(x, rows) for x in (student, teacher)]
            wanted = expected(*call, student, teacher, rows)
            assert_close(outcome(call, *layers, rows), wanted, f"skip_ignored={skip_ignored}")


@each_of(MAIN_CALLS)
def test_fp32_logits_from_bf16_inputs(device, backend, call):
    *layers, rows = inputs(device, round_logits=False)
    student, teacher = (cast(x, torch.bfloat16) for x in layers)
    (results, found), (wanted, wanted_gradients) = (
        outcome(call, student, teacher, rows),
        expected(*call, student, teacher, rows),
    )
    assert_close(results, wanted)
    for gradient, reference in zip(found[:3], wanted_gradients, strict=False):
        assert gradient.dtype == torch.bfloat16
        # The gradient of the logits is rounded for its products, and then their results are.
        assert (gradient - reference).norm() < torch.finfo(torch.bfloat16).eps * reference.norm()


def test_the_accumulator_is_the_one_asked_for(device, native_only):
    hidden = torch.ones(600, 8, dtype=torch.bfloat16, device=device)
    weight = hidden.new_zeros(8, 8, requires_grad=True)
    labels = torch.zeros(600, dtype=torch.int64, device=device)
    # Each chunk adds 1/4, which a bf16 sum no longer notices once it has reached 64.
    for accum_dtype, total in [(torch.float32, 75), (torch.bfloat16, 64)]:
        logits = vc.LinearLogits(hidden, weight, accum_dtype=accum_dtype, chunk_size=2)
        (gradient,) = torch.autograd.grad(vc.cross_entropy(logits, labels, reduction="sum"), weight)
        assert gradient[1, 0] == total


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("skip_ignored", [False, True])
def test_row_args_and_the_closure_of_fn_get_their_gradients(device, backend, reduction, skip_ignored):
    student, _, rows = inputs(device, skip_ignored=skip_ignored)
    for layer in (student, trained(student)):
        advantage, alpha = rows.advantage.requires_grad_(), torch.tensor(0.3, device=device).requires_grad_()
        squared = alpha**2  # no leaf

        def fn(stats, advantage):
            return -stats.logprob * advantage + squared * stats.logsumexp + alpha, stats.logsumexp

        loss, metric = vc.token_loss(fn, layer, rows.labels, advantage, reduction=reduction)
        wide, wide_advantage, wide_alpha = map_tensors(exact, layer), exact(advantage), exact(alpha)
        logprob, logsumexp = picked(dense(wide), rows.labels[..., None])[..., 0], dense(wide).logsumexp(-1)
        losses = (-logprob * wide_advantage + wide_alpha**2 * logsumexp + wide_alpha) * rows.mask
        wanted = losses if reduction == "none" else losses.sum() / rows.mask.sum()
        count = 2 + 3 * (layer is student)
        assert not metric.requires_grad
        assert_close([loss, metric[rows.mask]], [wanted, logsumexp[rows.mask]])
        assert_close(
            gradients([loss], [advantage, alpha, *tensors_of(layer)][:count]),
            gradients([wanted], [wide_advantage, wide_alpha, *tensors_of(wide)][:count]),
        )


def test_token_weights_and_a_top_k_teacher_get_their_gradients(device, native_only):
    student, teacher, rows = inputs(device)
    for name, field in [("z_loss_and_token_weight", "advantage"), ("topk_kl_div", "teacher_logprobs")]:
        leaf = getattr(rows, field).clone().requires_grad_()
        wide = exact(leaf)
        losses = FUNCTIONS[name].per_row(dense(student).double(), None, rows._replace(**{field: wide}))
        results = run(name, "sum", student, teacher, rows._replace(**{field: leaf}))
        assert_close(gradients(results, [leaf]), gradients([losses.sum()], [wide]), name)


def check_split(draw, call, batch, vocab):
    """Uneven and empty shards of the rows and the classes, with NaN in any padding."""
    count, pad, skip_ignored = draw.choice([1, 7]), draw.choice([0, 0, 3]), draw.random() < 0.3
    *layers, rows = inputs(
        draw.device, (count,), chunk_size=draw.choice([None, 2]), skip_ignored=skip_ignored
    )
    my_rows, columns = (
        mine(draw.bounds(count, batch.size()), batch),
        mine(draw.bounds(CLASSES + pad, vocab.size()), vocab),
    )
    grad_sync = draw.choice(["sum", "mean"])
    sharding = vc.Sharding(
        vocab=vocab, batch=batch, vocab_start=columns.start, vocab_size=CLASSES, grad_sync=grad_sync
    )

    def my_classes(x, fill):
        return torch.cat([x.detach(), x.new_full((pad, *x.shape[1:]), fill)])[columns]

    def shard_of(layer):
        local = map_tensors(lambda x: x[my_rows] if x is layer.hidden else my_classes(x, NAN), layer)
        return trained(local, 1, 1, 1)

    with vc.checked() if draw.random() < 0.2 else contextlib.nullcontext():
        results, found = outcome(
            call, *map(shard_of, layers), Rows(*[x[my_rows] for x in rows]), sharding=sharding
        )
    wanted, (of_hidden, *of_parameters) = expected(*call, *layers, rows)
    assert_close(results, [x[my_rows] for x in wanted] if call[1] == "none" else wanted, call)
    if of_hidden is not None:
        factor = batch.size() if grad_sync == "mean" and call[1] != "none" else 1
        assert_close(found[0], of_hidden[my_rows] * factor, call)
        for gradient, reference in zip(found[1:3], of_parameters, strict=False):
            dist.all_reduce(gradient := gradient.contiguous(), group=batch)
            assert_close(gradient, my_classes(reference, 0) * factor, call)


@on_ranks(3, 4)
def test_every_function_over_any_split(device):
    draw = Draw(dist.get_world_size(), device)
    # Three ranks split the rows or the classes, and four split both.
    for (batch, vocab), call in itertools.product(meshes()[1:2] if len(meshes()) > 2 else meshes(), CALLS):
        check_split(draw, call, batch, vocab)


class Work(TorchDispatchMode):
    """Counts the multiplications of matrix products, and the elements of the largest new tensor."""

    def __init__(self):
        super().__init__()
        self.multiplications, self.largest, self.largest_fp32 = 0, 0, 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        if operator.overloadpacket.__name__ in ("mm", "addmm", "addmm_", "bmm"):
            a, b = [x for x in args if isinstance(x, torch.Tensor)][-2:]
            self.multiplications += a.numel() * b.shape[-1]
        for x in tree_leaves(result):
            if isinstance(x, torch.Tensor):
                self.largest = max(self.largest, x.numel())
                self.largest_fp32 = max(self.largest_fp32, x.numel() * (x.dtype is torch.float32))
        return result


def large_inputs(device, **options):
    """The whole logits take far more than the layer, its gradients and a chunk do."""
    draw, options = Draw(0, device), {"chunk_size": 32, **options}
    student, teacher = (draw_layer(draw, (256,), 128, bias=False, **options) for _ in range(2))
    return student, teacher, draw_rows(draw, (256,), 128)


def products(function, layer):
    """How many products of the size of `hidden @ weight.T` it takes to call `function` and go backward."""
    with Work() as work:
        total = objective([function()])
        if total is not None:
            total.backward()
    return work.multiplications / (layer.hidden.numel() * len(layer.weight))


def test_the_counts_of_products(device, native_only):
    student, teacher, rows = large_inputs(device)
    frozen, fixed_trunk, half = trained(student, 1, 0), trained(student, 0, 1), cast(student, torch.float16)

    def count(name, reduction, layer, teacher=teacher):
        return products(lambda: run(name, reduction, layer, teacher, rows)[0], layer)

    for name in ("cross_entropy", "z_loss_and_token_weight", "token_loss", "topk_kl_div"):
        assert [count(name, "mean", x) for x in (student, frozen, fixed_trunk)] == [3, 2, 2], name
    for name in ("cross_entropy", "token_stats"):
        assert [count(name, "none", x) for x in (student, frozen)] == [4, 2], name
    assert products(lambda: vc.logit_stats(frozen, rows.labels).logprob, frozen) == 2
    for name in ("kl", "jsd"):
        assert [count(name, "mean", x) for x in (student, frozen)] == [4, 3], name
        assert count(name, "none", student) == 6
        assert count(name, "mean", student, dense(teacher).detach()) == 3
    assert count("cross_entropy", "mean", half) == 4  # the loss scale has to come before fp16's rounding
    assert count("topk", "none", student) == 1
    assert count("token_loss", "mean", trained(student)) == 1
    with torch.no_grad():
        assert [count(*call, student) for call in MAIN_CALLS] == [1, 2, 1, 1]


def test_logits_that_fit_one_chunk_are_not_computed_again(device, native_only):
    student, _, rows = inputs(device, (4,), 128, chunk_size=None)
    assert products(lambda: vc.token_stats(student, rows.labels).entropy, student) == 3


@pytest.mark.parametrize(("reduction", "count"), [("mean", 3), ("none", 4)])
def test_skipped_rows_are_in_no_product(device, native_only, reduction, count):
    student, _, rows = large_inputs(device, skip_ignored=True)
    labels = rows.labels.clamp(min=0).masked_fill(torch.arange(256, device=device) % 2 == 0, -100)
    assert products(lambda: vc.cross_entropy(student, labels, reduction=reduction), student) == count / 2


@each_of([call for call in CALLS if call[0] != "class_weight"])
def test_no_tensor_has_every_token_and_class(device, native_only, call):
    student, teacher, rows = large_inputs(device)
    with Work() as work:
        outcome(call, student, teacher, rows)
    assert 32 * 128 <= work.largest <= 2 * 32 * 128


def test_fp32_logits_take_no_fp32_copy_of_the_weight(device, native_only):
    draw = Draw(0, device)
    layer = trained(cast(draw_layer(draw, (4,), 20000, 64, round_logits=False), torch.bfloat16), 1)
    with Work() as work:
        vc.cross_entropy(layer, torch.arange(4, device=device)).backward()
    assert 4 * 20000 <= work.largest_fp32 < layer.weight.numel() / 2


@each_of(MAIN_CALLS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_and_gradscaler(device, backend, call, dtype):
    *layers, rows = inputs(device)
    # Multiples of 1/4 give logits that 16 bits hold exactly.
    student, teacher = (
        map_tensors(lambda x: (x.detach() * 2).round().div(4).requires_grad_(), x) for x in layers
    )
    wanted, wanted_gradients = expected(*call, student, teacher, rows)
    scaler = torch.amp.GradScaler(device, init_scale=2.0**30)
    with torch.autocast(device, dtype):
        results = run(*call, student, teacher, rows)
    # Without the scale, the fp16 gradient of every logit would underflow.
    scaler.scale(objective(results) * 2.0**-30).backward()
    assert_close(results, wanted)
    for x, reference in zip(tensors_of(student), wanted_gradients, strict=False):
        assert x.grad.dtype == torch.float32
        assert (x.grad - reference).norm() < torch.finfo(dtype).eps * reference.norm()


class Model(nn.Module):
    """A language model whose output layer is its embedding."""

    def __init__(self, device):
        super().__init__()
        self.weight = nn.Parameter(Draw(0, device).normal(CLASSES, 8))

    def forward(self, tokens, loss):
        return loss(vc.LinearLogits(F.embedding(tokens, self.weight).tanh(), self.weight, chunk_size=2))


@on_ranks(2)
def test_a_tied_weight_under_ddp(device):
    world, model, tokens = dist.group.WORLD, Model(device), torch.arange(9, device=device)
    labels, plain = draw_rows(Draw(0, device), (9,), CLASSES).labels, copy.deepcopy(model).double()
    ddp, sharding = nn.parallel.DistributedDataParallel(model), vc.Sharding(batch=world, grad_sync="mean")
    for _ in range(2):  # DDP rebuilds its buckets after the first step
        plain(tokens, lambda x: F.cross_entropy(dense(x), labels)).backward()
        ddp(
            vc.shard(tokens, 0, world),
            lambda x: vc.cross_entropy(x, vc.shard(labels, 0, world), sharding=sharding),
        ).backward()
        assert_close(model.weight.grad, plain.weight.grad)


@each_of(MAIN_CALLS)
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_activation_checkpointing(device, native_only, call, use_reentrant):
    student, teacher, rows = inputs(device)

    def block(hidden):
        return tuple(run(*call, dataclasses.replace(student, hidden=hidden * 1), teacher, rows))

    objective(checkpoint(block, student.hidden, use_reentrant=use_reentrant)).backward()
    assert_close([x.grad for x in tensors_of(student)], expected(*call, student, teacher, rows)[1][:3])


@each_of(MAIN_CALLS)
def test_backward_twice_but_no_double_backward(device, native_only, call):
    student, teacher, rows = inputs(device)
    for layer in (student, trained(student, 1)):
        leaves = [x for x in tensors_of(layer) if x.requires_grad]
        wanted = expected(*call, layer, teacher, rows)[1][: len(leaves)]
        total = objective(run(*call, layer, teacher, rows))
        for factor in (3, 1):
            found = torch.autograd.grad(total * factor, leaves, retain_graph=True)
            assert_close([x / factor for x in found], wanted)
        with pytest.raises(RuntimeError, match="double backward"):
            torch.autograd.grad(total, leaves, create_graph=True)[0].sum().backward()


def test_a_weight_that_changes_before_backward_is_noticed(device, native_only):
    student, _, rows = inputs(device)
    logprob = vc.token_stats(student, rows.labels).logprob
    student.weight.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        logprob.sum().backward()


def check_compiled(calls, backend, *batches, dynamic=False):
    """One graph for all of `calls` gives eager's results and gradients on every batch."""

    def everything(student, teacher, rows):
        # Made again inside the graph, as a model's forward would make it.
        student = vc.LinearLogits(*tensors_of(student), scale=0.7, softcap=3.0, chunk_size=student.chunk_size)
        return [x for call in calls for x in run(*call, student, teacher, rows)]

    torch._dynamo.reset()
    compiled = torch.compile(everything, fullgraph=True, dynamic=dynamic, backend=backend)
    for index, (student, teacher, rows) in enumerate(batches):
        with torch.compiler.set_stance("fail_on_recompile" if index else "default"):
            both = compiled(student, teacher, rows), everything(student, teacher, rows)
        assert_close(*[(results, gradients(results, tensors_of(student))) for results in both])


def test_every_function_compiles_whole(device, native_only):
    check_compiled(CALLS, "aot_eager", inputs(device))


def test_inductor_compiles_one_graph_for_any_number_of_rows(device, native_only):
    batches = [inputs(device, (count,)) for count in (7, 21)]
    check_compiled([("cross_entropy", "mean")], "inductor", *batches, dynamic=True)


def test_opcheck(device, native_only):
    """On the calls that a compiled graph really makes."""
    calls = []

    class Record(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if str(target).startswith("vcollect.linear_"):
                calls.append(
                    (target, tree_map_only(torch.Tensor, lambda x: x.detach().clone(), (args, kwargs)))
                )
            return super().call_function(target, args, kwargs)

    recording = aot_autograd(fw_compiler=lambda graph, _: make_boxed_func(Record(graph).run))
    check_compiled([*MAIN_CALLS, ("topk", "none")], recording, inputs(device))
    registered = {
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("vcollect::linear_")
    }
    assert {operator.name() for operator, _ in calls} == registered != set()
    for operator, (args, kwargs) in calls:
        torch.library.opcheck(operator, tuple(args), dict(kwargs))


@pytest.mark.gpu
@each_of(CALLS)
def test_it_runs_in_a_cuda_graph(native_only, call):
    student, teacher, rows = inputs("cuda")
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        outcome(call, student, teacher, rows)  # loads the kernels
    torch.cuda.current_stream().wait_stream(stream)
    with torch.cuda.graph(graph, stream=stream):
        found = outcome(call, student, teacher, rows)
    for seed in (1, 2):
        draw = Draw(seed, "cuda")
        student.hidden.detach().copy_(draw.normal(*student.hidden.shape))
        for x, new in zip(rows, draw_rows(draw, (2, 5), CLASSES), strict=True):
            x.copy_(new)
        graph.replay()
        assert_close(found, expected(*call, student, teacher, rows))


H, W, Y = torch.zeros(3, 4), torch.zeros(5, 4), torch.zeros(3, dtype=torch.int64)


@pytest.mark.parametrize(
    ("fields", "error", "message"),
    [
        ({"hidden": None}, TypeError, "hidden is NoneType"),
        ({"weight": nn.Linear(4, 5)}, TypeError, "weight is Linear"),
        ({"weight": W.T}, ValueError, r"weight has shape \(4, 5\)"),
        ({"weight": W.long()}, TypeError, "weight has dtype torch.int64"),
        ({"weight": W.bfloat16()}, TypeError, "expected one dtype"),
        ({"weight": W.to("meta")}, ValueError, "weight is on meta"),
        ({"bias": W[0]}, ValueError, r"bias has shape \(4,\)"),
        ({"hidden": H[:2]}, ValueError, r"has shape \(3,\)"),
        ({"scale": 0}, ValueError, "scale is 0"),
        ({"scale": -1.0}, ValueError, "scale is -1"),
        ({"scale": NAN}, ValueError, "scale is nan"),
        ({"scale": torch.ones((), requires_grad=True)}, TypeError, "scale is Tensor"),
        ({"softcap": 0.0}, ValueError, "softcap is 0"),
        ({"softcap": "30"}, TypeError, "softcap is str"),
        ({"round_logits": 0}, TypeError, "round_logits is 0"),
        ({"skip_ignored": None}, TypeError, "skip_ignored is None"),
        ({"reduce_hidden_grad": 1}, TypeError, "reduce_hidden_grad is 1"),
        ({"accum_dtype": torch.int32}, (TypeError, ValueError), "accum_dtype is torch.int32"),
        ({"chunk_size": 0}, ValueError, "chunk_size is 0"),
        ({"chunk_size": 2.0}, TypeError, "chunk_size is float"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else "",
)
def test_a_bad_field_is_named(fields, error, message):
    for function in (vc.cross_entropy, vc.token_stats, lambda *x: vc.token_loss(lambda s: s.logprob, *x)):
        function(vc.LinearLogits(H, W), Y)  # a plan for the sound call must not serve the other
        with pytest.raises(error, match=message):
            function(dataclasses.replace(vc.LinearLogits(H, W), **fields), Y)


LAYER = vc.LinearLogits(H, W, chunk_size=2)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (
            lambda: vc.cross_entropy(LAYER, Y + torch.tensor([0, 0, 5])),
            ValueError,
            r"target is 5 in row \[2\]",
        ),
        (lambda: vc.logit_stats(LAYER, Y + torch.tensor([0, 0, 5])), ValueError, r"ids.* 5 in row \[2"),
        (lambda: vc.topk(LAYER, 6), ValueError, "k is 6"),
        (lambda: vc.topk_kl_div(LAYER, H[:, :1] + 0.5, Y[:, None]), ValueError, "teacher_logprobs"),
        (lambda: vc.kl_div_with_logits(LAYER, H), ValueError, "teacher.*expected one shape"),
        (
            lambda: vc.kl_div_with_logits(LAYER, vc.LinearLogits(H, W.T)),
            ValueError,
            "teacher_weight has shape",
        ),
        (lambda: vc.token_loss(lambda stats: stats.logprob.sum(), LAYER, Y), ValueError, "fn"),
        (lambda: vc.token_loss(lambda stats, x: x, LAYER, Y, H[:2, 0]), ValueError, "row_args"),
        (lambda: vc.logsumexp(LAYER, -1), TypeError, "x is LinearLogits"),
    ],
)
def test_a_bad_argument_beside_it_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@on_ranks(2)
def test_checked_compares_the_layers_of_the_ranks(device):
    world, rank = dist.group.WORLD, dist.get_rank()
    student, teacher, rows = inputs(device)
    weight, bias = (vc.shard(x.detach(), 0, world) for x in tensors_of(student)[1:])
    layer = dataclasses.replace(student, weight=weight, bias=bias)
    for call, (field, odd) in itertools.product(
        [MAIN_CALLS[0], MAIN_CALLS[2], ("topk", "none")],
        {
            "hidden": layer.hidden + 1,
            "scale": 2.0,
            "softcap": None,
            "chunk_size": 3,
            "bias": bias[:1],
        }.items(),
    ):
        if (call[0], field) == ("topk", "chunk_size"):
            continue  # its one collective comes after the last chunk, so the chunks may differ
        own = dataclasses.replace(layer, **{field: odd}) if rank else layer
        with vc.checked(), pytest.raises(ValueError, match=f"(disagree on|rank 1:).*{field}"):
            run(*call, own, teacher, rows, sharding=vc.Sharding(vocab=world, vocab_size=CLASSES))
