"""One of one or two ranks that train stock and patched models, for test_transformers_training.py."""

import gc
import os
import sys
import warnings
from pathlib import Path

import tiny_models as tiny
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments
from transformers.distributed import DistributedConfig

import vcollect as vc
from vcollect._ops import dtensors

FOLDER, RANK, RANKS = Path(sys.argv[1]), int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
LLAMA, GEMMA = "LlamaForCausalLM", "Gemma2ForCausalLM"  # the second has a softcap, and tied weights
patch = vc.compat.transformers.patch


def whole(x):
    return dtensors.whole(x).detach().clone()


def watched(model):
    """The list gets whether each call in training mode was fused."""
    fused = []
    model.register_forward_hook(lambda module, _, out: fused.extend([out.logits is None] * module.training))
    return fused


def with_trainer(name, is_patched):
    columns = [tiny.batch(rows=4, seed=seed) for seed in range(5)]
    data = [{key: x[row] for key, x in each.items()} for each in columns for row in range(4)]
    settings = TrainingArguments(
        str(FOLDER),
        use_cpu=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        max_steps=10,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        optim="sgd",  # Adam or clipping would hide a gradient of the wrong scale
        max_grad_norm=0,
        learning_rate=0.02,
        logging_steps=1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = tiny.build(name)
    start, fused = {key: whole(x) for key, x in model.named_parameters()}, watched(model)
    trainer = Trainer(patch(model) if is_patched else model, settings, train_dataset=data, eval_dataset=data)
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    return {
        "losses": torch.tensor([*losses, trainer.evaluate()["eval_loss"]]),
        "updates": {key: x.detach() - start[key] for key, x in model.named_parameters()},
        "fused": fused,
    }


class Widths(TorchDispatchMode):
    """Notes the last dimension of every ordinary tensor of floats that an operator makes."""

    def __init__(self):
        super().__init__()
        self.seen = set()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        result = operator(*args, **(kwargs or {}))
        floats = [x for x in tree_leaves(result) if isinstance(x, torch.Tensor) and x.is_floating_point()]
        self.seen |= {x.shape[-1] for x in floats if x.ndim and not hasattr(x, "placements")}
        return result


def two_steps(model, seed):
    """Each adds up two micro-batches. The second step shows a weight that a wrapper has left stale."""
    fused, losses = watched(model), []
    optimizer = torch.optim.SGD([x for x in model.parameters() if x.requires_grad], 0.02, foreach=False)
    for step in range(2):
        optimizer.zero_grad()
        for rows in (2, 3):
            losses.append(model(**tiny.batch(rows, seed + 10 * step)).loss)
            losses[-1].backward()
        gradients = {key: whole(x.grad) for key, x in model.named_parameters() if x.grad is not None}
        optimizer.step()
    return {"losses": torch.stack(losses).detach(), "updates": gradients, "fused": fused}


UNITS = {
    "in the root": lambda model: [],
    "alone": lambda model: [model.lm_head],
    "with the norm": lambda model: [[model.model.norm, model.lm_head]],
    "with the embedding": lambda model: [[model.model.embed_tokens, model.lm_head]],
}


def with_fsdp(name, units, is_patched, only_head=False, **settings):
    model = tiny.build(name)
    if only_head:
        model.model.requires_grad_(False)
    if is_patched:
        patch(model)
    for unit in [*model.model.layers, *UNITS[units](model), model]:
        fully_shard(unit, reshard_after_forward=True, **settings)
    return two_steps(model, RANK)


def loaded(name, is_patched, **settings):
    folder = FOLDER / f"{name}-{is_patched}-{'-'.join(settings)}"
    tiny.build(name).save_pretrained(folder)
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(folder, **settings).train()
    return patch(model) if is_patched else model


def with_tp_plan(name, is_patched):
    model = loaded(name, is_patched, tp_plan="auto")
    results = two_steps(model, 0)
    with Widths() as widths:
        model(**tiny.batch()).loss.backward()
    return results | {"widths": widths.seen, "rows": len(model.lm_head.weight.to_local())}


def scenarios():
    for name in (LLAMA, "MixtralForCausalLM"):
        yield f"trainer/{name}", lambda is_patched: with_trainer(name, is_patched)
    if RANKS == 1:
        return
    for units in UNITS:
        name = GEMMA if units == "with the embedding" else LLAMA
        yield f"fsdp/{units}", lambda is_patched: with_fsdp(name, units, is_patched)
    yield "fsdp/only the head", lambda is_patched: with_fsdp(LLAMA, "alone", is_patched, only_head=True)
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, output_dtype=torch.float32)
    yield "fsdp/bf16", lambda is_patched: with_fsdp(LLAMA, "alone", is_patched, mp_policy=policy)
    for name in (LLAMA, GEMMA):
        settings = {"distributed_config": DistributedConfig(fsdp_size=2)}
        yield f"fsdp/{name}", lambda is_patched: two_steps(loaded(name, is_patched, **settings), RANK)
    for name in (LLAMA, GEMMA, "PhiForCausalLM"):
        yield f"tp_plan/{name}", lambda is_patched: with_tp_plan(name, is_patched)


warnings.simplefilter("error", vc.VcollectWarning)
if RANKS > 1:
    dist.init_process_group("gloo")
saved = {name: [run(True), run(False)] for name, run in scenarios()}
torch.save(saved, FOLDER / f"{RANK}.pt")
if RANKS > 1:
    gc.collect()  # gloo can abort at exit if a DDP model still holds the group
    dist.destroy_process_group()
