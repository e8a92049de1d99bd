"""One of two ranks that run megatron-core, and verl's entropy on top of it, for test_real_megatron.py."""

import gc
import importlib.util
import runpy
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from manual import code_of
from megatron.core import parallel_state, tensor_parallel
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.identity_op import IdentityFuncOp, IdentityOp

import vcollect as vc

FOLDER, PAGE = Path(sys.argv[1]), code_of("megatron.md")
torch.manual_seed(0)
TOKENS, LABELS = torch.randint(12, (2, 3, 5))
LOGITS, UPSTREAM = torch.randn(3, 5, 12), torch.randn(3, 5)


def gpt(**settings):
    torch.manual_seed(0)
    sizes = {"num_layers": 1, "hidden_size": 8, "num_attention_heads": 2, "tensor_model_parallel_size": 2}
    config = TransformerConfig(
        **sizes, use_cpu_initialization=True, hidden_dropout=0, init_method_std=0.5, **settings
    )
    layer = get_gpt_layer_local_spec()
    # Megatron's attention allocates its buffers on a GPU, so the layer goes without it.
    layer.submodules.self_attention, layer.submodules.self_attn_bda = IdentityOp, IdentityFuncOp
    return GPTModel(config, layer, 12, 5, pg_collection=ProcessGroupCollection.use_mpu_process_groups())


def backward_functions(node):
    """The names of the autograd nodes from `node` down, which tell whose loss ran."""
    below = [backward_functions(child) for child, _ in node.next_functions if child is not None]
    return {node.name()}.union(*below)


def step(model, in_float64=False):
    inputs = TOKENS, torch.arange(5).expand(3, 5), None
    if in_float64:
        logits = vc.unshard(model.double()(*inputs), -1, dist.group.WORLD)
        loss = F.cross_entropy(logits.mT, LABELS, reduction="none")
    else:
        loss = model(*inputs, labels=LABELS)
    functions = backward_functions(loss.grad_fn)
    (loss * UPSTREAM).mean().backward()
    gradients = [weight.grad.flatten() for weight in model.parameters() if weight.grad is not None]
    return {"loss": loss.detach(), "gradients": torch.cat(gradients), "functions": functions}


def run_models():
    plain, wrapped, fused = gpt(), gpt(), gpt(cross_entropy_loss_fusion=True)
    for model in (plain, torch.nn.Sequential(wrapped), fused):
        PAGE.use_vcollect(model)
    results = {"plain": step(plain), "wrapped": step(wrapped), "fused": step(fused)}
    with mock.patch.object(
        tensor_parallel, "vocab_parallel_cross_entropy", PAGE.vocab_parallel_cross_entropy
    ):
        results["assigned"] = step(gpt())
    return results | {"stock": step(gpt()), "float64": step(gpt(), in_float64=True)}


def call(function, whole, *arguments):
    """What `function` does with this rank's shard. It has to find Megatron's group itself."""
    leaf = vc.shard(whole, -1, parallel_state.get_tensor_model_parallel_group()).clone().requires_grad_()
    logits = leaf.clone()
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        value = function(logits, *arguments)
        overwritten = not torch.equal(logits, leaf)
        value.backward(UPSTREAM.to(value.dtype))
    return {
        "value": value.detach(),
        "gradient": leaf.grad,
        "overwritten": overwritten,
        "all_reduces": all_reduce.call_count,
    }


def run_losses():
    ours, theirs = PAGE.vocab_parallel_cross_entropy, tensor_parallel.vocab_parallel_cross_entropy
    cases = {"plain": (LABELS,), "smoothed": (LABELS, 0.1), "ignored": (torch.full_like(LABELS, -100),)}
    results = {name: [call(loss, LOGITS, *case) for loss in (ours, theirs)] for name, case in cases.items()}
    return results | {"logits": LOGITS, "out of range": call(theirs, LOGITS, torch.full_like(LABELS, 12))}


def run_verl(package):
    # Importing the package would need Ray and much else. This file needs only Megatron.
    file = Path(package.origin).parent / "utils" / "megatron" / "tensor_parallel.py"
    theirs = runpy.run_path(str(file))["vocab_parallel_entropy"]

    def ours(logits):
        return code_of("migrating.md").vocab_parallel_entropy(logits, dist.group.WORLD)

    masked = LOGITS.index_fill(-1, torch.tensor(3), -torch.inf)
    return {
        "plain": [call(ours, LOGITS), call(theirs, LOGITS.double())],
        "bf16": [call(entropy, LOGITS.bfloat16()) for entropy in (ours, theirs)],
        "masked": [call(entropy, masked) for entropy in (ours, theirs)],
    }


warnings.simplefilter("error", vc.VcollectWarning)
dist.init_process_group("gloo")
parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
saved = {"models": run_models(), "losses": run_losses()}
if verl := importlib.util.find_spec("verl"):
    saved["verl"] = run_verl(verl)

parallel_state.destroy_model_parallel()
parallel_state.initialize_model_parallel(tensor_model_parallel_size=1)
saved["smoothed on one rank"] = call(tensor_parallel.vocab_parallel_cross_entropy, LOGITS, LABELS, 0.1)
torch.save(saved, FOLDER / f"{dist.get_rank()}.pt")

parallel_state.destroy_model_parallel()
gc.collect()  # gloo can abort at exit if a model still holds a group
dist.destroy_process_group()
