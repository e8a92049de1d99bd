"""The manual's recipes beside verl's own functions. Its entropy over Megatron's group is tested with that."""

import pytest
import torch
import verl_files
from forked_libraries import results_of
from harness import INF, Draw, assert_value
from libraries import require
from manual import code_of

pytestmark = pytest.mark.slow

LABELS = torch.tensor([[3, 10, 0], [7, 7, 2]])


@pytest.fixture(scope="module")
def pairs():
    """Each recipe and verl's function, by the recipe's name."""
    require("verl")
    page, dense = code_of("migrating.md"), verl_files.load("utils/torch_functional.py")
    fused = verl_files.load("utils/experimental/torch_functional.py").FusedLinearForPPO(chunk_size=4)
    return {
        "logprobs": (page.logprobs_from_logits, dense.logprobs_from_logits),
        "entropy": (page.entropy_from_logits, dense.entropy_from_logits),
        "fused": (page.fused_linear_for_ppo, fused.forward),
    }


def call(function, inputs, *arguments, dtype=torch.float32):
    """The results, and then the gradients of the inputs."""
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
    results = function(*leaves, *arguments)
    results = list(results) if isinstance(results, tuple) else [results]
    draw = Draw(1)
    torch.autograd.backward(results, [draw.normal(*x.shape).to(x.dtype) for x in results])
    return results + [x.grad for x in leaves]


def assert_same(ours, theirs):
    for actual, expected in zip(ours, theirs, strict=True):
        assert_value(actual, expected.double())


def layer():
    draw = Draw(0)
    return draw.normal(2, 3, 8), draw.normal(11, 8) / 2


@pytest.mark.parametrize(("name", "arguments"), [("logprobs", [LABELS]), ("entropy", [])])
def test_the_functions_of_dense_logits_are_verls(pairs, name, arguments):
    (ours, theirs), logits = pairs[name], [Draw(0).normal(2, 3, 11) * 3]
    for dtype in (torch.float32, torch.float64):
        assert_same(call(ours, logits, *arguments), call(theirs, logits, *arguments, dtype=dtype))
    dtypes = [call(function, logits, *arguments, dtype=torch.bfloat16)[0].dtype for function in pairs[name]]
    assert dtypes == [torch.float32, torch.bfloat16]


@pytest.mark.parametrize("temperature", [1.0, 0.7])
def test_the_fused_layer_is_verls(pairs, temperature):
    def plain(hidden, weight, labels, temperature):
        policy = torch.distributions.Categorical(logits=hidden @ weight.T / temperature)
        return policy.log_prob(labels), policy.entropy()

    hidden, weight = layer()
    for inputs, labels in (((hidden, weight), LABELS), ((hidden[0], weight), LABELS[0].int())):
        ours, theirs = (call(function, inputs, labels, temperature) for function in pairs["fused"])
        assert_same(ours, theirs)
        assert_same(ours, call(plain, inputs, labels, temperature, dtype=torch.float64))


def test_verls_fused_entropy_has_the_dtype_of_the_layer(pairs):
    ours, theirs = (call(function, layer(), LABELS, dtype=torch.bfloat16) for function in pairs["fused"])
    assert [x.dtype for x in ours[:2]] == [torch.float32, torch.float32]
    assert [x.dtype for x in theirs[:2]] == [torch.float32, torch.bfloat16]


def test_a_masked_column_makes_only_verls_entropy_nan(pairs):
    ours, theirs = (function(torch.tensor([[-INF, 1, 1]])) for function in pairs["entropy"])
    assert_value(ours, torch.tensor([2.0]).double().log())
    assert theirs.isnan().all()


def test_only_verl_raises_for_a_label_of_minus_100(pairs):
    ignored = torch.full_like(LABELS, -100)
    for name, inputs in (("logprobs", [Draw(0).normal(2, 3, 11)]), ("fused", layer())):
        ours, theirs = pairs[name]
        assert not any(x.any() for x in call(ours, inputs, ignored))
        with pytest.raises(RuntimeError, match="out of bounds"):
            call(theirs, inputs, ignored)


def test_linear_cross_entropy_is_that_of_verls_triton_kernels(tmp_path):
    require("verl", "triton")
    for results in results_of("run_verl_kernels.py", tmp_path, "triton.runtime.interpreter"):
        assert_same(*results["whole"])
        assert_same(*results["split"])
        ours, theirs = results["fp16"]
        assert_same(ours[:2], theirs[:2])  # logits that were rounded to fp16 would be far off
        assert results["refuses"] == (False, True)
