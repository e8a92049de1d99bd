"""One of two ranks that run a `GPTModel` with and without the patch, for test_megatron_patch.py.

    run_megatron_patch.py FOLDER DEVICE SCENARIO...

It saves what each scenario returns, or its traceback, as soon as that is known.
"""

import copy
import dataclasses
import datetime
import functools
import importlib
import sys
import traceback
import warnings
from pathlib import Path
from unittest import mock

import megatron_models as models
import torch
import torch.distributed as dist
import torch.nn.functional as F
from manual import code_of
from megatron.core import parallel_state, tensor_parallel
from megatron.core.inference.contexts import StaticInferenceContext
from megatron.core.models.common.language_module import language_module
from megatron.core.models.gpt import GPTModel

import vcollect as vc
from vcollect import _launch, _warnings
from vcollect.compat import megatron as compat

FOLDER, DEVICE, NAMES = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]
BF16 = {"dtype": torch.bfloat16}
FUSION = {"gradient_accumulation_fusion": True}
gpt, batch = functools.partial(models.gpt, DEVICE), functools.partial(models.batch, DEVICE)


def with_warnings(function):
    """Adds the messages of vcollect's warnings to the dict that `function` returns."""
    _warnings.forget()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", vc.VcollectWarning)
        result = function()
    return result | {
        "warnings": [str(w.message) for w in caught if w.category.__module__ == _warnings.__name__]
    }


def training(*, steps=10, ranks=(2, 1), ddp=None, change=lambda model: None, **settings):
    """Trains a stock model and a patched one. `ranks` are the sizes of tensor and pipeline parallelism."""
    models.split_ranks(DEVICE, *ranks)

    def run(patch):
        model = gpt(**settings)
        change(model)
        return models.train(patch(models.wrapped(model, **(ddp or {}))), DEVICE, steps)

    return {"stock": run(lambda chunks: chunks), "patched": with_warnings(lambda: run(compat.patch))}


def in_chunks(**settings):
    """As `training`, with the logits in several chunks, as they are at real sizes."""

    def cross_entropy(logits, *args, **kwargs):
        return vc.cross_entropy(dataclasses.replace(logits, chunk_size=10), *args, **kwargs)

    with mock.patch.object(compat, "cross_entropy", cross_entropy):
        return training(**settings)


def freeze(model):
    model.output_layer.weight.requires_grad_(False)


def add_a_bias(model):
    model.output_layer.bias = torch.nn.Parameter(torch.randn(models.CLASSES // 2, device=DEVICE))


def train_only_a_bias(model):
    freeze(model)
    add_a_bias(model)


def freeze_the_product(model):
    model.output_layer._forward_impl = tensor_parallel.layers.linear_with_frozen_weight


def gather_at_runtime(model):
    model.forward = functools.partial(model.forward, runtime_gather_output=True)


def halve_in_a_backward_hook(model):
    model.output_layer.register_full_backward_pre_hook(lambda layer, grads: (grads[0] / 2, None))


def also_train_on_logits(model):
    """Megatron's own product then marks the weight as done, in the same step as the fused one."""
    forward = model.forward

    def both(**inputs):
        return forward(**inputs) + forward(**inputs | {"labels": None}).square().mean()

    model.forward = both


def defer_only_in_the_output_layer(model):
    """Transformer Engine's layers ignore the setting, while those that replace them here would fail on it."""
    config = copy.copy(model.config)
    config.defer_embedding_wgrad_compute = False
    for module in model.decoder.modules():
        if isinstance(module, tensor_parallel.ColumnParallelLinear):
            module.config = config


def softcap(logits):
    return 2 * torch.tanh(logits / 2)


def cap_in_a_subclass_of_the_layer(model):
    class CappedLinear(tensor_parallel.ColumnParallelLinear):
        def forward(self, *args, **kwargs):
            return softcap(super().forward(*args, **kwargs)[0]), None

    model.output_layer.__class__ = CappedLinear


def cap_in_a_hook(model):
    model.output_layer.register_forward_hook(lambda layer, inputs, outputs: (softcap(outputs[0]), None))


def cap_in_the_product(model):
    stock = model.output_layer._forward_impl
    model.output_layer._forward_impl = functools.wraps(stock)(lambda **call: softcap(stock(**call)))


def with_a_cap_in_every_product():
    name = "linear_with_grad_accumulation_and_async_allreduce"
    stock = getattr(tensor_parallel.layers, name)
    capped = functools.wraps(stock)(lambda *args, **call: softcap(stock(*args, **call)))
    with mock.patch.object(tensor_parallel.layers, name, capped):
        return training(steps=1)


def cap_in_scale_logits(model):
    model._scale_logits = softcap


class CappedGPT(GPTModel):
    def _postprocess(self, *, labels, **call):
        logits = super()._postprocess(labels=None, **call)
        return self.compute_language_model_loss(labels, softcap(logits).transpose(0, 1).contiguous())


def cap_in_the_instance(model):
    def postprocess(*, labels, **call):
        logits = GPTModel._postprocess(model, labels=None, **call)
        return model.compute_language_model_loss(labels, softcap(logits).transpose(0, 1).contiguous())

    model._postprocess = postprocess


def with_fp32_logits():
    def general_gemm(weight, hidden, *, out, **_):
        """The one product that `logit_dtype` needs from Transformer Engine."""
        out.copy_(hidden.float() @ weight.float().T)

    with mock.patch("megatron.core.extensions.transformer_engine.te_general_gemm", general_gemm):
        return training(steps=1, arguments={"logit_dtype": torch.float32}, **BF16)


def with_multi_token_prediction():
    # Without Transformer Engine, this check of 0.21 fails on any layer.
    check = "megatron.core.transformer.multi_token_prediction.is_inference_column_parallel_linear"
    with mock.patch(check, return_value=False, create=True):
        return training(steps=2, mtp_num_layers=1, tied=True)


def mark_as_fsdp_does(model):
    model.output_layer.weight.__fsdp_param__ = True


def subclass_the_weight(model):
    class Quantized(torch.nn.Parameter):
        pass

    model.output_layer.weight = Quantized(model.output_layer.weight.data)


def observed():
    observation = importlib.import_module("megatron.core.tensor_observation")
    kinds = frozenset({"output_logits"})
    with observation.capture_tensor_observations(lambda *seen: seen[3].sum(), kinds):
        return training(steps=1)


def process_the_output(model):
    def processor(hidden_states, output_layer, labels, compute_language_model_loss, **_):
        return compute_language_model_loss(labels, softcap(output_layer(hidden_states)[0]))

    model.forward = functools.partial(model.forward, output_processor=processor)


def against_float64():
    """The patched model beside torch's cross-entropy of the stock model's logits in float64."""
    models.split_ranks(DEVICE)
    inputs, patched, stock = batch(), compat.patch(gpt(tied=True)), gpt(tied=True).double()
    logits = vc.unshard(stock(**inputs | {"labels": None}), -1, dist.group.WORLD)
    labels = inputs["labels"].masked_fill(inputs["labels"] < 0, -100)
    losses = patched(**inputs), F.cross_entropy(logits.mT, labels, reduction="none")
    results = {}
    for name, model, loss in zip(("patched", "stock"), (patched, stock), losses, strict=True):
        owners = sorted(models.whose_loss(loss))
        (loss * inputs["position_ids"]).mean().backward()
        gradients = {name: weight.grad.cpu() for name, weight in model.named_parameters()}
        results[name] = {"losses": [loss.detach().cpu()], "gradients": [gradients], "owners": owners}
    return results


def main_grad_without_ddp():
    models.split_ranks(DEVICE)
    weights = []
    for model in (gpt(**FUSION), compat.patch(gpt(**FUSION))):
        for weight in model.parameters():
            weight.main_grad = torch.ones_like(weight)
        inputs = batch()
        loss = model(**inputs)
        owners = sorted(models.whose_loss(loss))
        (loss * inputs["loss_mask"]).sum().backward()
        weight = model.output_layer.weight
        weights.append({"main_grad": weight.main_grad, "grad": weight.grad, "owners": owners})
    return weights


def forward_fallbacks():
    """For what each warning has to name, a stock and a patched forward. Not all of these could train."""
    models.split_ranks(DEVICE)

    def forward(patch, settings, keywords):
        model, inputs = gpt(), batch()
        # Megatron cannot log the arguments of its own constructors, so the settings come afterwards.
        vars(model.config).update(settings)
        model.output_layer.gradient_accumulation_fusion = model.config.gradient_accumulation_fusion
        loss = patch(model)(**inputs, **keywords())
        return {"loss": loss.detach() * inputs["loss_mask"], "owners": sorted(models.whose_loss(loss))}

    cases = {
        "main_grad": (FUSION, dict),
        "config_logger_dir": ({"config_logger_dir": str(FOLDER / "log")}, dict),
        "inference_context": ({}, lambda: {"inference_context": StaticInferenceContext(8, 64)}),
    }
    return {
        name: (
            forward(lambda model: model, *case),
            with_warnings(functools.partial(forward, compat.patch, *case)),
        )
        for name, case in cases.items()
    }


def snapshot(model):
    """What a user can see of a model."""
    inputs = batch()
    metadata = {"dp_cp_group": parallel_state.get_data_parallel_group(with_context_parallel=True)}
    loss = model(**inputs)
    with torch.no_grad():
        evaluated = model.eval()(**inputs) * inputs["loss_mask"]
    return {
        "owners": sorted(models.whose_loss(loss)),
        "evaluated": evaluated,
        "logits": model.train()(**inputs | {"labels": None}).detach(),
        "state": copy.deepcopy(model.state_dict()),
        "sharded state": repr(model.sharded_state_dict(metadata=metadata)),
        "attributes": [sorted(vars(module)) for module in model.modules()],
    }


def patch_and_unpatch():
    models.split_ranks(DEVICE)
    model = gpt()
    results = {"stock": snapshot(model), "not patched": snapshot(compat.unpatch(model))}
    results["returns the model"] = compat.patch(model) is model
    results["once"] = snapshot(model)
    results["twice"] = snapshot(compat.patch(model))
    results["too large"] = error_of(lambda: model(**batch() | {"labels": batch()["input_ids"] + 256}))
    results["after an error"] = snapshot(model)
    results["undone"] = snapshot(compat.unpatch(model))
    chunks = [gpt(arguments={"post_process": False}), gpt(arguments={"pre_process": False})]
    code_of("megatron.md").use_vcollect(chunks)
    chunks[1].set_input_tensor(chunks[0](**batch()))
    results["chunks"] = sorted(models.whose_loss(chunks[1](**batch())))
    return results


def copies():
    """Copies of a stock model and of a patched one, which then get other weights than their originals."""
    models.split_ranks(DEVICE)
    results = {}
    for name, model in (("stock", gpt()), ("patched", compat.patch(gpt()))):
        # A process group cannot be copied.
        groups = {id(group): group for group in vars(model.pg_collection).values()}
        twin = copy.deepcopy(model, groups)
        twin.output_layer.weight.data *= 2
        results[name] = models.train(models.wrapped(twin), DEVICE, steps=1)
        compat.unpatch(twin)
        results[name]["original"] = sorted(models.whose_loss(model(**batch())))
    return results


def with_a_later_loss():
    def double_the_loss(chunks):
        model = chunks[0].module
        earlier = model.compute_language_model_loss
        model.compute_language_model_loss = lambda labels, logits: earlier(labels, 2 * logits)
        return models.train(chunks, DEVICE, steps=1)

    models.split_ranks(DEVICE)
    stock, patched = models.wrapped(gpt()), compat.patch(models.wrapped(gpt()))
    return {"stock": double_the_loss(stock), "patched": double_the_loss(patched)}


def error_of(function):
    try:
        function()
    except (ValueError, NotImplementedError) as error:
        return f"{type(error).__name__}: {error}"
    return None


def refusals():
    """For each reason: the error, and whose loss a good chunk beside the refused one then has."""
    models.split_ranks(DEVICE)
    good, bad, results = gpt(), gpt(), {}

    def attempt(reason, change, other=bad):
        with change:
            error = error_of(lambda: compat.patch([good, other]))
        results[reason] = error, [sorted(models.whose_loss(model(**batch()))) for model in (good, bad)]

    class OwnLoss(GPTModel):
        def compute_language_model_loss(self, labels, logits):
            return 2 * super().compute_language_model_loss(labels, logits)

    smoothed = functools.partial(tensor_parallel.vocab_parallel_cross_entropy, label_smoothing=0.1)
    holder = bad if hasattr(bad, "vocab_parallel_cross_entropy") else tensor_parallel
    smoothing = mock.patch.object(holder, "vocab_parallel_cross_entropy", smoothed)
    attempt("its vocab_parallel_cross_entropy", smoothing)
    attempt("OwnLoss: its compute_language_model_loss", mock.patch.dict({}), gpt(kind=OwnLoss))
    attempt(
        "GPTModel: its compute_language_model_loss", mock.patch.object(bad, "compute_language_model_loss")
    )
    attempt("TransformerBlock, which holds no GPTModel", mock.patch.dict({}), bad.decoder)
    for setting in ("batch_invariant_mode", "cross_entropy_mxfp8_grad"):
        attempt(setting, mock.patch.object(bad.config, setting, True, create=True))
    for version in ("0.15.3", "0.22.0"):
        attempt(f"megatron-core {version}", mock.patch("importlib.metadata.version", return_value=version))

    compat.patch(bad)
    with smoothing:
        return {"patching": results, "calling": error_of(lambda: bad(**batch()))}


def replaced_losses():
    """What `patch` raises, if anything, with other functions in place of the loss that a model calls."""
    models.split_ranks(DEVICE)

    def attempt(module, name, function, **settings):
        model = gpt()
        vars(model.config).update(settings)
        if hasattr(model, "vocab_parallel_cross_entropy"):
            module, name = model, "vocab_parallel_cross_entropy"
        with mock.patch.object(module, name, function):
            return error_of(lambda: compat.patch(model))

    ours = compat.vocab_parallel_cross_entropy
    smoothed = functools.wraps(ours)(lambda logits, labels, *_: ours(logits, labels, 0.1))
    fusion = functools.partial(attempt, language_module, function=smoothed, cross_entropy_loss_fusion=True)
    return {
        "vcollect's": attempt(tensor_parallel, "vocab_parallel_cross_entropy", ours),
        "a wrapper of vcollect's": attempt(tensor_parallel, "vocab_parallel_cross_entropy", smoothed),
        "native": fusion("fused_vocab_parallel_cross_entropy", cross_entropy_fusion_impl="native"),
        "te": fusion("te_parallel_cross_entropy", cross_entropy_fusion_impl="te"),
    }


OVERLAPPED = {
    "use_distributed_optimizer": True,
    "overlap_param_gather": True,
    "overlap_grad_reduce": True,
    "bucket_size": 1000,
}
once, short = functools.partial(training, steps=1), functools.partial(training, steps=2)
SCENARIOS = {
    "tensor parallel": training,
    "sequence parallel": lambda: in_chunks(sequence_parallel=True, tied=True),
    "bf16": lambda: training(tied=True, **BF16, **FUSION),
    "bf16, sequence parallel": lambda: in_chunks(sequence_parallel=True, **BF16),
    "fp16": lambda: once(dtype=torch.float16),
    "fused accumulation": lambda: short(sequence_parallel=True, ddp={"overlap_grad_reduce": True}, **FUSION),
    "fused accumulation, tied": lambda: short(tied=True, **FUSION),
    "fused accumulation, with logits": lambda: short(change=also_train_on_logits, **FUSION),
    "frozen": lambda: once(change=freeze, sequence_parallel=True, **FUSION),
    "bias": lambda: once(change=add_a_bias),
    "cross_entropy_loss_fusion": lambda: once(cross_entropy_loss_fusion=True, **BF16),
    "mup": lambda: once(use_mup=True, mup_base_hidden_size=16),
    "multi-token prediction": with_multi_token_prediction,
    "logit_dtype": with_fp32_logits,
    "mup, negative": lambda: once(use_mup=True, mup_output_mult=-2.0),
    "FSDP's mark": lambda: once(change=mark_as_fsdp_does),
    "subclass of weight": lambda: once(change=subclass_the_weight),
    "gathered": lambda: once(arguments={"parallel_output": False}),
    "gathered at runtime": lambda: once(change=gather_at_runtime),
    "backward hook": lambda: once(change=halve_in_a_backward_hook, **BF16),  # fp32 logits get overwritten
    "frozen, with a bias": lambda: once(change=train_only_a_bias),
    "frozen product": lambda: once(change=freeze_the_product),
    "softcap in every product": with_a_cap_in_every_product,
    "fp16, fused accumulation": lambda: once(dtype=torch.float16, **FUSION),
    "softcap in the layer": lambda: once(change=cap_in_a_subclass_of_the_layer),
    "softcap in a hook": lambda: once(change=cap_in_a_hook),
    "softcap in the product": lambda: once(change=cap_in_the_product),
    "softcap in the model": lambda: once(kind=CappedGPT),
    "softcap in the instance": lambda: once(change=cap_in_the_instance),
    "softcap in the scale": lambda: once(change=cap_in_scale_logits),
    "output_processor": lambda: once(change=process_the_output),
    "observed": observed,
    "float64": against_float64,
    "main_grad without DDP": main_grad_without_ddp,
    "forward fallbacks": forward_fallbacks,
    "patch and unpatch": patch_and_unpatch,
    "copies": copies,
    "later loss": with_a_later_loss,
    "refusals": refusals,
    "replaced losses": replaced_losses,
    "overlap_param_gather": lambda: training(steps=3, ranks=(1, 1), ddp=OVERLAPPED),
    "pipeline": lambda: short(ranks=(1, 2), tied=True, **FUSION),
    "deferred": lambda: short(
        ranks=(1, 2), defer_embedding_wgrad_compute=True, change=defer_only_in_the_output_layer, **FUSION
    ),
}

if DEVICE == "cuda":
    _launch.claim_gpu()
else:
    models.let_megatron_use_the_cpu()
models.supply_the_kernel_of_apex()
# With no device_id, NCCL connects only those of Megatron's many groups that are used.
dist.init_process_group("nccl" if DEVICE == "cuda" else "gloo", timeout=datetime.timedelta(seconds=90))
for name in [name for name in SCENARIOS if name in NAMES]:  # an order that seldom splits the ranks anew
    try:
        saved = {"result": SCENARIOS[name]()}
    except Exception:
        saved = {"traceback": traceback.format_exc()}
    torch.save(saved, FOLDER / f"{name}.{dist.get_rank()}.pt")
dist.barrier()
parallel_state.destroy_model_parallel()
dist.destroy_process_group()
