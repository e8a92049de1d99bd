"""`LinearLogits` over DTensors: tensor parallelism, FSDP2, and both."""

import copy
import dataclasses
import itertools

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import NAN, Draw, exact, on_ranks
from logit_functions import (
    CALLS,
    Rows,
    assert_close,
    dense,
    draw_layer,
    draw_rows,
    expected,
    gradients,
    map_tensors,
    run,
    tensors_of,
)
from test_dtensors import spread, world_mesh
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.utils._python_dispatch import TorchDispatchMode

import vcollect as vc
from vcollect._ops.dtensors import whole

CLASSES, SHAPE = 13, (3, 5)
SOME_CALLS = [("cross_entropy", "mean"), ("token_stats", "none")]


@pytest.fixture(params=["native"])
def backend(native_only):
    """What DTensors add is the same for each backend. test_real_ranks.py picks tests by this name."""


def inputs(device, classes=CLASSES):
    """A whole student, a whole frozen teacher, and the rows' arguments."""
    draw = Draw(0, device)
    student = draw_layer(draw, SHAPE, classes, softcap=3.0, chunk_size=4)
    teacher = map_tensors(torch.detach, draw_layer(draw, SHAPE, classes, 6, chunk_size=4))
    return student, teacher, draw_rows(draw, SHAPE, classes)


def leaf(x, mesh, *placements):
    """x as a DTensor, or with no placements as an ordinary tensor."""
    value = spread(x.detach(), mesh, placements) if placements else x.detach().clone()
    return value.requires_grad_(x.requires_grad)


def laid_out(layer, mesh, hidden=(), weight=(), bias=None, **options):
    """The layer with these placements. The bias has the weight's, unless it is given its own."""
    return dataclasses.replace(
        layer,
        hidden=leaf(layer.hidden, mesh, *hidden),
        weight=leaf(layer.weight, mesh, *weight),
        bias=leaf(layer.bias, mesh, *(weight if bias is None else bias)),
        **options,
    )


def check(calls, wholes, student, teacher, rows, *, wrapped, **options):
    """Where every rank is in the mesh, results and gradients are those of one device."""
    for call in calls:
        results = run(*call, student, teacher, rows, **options)
        assert all(isinstance(x, DTensor) == wrapped for x in results)
        results, leaves = [whole(x) for x in results], tensors_of(student) + tensors_of(teacher)
        found = gradients(results, leaves)
        for x, gradient in zip(leaves, found, strict=True):
            if isinstance(gradient, DTensor):
                assert gradient.placements == x.placements
        assert_close((results, [whole(x) for x in found]), expected(*call, *wholes), call)


@on_ranks(3)
def test_every_function_takes_a_tensor_parallel_layer(device):
    mesh, wholes = world_mesh(device), inputs(device)
    student, teacher = (laid_out(x, mesh, [Shard(1)], [Shard(0)]) for x in wholes[:2])
    check(CALLS, wholes, student, teacher, wholes[2], wrapped=True)


@on_ranks(2, 3)
@pytest.mark.parametrize("classes", [CLASSES, 4], ids=["uneven", "empty_on_3_ranks"])
def test_each_way_to_state_tensor_parallelism(device, classes):
    mesh, wholes = world_mesh(device), inputs(device, classes)
    stated = vc.Sharding(vocab=mesh)
    for hidden, weight, bias, sharding in [
        ([], [Shard(0)], None, stated),
        ([], [Shard(0)], None, vc.Sharding(vocab=dist.group.WORLD)),
        ([], [Replicate()], None, stated),
        ([Replicate()], [Shard(0)], None, None),
        ([Replicate()], [Shard(0)], None, stated),
        ([Shard(0)], [Shard(0)], [Replicate()], None),
        ([Shard(1)], [Shard(0)], [], None),
    ]:
        student = laid_out(wholes[0], mesh, hidden, weight, bias)
        check(SOME_CALLS, wholes, student, *wholes[1:], wrapped=bool(hidden), sharding=sharding)


@on_ranks(2)
def test_the_hidden_gradient_is_summed_once(device):
    mesh, wholes = world_mesh(device), inputs(device)
    for hidden in (Replicate(), Shard(1)):
        student = laid_out(wholes[0], mesh, [hidden], [Shard(0)], reduce_hidden_grad=False)
        check(SOME_CALLS, wholes, student, *wholes[1:], wrapped=True)
    # The gradient of an ordinary tensor is then the caller's to sum.
    student = laid_out(wholes[0], mesh, [], [Shard(0)], reduce_hidden_grad=False)
    replicated = dataclasses.replace(student, hidden=vc.replicate(student.hidden, mesh))
    results = run(*SOME_CALLS[0], replicated, *wholes[1:], sharding=vc.Sharding(vocab=mesh))
    assert_close(gradients(results, [student.hidden]), expected(*SOME_CALLS[0], *wholes)[1][:1])


@on_ranks(3)
def test_student_and_teacher_may_each_be_dense_or_linear(device):
    mesh, (*layers, rows) = world_mesh(device), inputs(device)
    logits = [dense(x).detach().requires_grad_() for x in layers]

    def forms(index):
        """Each as a whole, and as it is passed."""
        return [
            (layers[index], laid_out(layers[index], mesh, [Shard(1)], [Shard(0)])),
            (logits[index], leaf(logits[index], mesh, Shard(2))),
            (layers[index], laid_out(layers[index], mesh)),
            (logits[index], leaf(logits[index], mesh)),
        ]

    for first, second in [(0, 1), (1, 0), (0, 2), (0, 3), (1, 2), (2, 0), (3, 0)]:
        (whole_student, student), (whole_teacher, teacher) = forms(0)[first], forms(1)[second]
        wholes = whole_student, whole_teacher, rows
        check([("kl", "mean")], wholes, student, teacher, rows, wrapped=True)


@on_ranks(3)
def test_a_replicated_weight(device):
    mesh, wholes = world_mesh(device), inputs(device)
    for hidden in ([], [Replicate()], [Shard(0)], [Shard(1)]):
        student = laid_out(wholes[0], mesh, hidden, [Replicate()])
        check(SOME_CALLS, wholes, student, *wholes[1:], wrapped=bool(hidden))


@on_ranks(4)
def test_a_mesh_that_splits_both_the_rows_and_the_classes(device):
    mesh, wholes = world_mesh(device), inputs(device)
    rows = Rows(*[spread(x, mesh, [Shard(0), Shard(1)]) for x in wholes[2]])
    student, teacher = (laid_out(x, mesh, [Shard(0), Shard(1)], [Replicate(), Shard(0)]) for x in wholes[:2])
    calls = [*SOME_CALLS, ("logit_stats", "none"), ("token_loss", "mean"), ("topk_kl_div", "mean")]
    check(calls, wholes, student, teacher, rows, wrapped=True)


@on_ranks(2)
def test_row_args_get_their_whole_gradient(device):
    mesh, (layer, _, rows) = world_mesh(device), inputs(device)
    wide = rows.advantage.double().requires_grad_()
    losses = F.cross_entropy(dense(layer).double().mT, rows.labels, reduction="none")
    (wanted,) = torch.autograd.grad((losses * wide).sum(), wide)
    for weight, placements in itertools.product((Shard(0), Replicate()), ([], [Shard(0)])):
        advantage = leaf(wide.float(), mesh, *placements)
        student = laid_out(layer, mesh, [Shard(1)], [weight])
        loss = vc.token_loss(
            lambda stats, x: -stats.logprob * x, student, rows.labels, advantage, reduction="sum"
        )
        loss.backward()
        assert_close(whole(advantage.grad), wanted)


@on_ranks(2)
def test_a_trained_closure_is_refused_where_the_mesh_splits_the_rows(device):
    """Each rank's `fn` sees only some rows, so it would get only a part of its gradient."""
    mesh, (layer, _, rows) = world_mesh(device), inputs(device)
    alpha = torch.ones((), device=device, requires_grad=True)
    student = laid_out(layer, mesh, [Shard(1)], [Replicate()])
    with pytest.raises(ValueError, match="Pass it among row_args"):
        vc.token_loss(lambda stats: -alpha * stats.logprob, student, rows.labels)
    vc.token_loss(lambda stats, x: -x * stats.logprob, student, rows.labels, alpha.expand(SHAPE)).backward()
    assert_close(alpha.grad, F.cross_entropy(dense(layer).double().mT, rows.labels))


@on_ranks(2)
def test_dtensor_labels_beside_ordinary_hidden_states(device):
    mesh, (layer, _, rows) = world_mesh(device), inputs(device)
    labels, student = spread(rows.labels, mesh, [Shard(0)]), laid_out(layer, mesh, [], [Shard(0)])
    my_rows = dataclasses.replace(student, hidden=vc.shard(layer.hidden, 0, mesh))
    wanted = F.cross_entropy(dense(layer).double().mT, rows.labels)
    by_rows = vc.Sharding(batch=mesh, grad_sync="sum")
    assert_close(vc.cross_entropy(student, labels, sharding=vc.Sharding(vocab=mesh)), wanted)
    assert_close(vc.cross_entropy(my_rows, labels, sharding=by_rows), wanted)
    with pytest.raises(ValueError, match=r"target has shape \(3, 5\); expected .*this rank's rows"):
        vc.cross_entropy(my_rows, rows.labels, sharding=by_rows)


@on_ranks(2)
def test_an_fp32_weight_of_fsdp2_beside_bf16_hidden_states(device):
    mesh, (layer, _, rows) = world_mesh(device), inputs(device)
    hidden, weight = layer.hidden.detach().bfloat16(), leaf(layer.weight, mesh, Shard(0))
    logits = vc.LinearLogits(vc.shard(hidden, 0, mesh), weight.to(hidden.dtype), round_logits=False)
    sharding = vc.Sharding(batch=mesh, grad_sync="mean")
    (loss := vc.cross_entropy(logits, vc.shard(rows.labels, 0, mesh), sharding=sharding)).backward()
    wide = exact(layer.weight.bfloat16())
    (wanted := F.cross_entropy(F.linear(hidden.double(), wide).mT, rows.labels)).backward()
    assert_close(loss, wanted)
    assert (whole(weight.grad) - wide.grad).norm() < torch.finfo(torch.bfloat16).eps * wide.grad.norm()


@on_ranks(1)
def test_one_rank_takes_the_calls_that_more_would(device):
    mesh, wholes = world_mesh(device), inputs(device)
    student = laid_out(wholes[0], mesh, [], [Shard(0)])
    for sharding in (vc.Sharding(vocab=mesh), vc.Sharding(batch=mesh, grad_sync="mean")):
        check(SOME_CALLS, wholes, student, *wholes[1:], wrapped=False, sharding=sharding)
    check(SOME_CALLS, wholes, laid_out(wholes[0], mesh, [Shard(1)], [Shard(0)]), *wholes[1:], wrapped=True)
    with pytest.raises(TypeError, match="weight is a DTensor"):
        run(*SOME_CALLS[0], student, *wholes[1:])


@on_ranks(2)
def test_padded_classes_of_a_split_weight_are_never_read(device):
    mesh, wholes = world_mesh(device), inputs(device)
    weight, bias = (torch.cat([x, x[:3] * NAN]) for x in tensors_of(wholes[0])[1:])
    student = laid_out(dataclasses.replace(wholes[0], weight=weight, bias=bias), mesh, [Shard(1)], [Shard(0)])
    results = run(*SOME_CALLS[0], student, *wholes[1:], sharding=vc.Sharding(vocab_size=CLASSES))
    results = [whole(x) for x in results]
    wanted, wanted_gradients = expected(*SOME_CALLS[0], *wholes)
    assert_close(results, wanted)
    assert_close(whole(gradients(results, [student.weight])[0]), F.pad(wanted_gradients[1], (0, 0, 0, 3)))


@on_ranks(3, 4)
@pytest.mark.parametrize("grad_sync", ["sum", "mean"])
def test_a_weight_split_over_the_batch_is_gathered_and_its_gradient_reduced(device, grad_sync):
    """On four ranks the mesh is HSDP's, and one rank has no rows."""
    mesh, wholes, world = world_mesh(device), inputs(device), dist.group.WORLD
    rows, mine = Rows(*[vc.shard(x, 0, world) for x in wholes[2]]), slice(*vc.shard_range(SHAPE[0], world))
    outer, sharding = [Replicate()] * (mesh.ndim - 1), vc.Sharding(batch=world, grad_sync=grad_sync)
    for call, placement in zip([*SOME_CALLS, ("kl", "sum")], (Shard(0), Shard(1), Replicate()), strict=True):
        student, teacher = (
            laid_out(
                dataclasses.replace(x, hidden=x.hidden[mine]),
                mesh,
                [],
                [*outer, placement],
                [*outer, Shard(0)],
            )
            for x in wholes[:2]
        )
        results = run(*call, student, teacher, rows, sharding=sharding)
        of_hidden, *of_parameters = gradients(results, tensors_of(student))
        wanted, wanted_gradients = expected(*call, *wholes)
        reduced, ranks = call[1] != "none", world.size() if grad_sync == "mean" else 1
        assert_close(results, wanted if reduced else [x[mine] for x in wanted])
        # Only a reduced loss makes up for the averaging.
        factor = ranks if reduced else 1
        assert_close(of_hidden, wanted_gradients[0][mine] * factor)
        assert of_parameters[0].placements == student.weight.placements
        assert_close([whole(x) for x in of_parameters], [x * factor / ranks for x in wanted_gradients[1:3]])


class Model(nn.Module):
    """A language model whose output layer shares the embedding's weight."""

    def __init__(self, device):
        super().__init__()
        self.embedding, self.trunk, self.head = (
            nn.Embedding(CLASSES, 8),
            nn.Linear(8, 8),
            nn.Linear(8, CLASSES),
        )
        self.tie()
        draw = Draw(0)
        for parameter in self.parameters():
            parameter.data.copy_(draw.normal(*parameter.shape) / 2)
        self.to(device)

    def tie(self):
        self.head.weight = self.embedding.weight

    def forward(self, tokens, loss=None):
        hidden = self.trunk(self.embedding(tokens)).tanh()
        return hidden if loss is None else loss(self, hidden)


@on_ranks(4)
@pytest.mark.parametrize("parallelism", ["tp", "fsdp", "hsdp", "fsdp+tp"])
@pytest.mark.parametrize("inside", [False, True], ids=["after_forward", "inside_forward"])
def test_a_model_with_a_tied_weight(device, parallelism, inside):
    mesh, model = world_mesh(device), Model(device)
    labels = draw_rows(Draw(0, device), (7, 3), CLASSES).labels
    tokens = torch.arange(21, device=device).view(7, 3) % CLASSES
    plain = copy.deepcopy(model).double()
    (wanted := F.cross_entropy(plain.head(plain(tokens)).mT, labels)).backward()

    vocab = mesh["inner"] if "tp" in parallelism else None
    batch = None if parallelism == "tp" else dist.group.WORLD if parallelism == "hsdp" else mesh["outer"]
    if vocab is not None:
        plan = {"embedding": RowwiseParallel(input_layouts=Replicate()), "head": ColwiseParallel()}
        parallelize_module(model, vocab, plan).tie()
    if batch is not None:
        fully_shard(model, mesh=mesh if parallelism == "hsdp" else batch, reshard_after_forward=True)
        tokens, labels = (vc.shard(x, 0, batch) for x in (tokens, labels))
    sharding = vc.Sharding(vocab=vocab, batch=batch, grad_sync=None if batch is None else "mean")

    def loss_of(model, hidden):
        logits = vc.LinearLogits(hidden, model.head.weight, model.head.bias, chunk_size=4)
        assert isinstance(logits.weight, DTensor) == (vocab is not None or not inside)
        return vc.cross_entropy(logits, labels, sharding=sharding)

    loss = model(tokens, loss_of) if inside else loss_of(model, model(tokens))
    loss.backward()
    assert_close(loss, wanted)
    assert_close(*[{name: whole(x.grad) for name, x in each.named_parameters()} for each in (model, plain)])


def parallel_head(layer, mesh):
    """The layer as a tensor-parallel module, which FSDP2 splits again if the mesh has two dimensions."""
    head = nn.Linear(8, CLASSES, device=layer.device)
    head.load_state_dict({"weight": layer.weight, "bias": layer.bias})
    if mesh.ndim == 1:
        return parallelize_module(head, mesh, ColwiseParallel())
    return fully_shard(parallelize_module(head, mesh["inner"], ColwiseParallel()), mesh=mesh["outer"])


@on_ranks(4)
@pytest.mark.parametrize("hidden_mesh", ["inner", "both"])
def test_fsdp2_around_sequence_parallelism(device, hidden_mesh):
    mesh, wholes = world_mesh(device), inputs(device)
    head = parallel_head(wholes[0], mesh)
    if hidden_mesh == "both":
        hidden, rows = leaf(wholes[0].hidden, mesh, Shard(0), Shard(1)), wholes[2]
    else:
        hidden = leaf(vc.shard(wholes[0].hidden, 0, mesh["outer"]), mesh["inner"], Shard(1))
        rows = Rows(*[vc.shard(x, 0, mesh["outer"]) for x in wholes[2]])
    student = dataclasses.replace(wholes[0], hidden=hidden, weight=head.weight, bias=head.bias)
    with vc.checked():
        (loss,) = run(
            *SOME_CALLS[0], student, None, rows, sharding=vc.Sharding(batch=mesh["outer"], grad_sync="sum")
        )
        found = [whole(x) for x in gradients([loss.to_local()], tensors_of(student))]
    if hidden_mesh == "inner":
        found[0] = vc.unshard(found[0], 0, mesh["outer"])
    wanted, wanted_gradients = expected(*SOME_CALLS[0], *wholes)
    assert_close([loss.to_local(), *found], wanted + wanted_gradients[:3])


class LargestLocalTensor(TorchDispatchMode):
    """The most elements of any ordinary tensor that is made, by a DTensor's operators too."""

    numel = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        if type(result) is torch.Tensor and not result.is_meta:
            self.numel = max(self.numel, result.numel())
        return result


@on_ranks(2)
def test_a_tensor_parallel_weight_is_never_gathered(device):
    mesh, (layer, _, rows) = world_mesh(device), inputs(device, 1024)
    student = laid_out(layer, mesh, [Shard(1)], [Shard(0)])
    with LargestLocalTensor() as largest:
        vc.cross_entropy(student, rows.labels).backward()
    assert layer.weight.numel() / 2 <= largest.numel < layer.weight.numel()


@on_ranks(2)
def test_the_linear_functions_take_dtensors(device):
    mesh, (*layers, rows) = world_mesh(device), inputs(device)
    s, t = (laid_out(x, mesh, [], [Shard(0)]) for x in layers)
    plain_s, plain_t = (F.linear(*tensors_of(x)).double() for x in layers)
    options = {"bias": s.bias, "sharding": vc.Sharding(vocab=mesh)}
    assert_close(
        vc.linear_cross_entropy(s.hidden, s.weight, rows.labels, **options),
        F.cross_entropy(plain_s.mT, rows.labels),
    )
    assert_close(
        vc.linear_kl_div(
            s.hidden, s.weight, t.hidden, t.weight, teacher_bias=t.bias, reduction="sum", **options
        ),
        F.kl_div(plain_s.log_softmax(-1), plain_t.softmax(-1), reduction="sum"),
    )
    with pytest.raises(TypeError, match="weight is a DTensor"):
        vc.linear_kl_div(s.hidden, s.weight, t.hidden, t.weight)


@on_ranks(4)
def test_an_unclear_or_unsupported_layout_is_named(device):
    mesh, (layer, teacher, rows) = world_mesh(device), inputs(device)
    inner, by_rows = mesh["inner"], vc.Sharding(batch=mesh["outer"], grad_sync="mean")
    both = dataclasses.replace(by_rows, vocab=inner)
    parallel = laid_out(layer, inner, [Replicate()], [Shard(0)])
    partial = DTensor.from_local(layer.weight, inner, [Partial()])
    forms = r"weight is a DTensor.*Sharding\(batch=group, grad_sync=.*Sharding\(vocab="
    for student, sharding, error, message in [
        (laid_out(layer, inner, [], [Shard(0)]), None, TypeError, forms),
        (laid_out(layer, inner, [], [Shard(0)]), by_rows, TypeError, forms),
        (laid_out(layer, mesh, [], [Shard(0), Replicate()]), by_rows, TypeError, "as under HSDP"),
        (laid_out(layer, inner, [], [], [Shard(0)]), None, TypeError, "bias is a DTensor"),
        (laid_out(layer, inner, [Replicate()]), None, TypeError, "hidden is a DTensor.*weight is not"),
        (laid_out(layer, inner, [Shard(0)], [Replicate()], []), None, TypeError, "bias is not"),
        (laid_out(layer, inner, [Replicate()], [Shard(1)], []), None, ValueError, r"expected Shard\(0\)"),
        (laid_out(layer, mesh, [], [Shard(0), Shard(0)]), both, ValueError, "over vocab first"),
        (laid_out(layer, mesh, [Replicate()] * 2, [Shard(0)] * 2), None, ValueError, "at most one dimension"),
        (laid_out(layer, mesh, [Replicate()] * 2, [Replicate()] * 2), by_rows, ValueError, "do not split"),
        (laid_out(layer, inner, [Shard(0)], [Replicate()]), by_rows, ValueError, "both batch and the mesh"),
        (parallel, vc.Sharding(vocab=dist.group.WORLD), ValueError, "expected the same ranks"),
        (parallel, vc.Sharding(vocab_start=1), ValueError, "vocab_start is 1"),
        (dataclasses.replace(parallel, weight=partial), None, ValueError, "expected Shard or Replicate"),
        (dataclasses.replace(parallel, bias=layer.bias[:7]), None, ValueError, "13 classes and bias has 7"),
    ]:
        with pytest.raises(error, match=message):
            vc.cross_entropy(student, rows.labels, sharding=sharding)
    with pytest.raises(ValueError, match=r"target has shape \(3, 3\); expected \(3, 5\)"):
        vc.cross_entropy(parallel, rows.labels[:, :3])
    with pytest.raises(ValueError, match="expected the same rows"):
        vc.kl_div_with_logits(parallel, dense(teacher)[:2])
    with pytest.raises(ValueError, match="expected its classes to be split"):
        vc.kl_div_with_logits(parallel, leaf(dense(teacher), inner, Shard(0)))


@on_ranks(4)
def test_checked_raises_one_ranks_mistake_on_every_rank(device):
    mesh, (layer, _, rows), odd = world_mesh(device), inputs(device), dist.get_rank() == 3
    sharding = vc.Sharding(batch=mesh["outer"], grad_sync="mean")
    student = laid_out(layer, mesh["inner"], [Shard(1)], [Shard(0)])
    for logits, labels, message in [
        (student, rows.labels[odd:], "rank 3: target has shape"),
        (dataclasses.replace(student, bias=layer.bias[odd:]), rows.labels, "rank 3: weight has 13 classes"),
        (dataclasses.replace(student, weight=layer.weight if odd else student.weight), rows.labels, "rank 3"),
    ]:
        with vc.checked(), pytest.raises((TypeError, ValueError), match=message):
            vc.cross_entropy(logits, labels, sharding=sharding)

    replicated = laid_out(dataclasses.replace(layer, hidden=layer.hidden + odd), mesh, [], [Replicate()] * 2)
    with vc.checked(), pytest.raises(ValueError, match="disagree on hidden, though weight is replicated"):
        vc.cross_entropy(replicated, rows.labels)
    with vc.checked(), torch.no_grad():
        own_loss = F.cross_entropy(
            dense(layer if not odd else dataclasses.replace(layer, hidden=layer.hidden + 1)).mT, rows.labels
        )
        assert_close(vc.cross_entropy(replicated, rows.labels), own_loss)


@on_ranks(2, 4)
@pytest.mark.skipif("not config.getoption('real_ranks')", reason="virtual ranks do not compile")
def test_it_compiles_whole(device):
    """Tensor parallelism on two ranks, and FSDP2 around it on four."""
    mesh, (layer, _, rows) = world_mesh(device), inputs(device)
    vocab, sharding = mesh, None
    if mesh.ndim == 2:
        vocab, sharding = mesh["inner"], vc.Sharding(batch=mesh["outer"], grad_sync="mean")
    head = parallel_head(layer, mesh)
    leaves = leaf(layer.hidden, vocab, Shard(1)), head.weight, head.bias

    def loss(hidden, weight, bias):
        logits = vc.LinearLogits(hidden, weight, bias, softcap=3.0, chunk_size=4)
        return vc.cross_entropy(logits, rows.labels, sharding=sharding).to_local()

    torch._dynamo.reset()
    losses = torch.compile(loss, fullgraph=True, backend="aot_eager")(*leaves), loss(*leaves)
    assert_close(*[[x, *map(whole, torch.autograd.grad(x, leaves))] for x in losses])


@on_ranks(2)
@pytest.mark.skipif("not config.getoption('real_ranks')", reason="virtual ranks do not compile")
def test_a_compiled_trained_closure_is_refused_too(device):
    logits = spread(torch.zeros(4, 3, device=device), world_mesh(device), [Shard(0)])
    alpha = torch.ones((), device=device, requires_grad=True)
    torch._dynamo.reset()
    loss = torch.compile(
        lambda x: vc.token_loss(lambda stats: alpha * stats.logsumexp, x), backend="aot_eager"
    )
    with pytest.raises(ValueError, match="Pass it among row_args"):
        loss(logits)
