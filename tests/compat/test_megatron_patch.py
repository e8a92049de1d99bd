"""`vc.compat.megatron.patch` on megatron-core's `GPTModel`, beside the stock one, on two real ranks."""

import importlib.metadata
import math
import os
from pathlib import Path

import pytest
import torch
from harness import assert_value
from libraries import require
from real_ranks import forked_torchrun, torchrun

pytestmark = pytest.mark.slow

TEN_STEPS = ["tensor parallel", "sequence parallel", "bf16", "bf16, sequence parallel"]
FUSED = [
    *TEN_STEPS,
    "fp16",
    "fused accumulation",
    "fused accumulation, tied",
    "fused accumulation, with logits",
    "frozen",
    "bias",
    "cross_entropy_loss_fusion",
    "mup",
    "logit_dtype",
    "overlap_param_gather",
    "pipeline",
]
UNFUSED = {  # with what the warning has to name
    "multi-token prediction": "mtp_num_layers",
    "mup, negative": "mup_output_mult",
    "FSDP's mark": "FSDP",
    "subclass of weight": "Quantized",
    "gathered": "parallel_output",
    "gathered at runtime": "runtime_gather_output",
    "backward hook": "a hook",
    "frozen, with a bias": "bias",
    "frozen product": "_forward_impl",
    "fp16, fused accumulation": "fp16",
    "softcap in the layer": "CappedLinear",
    "softcap in a hook": "a hook",
    "softcap in the product": "_forward_impl",
    "softcap in every product": "linear_with_grad_accumulation_and_async_allreduce",
    "softcap in the model": "_postprocess",
    "softcap in the instance": "_postprocess",
    "softcap in the scale": "_scale_logits",
    "output_processor": "output_processor",
    "observed": "output_logits",
    "deferred": "defer_embedding_wgrad_compute",
}
OTHERS = [
    "float64",
    "main_grad without DDP",
    "forward fallbacks",
    "patch and unpatch",
    "copies",
    "later loss",
    "refusals",
    "replaced losses",
]
ON_THE_GPU = ["sequence parallel", "bf16", "bf16, sequence parallel", "fused accumulation"]
FIRST_RELEASE = {
    "mup": (0, 17),
    "mup, negative": (0, 17),
    "logit_dtype": (0, 20),
    "output_processor": (0, 18),
    "observed": (0, 20),
}
PRECISION = {
    "bf16": torch.bfloat16,
    "bf16, sequence parallel": torch.bfloat16,
    "logit_dtype": torch.bfloat16,
    "cross_entropy_loss_fusion": torch.bfloat16,
    "backward hook": torch.bfloat16,
    "fp16": torch.float16,
    "fp16, fused accumulation": torch.float16,
}


def in_this_release(names):
    try:
        release = tuple(int(part) for part in importlib.metadata.version("megatron-core").split(".")[:2])
    except importlib.metadata.PackageNotFoundError:
        return list(names)  # whose tests are then skipped
    return [name for name in names if release >= FIRST_RELEASE.get(name, ())]


def run(folder, device, names):
    """Runs scenarios, and returns a function that gives the results of one on each rank."""
    require("megatron")
    command = [Path(__file__).with_name("run_megatron_patch.py"), folder, device, *in_this_release(names)]
    env = {"TORCHDYNAMO_DISABLE": "1"}  # or Megatron would spend most of the test compiling
    try:
        if device == "cuda":
            finished = torchrun(2, *command, env=env, timeout=150)
        else:
            env |= {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": search_path()}
            finished = forked_torchrun(2, *command, preload=["megatron_models"], strict=False, env=env)
        output = finished.stdout + finished.stderr
    except TimeoutError as error:
        output = str(error)  # the scenarios that did finish still count

    def results_of(name):
        files = [folder / f"{name}.{rank}.pt" for rank in range(2)]
        saved = [torch.load(file) for file in files if file.exists()]
        assert not any("traceback" in each for each in saved), "\n".join(
            x.get("traceback", "") for x in saved
        )
        assert len(saved) == 2, output
        return [each["result"] for each in saved]

    return results_of


def search_path():
    folders = [Path(__file__).parents[2], Path(__file__).parents[1], Path(__file__).parent]
    return os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get("PYTHONPATH")])])


@pytest.fixture(scope="module")
def on_the_cpu(tmp_path_factory):
    return run(tmp_path_factory.mktemp("megatron"), "cpu", [*FUSED, *UNFUSED, *OTHERS])


@pytest.fixture(scope="module")
def on_the_gpu(tmp_path_factory):
    return run(tmp_path_factory.mktemp("megatron"), "cuda", ON_THE_GPU)


def assert_follows(patched, stock, dtype=torch.float32):
    """Each token's loss, and each parameter's gradient at each step, to some roundings of `dtype`."""
    tolerance = 1e-5 if dtype == torch.float32 else 4 * torch.finfo(dtype).eps
    assert stock["gradients"]
    for ours, theirs in zip(patched["losses"], stock["losses"], strict=True):
        torch.testing.assert_close(ours.double(), theirs.double(), rtol=tolerance, atol=0)
    for step, (ours, theirs) in enumerate(zip(patched["gradients"], stock["gradients"], strict=True)):
        assert ours.keys() == theirs.keys()
        for name, expected in theirs.items():
            error, size = (ours[name] - expected).norm(), expected.norm()
            assert error <= tolerance * size < math.inf, f"{name} is off by {error / size:.1e} at step {step}"


def check_training(ranks, name, owner):
    for rank, runs in enumerate(ranks):
        has_loss = rank == 1 or name not in ("pipeline", "deferred")
        assert runs["stock"]["owners"] == ["megatron"] * has_loss
        assert runs["patched"]["owners"] == [owner] * has_loss
        assert len(runs["stock"]["gradients"]) >= (10 if name in TEN_STEPS else 1)
        assert_follows(runs["patched"], runs["stock"], PRECISION.get(name, torch.float32))
        if name == "logit_dtype":  # logits that were rounded to bf16 would pass the check above
            torch.testing.assert_close(runs["patched"]["losses"], runs["stock"]["losses"])
    if owner == "fused":
        assert not any(runs["patched"]["warnings"] for runs in ranks)


@pytest.mark.parametrize("name", in_this_release(FUSED))
def test_the_fused_layer_trains_as_the_stock_one(on_the_cpu, name):
    check_training(on_the_cpu(name), name, "fused")


@pytest.mark.gpu
@pytest.mark.parametrize("name", ON_THE_GPU)
def test_the_fused_layer_trains_as_the_stock_one_on_the_gpu(on_the_gpu, name):
    check_training(on_the_gpu(name), name, "fused")


@pytest.mark.parametrize("name", in_this_release(UNFUSED))
def test_a_layer_that_cannot_be_fused_says_why_and_trains_as_the_stock_one(on_the_cpu, name):
    ranks = on_the_cpu(name)
    check_training(ranks, name, "unfused")
    (warning,) = ranks[1]["patched"]["warnings"]
    assert UNFUSED[name] in warning


@pytest.mark.parametrize("name", ["main_grad", "config_logger_dir", "inference_context"])
def test_a_call_that_cannot_be_fused_says_why_and_has_the_stock_loss(on_the_cpu, name):
    ranks = [cases[name] for cases in on_the_cpu("forward fallbacks")]
    for stock, patched in ranks:
        assert (stock["owners"], patched["owners"]) == (["megatron"], ["unfused"])
        torch.testing.assert_close(patched["loss"], stock["loss"])
    (warning,) = ranks[1][1]["warnings"]
    assert name in warning


def test_the_results_are_those_of_float64_and_a_negative_label_gives_0(on_the_cpu):
    for runs in on_the_cpu("float64"):
        assert runs["patched"]["owners"] == ["fused"]
        assert (runs["patched"]["losses"][0] == 0).any()
        assert_follows(runs["patched"], runs["stock"])


def test_fused_accumulation_adds_to_main_grad_without_ddp(on_the_cpu):
    for stock, patched in on_the_cpu("main_grad without DDP"):
        assert patched["owners"] == ["fused"]
        assert stock["grad"] is patched["grad"] is None
        torch.testing.assert_close(patched["main_grad"], stock["main_grad"])


def test_the_patch_changes_only_the_loss_and_can_be_repeated_and_undone(on_the_cpu):
    for seen in on_the_cpu("patch and unpatch"):
        stock = seen["stock"]
        assert seen["returns the model"]
        for name in ("not patched", "once", "twice", "after an error", "undone"):
            is_patched = name not in ("not patched", "undone")
            assert seen[name]["owners"] == ["fused" if is_patched else "megatron"]
            assert seen[name]["attributes"] == seen["once" if is_patched else "stock"]["attributes"]
            assert seen[name]["attributes"][1:] == stock["attributes"][1:]
            assert seen[name]["sharded state"] == stock["sharded state"]
            assert_value(seen[name]["evaluated"], stock["evaluated"].double())
            for part in ("logits", "state"):
                torch.testing.assert_close(seen[name][part], stock[part], rtol=0, atol=0)


def test_a_deep_copy_is_patched_apart_from_its_original(on_the_cpu):
    for runs in on_the_cpu("copies"):
        assert runs["patched"]["owners"] == runs["patched"]["original"] == ["fused"]
        assert_follows(runs["patched"], runs["stock"])


def test_a_label_beyond_the_vocabulary_raises(on_the_cpu):
    for seen in on_the_cpu("patch and unpatch"):
        assert seen["too large"].startswith("ValueError")


def test_the_manuals_line_patches_a_list_whose_first_chunk_has_no_output_layer(on_the_cpu):
    for seen in on_the_cpu("patch and unpatch"):
        assert seen["chunks"] == ["fused"]


def test_a_refusal_names_its_reason_and_changes_no_chunk(on_the_cpu):
    for refusals in on_the_cpu("refusals"):
        assert len(refusals["patching"]) == 8
        for reason, (error, owners) in refusals["patching"].items():
            assert reason in error
            assert owners == [["megatron"], ["megatron"]]


def test_a_loss_that_is_set_after_the_patch_is_not_ignored(on_the_cpu):
    for refusals in on_the_cpu("refusals"):
        assert "its vocab_parallel_cross_entropy is not Megatron's" in refusals["calling"]


def test_a_method_that_is_set_on_the_model_after_the_patch_gets_the_logits(on_the_cpu):
    for runs in on_the_cpu("later loss"):
        assert runs["patched"]["owners"] == ["unfused"]
        assert_follows(runs["patched"], runs["stock"])


@pytest.mark.parametrize("name", ["a wrapper of vcollect's", "native", "te"])
def test_a_loss_in_place_of_the_one_that_the_model_calls_is_refused(on_the_cpu, name):
    for errors in on_the_cpu("replaced losses"):
        assert errors["vcollect's"] is None
        assert "cross_entropy is not Megatron's" in str(errors[name])
