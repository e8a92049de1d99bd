"""Trains tiny models with TRL's trainers, stock and patched, for test_real_trl.py.

usage: run_trl.py FOLDER RUN...
"""

import contextlib
import functools
import gc
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import trl
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, Gemma2Config, LlamaConfig, PreTrainedTokenizerFast
from trl.kernels.chunked_divergence import ChunkedDivergenceFunction
from trl.kernels.chunked_logprob import ChunkedLogProbFunction
from trl.trainer import distillation_trainer, utils

import vcollect as vc
from vcollect._ops.dtensors import whole
from vcollect.compat import trl as compat

FOLDER, RANK = Path(sys.argv[1]), int(os.environ.get("RANK", "0"))
CLASSES, STEPS = 16, 10
SETTINGS = {
    "output_dir": str(FOLDER / "output"),
    "use_cpu": True,
    "ddp_backend": "gloo" if "RANK" in os.environ else None,
    "bf16": False,
    "gradient_checkpointing": False,
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 2,
    # Adam or clipping would hide a gradient of the wrong scale.
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": 0.05,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}
SAMPLING = {"max_completion_length": 5, "temperature": 0.8}


def texts(seed):
    """Of 1 to 7 tokens, so that ranks and micro-batches have unequal numbers."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(1, 8, (16,), generator=generator).tolist()
    rows = [torch.randint(2, CLASSES, (length,), generator=generator).tolist() for length in lengths]
    return ["".join(f" w{token}" for token in row) for row in rows]


def tokenizer():
    names = ["<pad>", "<end>", *[f"w{token}" for token in range(2, CLASSES)]]
    words = Tokenizer(models.WordLevel({name: token for token, name in enumerate(names)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    return PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", eos_token="<end>")


def save_model(family, width):
    """Its folder, from which TRL loads the reference model too."""
    torch.manual_seed(width)
    sizes = {"hidden_size": width, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": CLASSES}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 4}
    options = {**sizes, **heads, "initializer_range": 0.3, "pad_token_id": 0, "eos_token_id": 1}
    # Gemma ties its weights and has a softcap.
    config = (
        LlamaConfig(**options) if family == "llama" else Gemma2Config(final_logit_softcapping=2.0, **options)
    )
    model, folder = AutoModelForCausalLM.from_config(config), FOLDER / f"{family}-{width}-{RANK}"
    model.save_pretrained(folder)
    return str(folder)


# Before there is a process group, in which only rank 0 would save.
MODELS = {
    "llama": save_model("llama", 8),
    "gemma": save_model("gemma", 8),
    "teacher": save_model("llama", 12),
}


def reward(completion_ids, **_):
    # RLOO does not normalise its rewards. Larger ones make its steps unstable, which magnifies rounding.
    return [sum(ids) % 5 / 8 for ids in completion_ids]


def build(name, columns, settings, family="llama", lora=False, **arguments):
    data = Dataset.from_dict({"prompt": texts(0), **columns})
    if lora:
        from peft import LoraConfig

        arguments["peft_config"] = LoraConfig(
            r=2, target_modules=["v_proj", "down_proj"], init_lora_weights=False
        )
    model, config = MODELS[family], getattr(trl, f"{name}Config")(**(SETTINGS | settings))
    torch.manual_seed(0)
    return getattr(trl, f"{name}Trainer")(
        model=model,
        args=config,
        train_dataset=data,
        eval_dataset=data.select(range(4)),
        processing_class=tokenizer(),
        **arguments,
    )


def sft(settings=(), **options):
    return build("SFT", {"completion": texts(1)}, dict(settings), **options)


def dpo(settings=(), **options):
    return build(
        "DPO", {"chosen": texts(1), "rejected": texts(2)}, {"beta": 0.5, **dict(settings)}, **options
    )


def kto():
    return build("KTO", {"completion": texts(1), "label": [True, False] * 8}, {"beta": 0.5})


def on_policy(name, **settings):
    return build(name, {}, {**SAMPLING, "num_generations": 2, "beta": 0.1, **settings}, reward_funcs=reward)


def distillation(beta, family="llama"):
    return build("Distillation", {}, {**SAMPLING, "beta": beta}, family, teacher_model=MODELS["teacher"])


TRAINERS = {
    "SFT": sft,
    "DPO": dpo,
    "KTO": kto,
    "GRPO": lambda: on_policy("GRPO"),
    "RLOO": lambda: on_policy("RLOO"),
    "distillation": lambda: distillation(1.0),
    "SFT with LoRA and checkpointing": lambda: sft({"gradient_checkpointing": True}, lora=True),
    "DPO with WPO and a softcap": lambda: dpo({"use_weighting": True}, family="gemma"),
    "GRPO with an entropy bonus": lambda: on_policy("GRPO", entropy_coef=0.1, num_iterations=2),
    "distillation with forward KL": lambda: distillation(0.0),
    "distillation with JSD and a softcap": lambda: distillation(0.5, "gemma"),
}


def weights(model):
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()
    return torch.nn.utils.parameters_to_vector([whole(x) for x in model.parameters()]).detach().clone()


def train(trainer):
    start = weights(trainer.model)
    trainer.train()
    trainer.evaluate()
    assert isinstance(trainer.model, FSDPModule) == ("fsdp" in SETTINGS)
    return {"logs": trainer.state.log_history, "change": weights(trainer.model) - start}


@contextlib.contextmanager
def without_trls_functions():
    failure = {"side_effect": AssertionError("TRL's own function ran")}
    with (
        mock.patch.object(ChunkedLogProbFunction, "forward", **failure),
        mock.patch.object(ChunkedDivergenceFunction, "forward", **failure),
    ):
        yield


@contextlib.contextmanager
def fsdp():
    """accelerate chooses FSDP only on accelerators. The choice lasts, so these runs have to come last."""
    stock = AcceleratorState.__init__

    def choosing_fsdp(self, *args, fsdp_plugin=None, **kwargs):
        stock(self, *args, fsdp_plugin=fsdp_plugin, **kwargs)
        if fsdp_plugin is not None:
            self.distributed_type = PartialState().distributed_type = DistributedType.FSDP
            self.fsdp_plugin = fsdp_plugin

    with (
        mock.patch.object(AcceleratorState, "__init__", choosing_fsdp),
        mock.patch.dict(SETTINGS, fsdp=True, fsdp_config={"version": 2}),
    ):
        yield


def compare(name):
    if name.endswith(" under FSDP"):
        with fsdp():
            return compare(name.removesuffix(" under FSDP"))
    # With one process, the trainers pass only the rows that count, as they do on a GPU.
    with mock.patch.object(utils, "_use_triton", return_value="RANK" not in os.environ):
        stock = train(TRAINERS[name]())
        trainer = TRAINERS[name]()  # before the patch
        compat.patch()
        with without_trls_functions():
            patched = train(trainer)
        compat.unpatch()
    return {"stock": stock, "patched": patched}


def functions():
    return utils._ChunkedLogProbFunction, distillation_trainer._chunked_divergence_loss


def refusal(context):
    """The error of `patch`, and whether it has changed nothing."""
    with context:
        before = dict(vars(utils)), dict(vars(distillation_trainer))
        try:
            compat.patch()
        except NotImplementedError as error:
            return str(error), before == (vars(utils), vars(distillation_trainer))
    return "no error", False


@contextlib.contextmanager
def without(module, name):
    with mock.patch.dict(vars(module)):
        delattr(module, name)
        yield


@contextlib.contextmanager
def defaults(function, values):
    before, function.__defaults__ = function.__defaults__, values
    yield
    function.__defaults__ = before


def try_patching():
    stock = functions()
    compat.unpatch()
    untouched = functions() == stock
    compat.patch()
    once = functions()
    compat.patch()
    twice = functions()
    compat.unpatch()
    wrapper = functools.wraps(stock[1])(lambda *args, **kwargs: stock[1](*args, **kwargs))
    other_defaults = (*stock[1].__defaults__[:-1], 2.0)
    return {
        "unpatching the stock library does nothing": untouched,
        "both are replaced": once[0] is not stock[0] and once[1] is not stock[1],
        "twice is once": twice == once,
        "one unpatch restores both": functions() == stock,
        "release": refusal(mock.patch("importlib.metadata.version", return_value="1.21.0")),
        "missing": refusal(without(distillation_trainer, "_chunked_divergence_loss")),
        "signature": refusal(mock.patch.object(distillation_trainer, "_chunked_divergence_loss", utils.pad)),
        "wrapped": refusal(mock.patch.object(distillation_trainer, "_chunked_divergence_loss", wrapper)),
        "defaults": refusal(defaults(stock[1], other_defaults)),
    }


warnings.simplefilter("error", vc.VcollectWarning)
saved = {name: try_patching() if name == "patching" else compare(name) for name in sys.argv[2:]}
torch.save(saved, FOLDER / f"{RANK}.pt")
if dist.is_initialized():
    gc.collect()  # gloo can abort at exit if a DDP model still holds the group
    dist.destroy_process_group()
