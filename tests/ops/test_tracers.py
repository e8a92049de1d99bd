"""Under torch's tracers and transforms, an operation gives the right result or an error of its own."""

import pytest
import torch
from every_operation import (
    OPERATIONS,
    assert_close,
    for_every_differentiable_operation,
    for_every_operation,
    with_gradients,
)
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx


class Module(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def export(function, inputs, **options):
    return torch.export.export(Module(function), tuple(inputs), **options)


TRACERS = {
    "export": lambda function, inputs: export(function, inputs).module(),
    "make_fx": lambda function, inputs: make_fx(lambda *args: function(*args))(*inputs),
    "functionalize": lambda function, inputs: torch.func.functionalize(function),
}
MORE_TRACERS = {
    "strict export": lambda function, inputs: export(function, inputs, strict=True).module(),
    "decomposed export": lambda function, inputs: export(function, inputs).run_decompositions().module(),
    "make_fx before dispatch": lambda function, inputs: make_fx(
        lambda *args: function(*args), pre_dispatch=True
    )(*inputs),
    "make_fx of fake tensors": lambda function, inputs: make_fx(
        lambda *args: function(*args), tracing_mode="fake"
    )(*inputs),
}


def check_forward_only(operation, trace, device):
    """Traces with and without a need for gradients, since a graph may be run in the other way."""
    examples, inputs = operation.inputs(device, seed=1), operation.inputs(device)
    expected = operation.expected(inputs)
    for traced_with in (examples, [x.detach() for x in examples]):
        graph = trace(lambda *args: operation(*args), traced_with)
        constants = [x.detach() for x in inputs]
        results = graph(*constants)
        assert_close(results, expected[: len(results)])
        if not inputs[0].requires_grad:
            continue
        with pytest.raises(NotImplementedError, match="vcollect does not support"):
            # With another term in the loss, torch would not notice that the operation's gradient is gone.
            (sum(x.sum() for x in graph(*inputs)) + inputs[0].sum()).backward()


@for_every_operation
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_graph_gives_the_value_and_refuses_backward(device, native_only, operation, tracer):
    check_forward_only(operation, TRACERS[tracer], device)


@pytest.mark.parametrize("name", ["logsumexp", "kl_div", "cross_entropy", "merge_states"])
@pytest.mark.parametrize("tracer", MORE_TRACERS)
def test_the_same_in_the_tracers_other_modes(native_only, name, tracer):
    check_forward_only(OPERATIONS[name], MORE_TRACERS[tracer], "cpu")


@pytest.mark.parametrize("tracer", TRACERS)
def test_the_same_on_the_plain_backend(monkeypatch, tracer):
    monkeypatch.setenv("VCOLLECT_BACKEND", "torch")
    check_forward_only(OPERATIONS["cross_entropy"], TRACERS[tracer], "cpu")


def test_an_exported_graph_compiles_and_only_its_lost_gradient_raises(native_only):
    operation = OPERATIONS["cross_entropy"]
    x, labels = inputs = operation.inputs()
    exported = export(lambda x, labels: (operation(x, labels)[0], x.square().sum()), inputs).module()
    compiled = torch.compile(exported, backend="aot_eager", fullgraph=True)
    metric, loss = compiled(x, labels)
    assert_close([metric, *torch.autograd.grad(loss, x)], [operation.expected(inputs)[0], 2 * x])
    with pytest.raises(NotImplementedError, match="vcollect does not support"):
        sum(compiled(x, labels)).backward()


@for_every_operation
def test_make_fx_records_a_backward_that_the_function_runs_itself(native_only, operation):
    upstream = [torch.ones_like(x) for x in operation(*operation.inputs())]
    graph = make_fx(lambda *args: with_gradients(operation(*args), args, upstream))(*operation.inputs(seed=1))
    inputs = operation.inputs()
    assert_close(graph(*[x.detach() for x in inputs]), operation.expected(inputs, upstream))


def with_tangent(function, x):
    with forward_ad.dual_level():
        return function(forward_ad.make_dual(x, x))


def batched_backward(function, x):
    value = function(x.requires_grad_())
    return torch.autograd.grad(value, x, torch.ones(3), is_grads_batched=True)


UNSUPPORTED = {
    "grad": lambda function, x: torch.func.grad(function)(x),
    "vjp": lambda function, x: torch.func.vjp(function, x),
    "jvp": lambda function, x: torch.func.jvp(function, (x,), (x,)),
    "jacrev": lambda function, x: torch.func.jacrev(function)(x),
    "jacfwd": lambda function, x: torch.func.jacfwd(function)(x),
    "vmap": lambda function, x: torch.vmap(function)(torch.stack([x, x])),
    "forward mode": with_tangent,
    "batched backward": batched_backward,
    "jit.trace": lambda function, x: torch.jit.trace(function, x),
}


@for_every_differentiable_operation
@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_what_is_unsupported_raises_an_error_of_ours(operation):
    first, *rest = (x.detach() for x in operation.inputs())
    if "lse" in operation.names and rest:
        rest[0].requires_grad_()
    for name, run in UNSUPPORTED.items():
        if name == "jit.trace" and not hasattr(torch.jit, "trace"):
            continue
        with pytest.raises(NotImplementedError, match="vcollect does not support"):
            run(lambda x: operation(x, *rest)[0].sum(), first.clone())


@pytest.mark.parametrize("name", ["cross_entropy", "kl_div_with_logits", "linear_cross_entropy"])
def test_vmap_over_labels_or_a_mask_raises_an_error_of_ours(name):
    *rest, last = (x.detach() for x in OPERATIONS[name].inputs())
    with pytest.raises(NotImplementedError, match="vcollect does not support"):
        torch.vmap(lambda x: OPERATIONS[name](*rest, x))(torch.stack([last, last]))


def test_a_transform_inside_a_compiled_function_raises_too():
    operation = OPERATIONS["logsumexp"]
    gradient = torch.compile(torch.func.grad(lambda x: operation(x)[0].sum()), backend="aot_eager")
    with pytest.raises(NotImplementedError, match="vcollect does not support"):
        gradient(operation.inputs()[0].detach())
