"""One of two ranks that train a tiny Llama with transformers and TRL, for test_real_huggingface.py."""

import gc
import importlib.util
import itertools
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import torch.nn.functional as F
from manual import code_of
from tokenizers import Tokenizer, models
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, Trainer, TrainingArguments

import vcollect as vc

FOLDER, PAGE = Path(sys.argv[1]), code_of("migrating.md")
CLASSES, STEPS, RATE, BETA = 23, 2, 0.5, 0.3

# Each step takes all eight sequences, as 2 ranks x 2 micro-batches x 2, so their order does not matter.
# Sequence i ignores its first i labels, so the ranks and micro-batches have different numbers of tokens.
TOKENS = torch.randint(CLASSES, (8, 10), generator=torch.Generator().manual_seed(0))
LABELS = TOKENS.masked_fill(torch.arange(10) < torch.arange(8)[:, None], -100)
COLUMNS = {"input_ids": TOKENS, "labels": LABELS, "attention_mask": torch.ones_like(TOKENS)}
DATA = [{name: column[row].tolist() for name, column in COLUMNS.items()} for row in range(8)]
SETTINGS = {
    "output_dir": str(FOLDER),
    "use_cpu": True,
    "ddp_backend": "gloo",
    "max_steps": STEPS,
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "per_device_eval_batch_size": 4,
    # Adam or clipping would hide a gradient of the wrong scale.
    "optim": "sgd",
    "max_grad_norm": 0,
    "learning_rate": RATE,
    "lr_scheduler_type": "constant",
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": [],
    "disable_tqdm": True,
}


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=CLASSES, initializer_range=0.3, **sizes))


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def train(trainer):
    trainer.train()
    logged = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    evaluation = trainer.evaluate()["eval_loss"]
    return {"losses": torch.tensor([*logged, evaluation]), "weights": weights(trainer.model)}


def train_in_float64(loss_of):
    """The same training on one device, with no Trainer. `loss_of` takes the logits that predict a token."""
    model, losses = llama().double(), []
    optimizer = torch.optim.SGD(model.parameters(), RATE)
    for step in range(STEPS + 1):
        loss = loss_of(model(TOKENS).logits[:, :-1])
        losses.append(loss.detach())
        if step < STEPS:
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return {"losses": torch.stack(losses), "weights": weights(model)}


def loss_with(**options):
    """The manual's loss, with these options of vc.cross_entropy changed."""
    cross_entropy = vc.cross_entropy

    def changed(*tensors, **given):
        return cross_entropy(*tensors, **(given | options))

    def loss(*arguments, **keywords):
        with mock.patch.object(vc, "cross_entropy", changed):
            return PAGE.causal_lm_loss(*arguments, **keywords)

    return loss


class OverridingTrainer(Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        outputs = model(inputs["input_ids"])
        loss = PAGE.causal_lm_loss(outputs, inputs["labels"], num_items_in_batch)
        return (loss, outputs) if return_outputs else loss


def run_trainer():
    def run(loss=None, kind=Trainer, **settings):
        arguments = TrainingArguments(**(SETTINGS | settings))
        return train(kind(llama(), arguments, train_dataset=DATA, eval_dataset=DATA, compute_loss_func=loss))

    recipe, unaveraged = mock.Mock(wraps=PAGE.causal_lm_loss), {"average_tokens_across_devices": False}
    return {
        "stock": run(),
        "recipe": run(recipe),
        "the model's own losses": [call.args[0].loss for call in recipe.call_args_list],
        "float64": train_in_float64(lambda logits: F.cross_entropy(logits.mT, LABELS[:, 1:])),
        "stock, unaveraged": run(**unaveraged),
        "recipe, unaveraged": run(PAGE.causal_lm_loss, **unaveraged),
        "stock, smoothed": run(label_smoothing_factor=0.1),
        "recipe, smoothed": run(loss_with(label_smoothing=0.1)),
        "recipe, with the Trainer's smoothing": run(PAGE.causal_lm_loss, label_smoothing_factor=0.1),
        "start": weights(llama()),
        "one step": run(PAGE.causal_lm_loss, max_steps=1),
        "sharding": run(
            loss_with(sharding=vc.Sharding(batch=dist.group.WORLD, grad_sync="mean")), max_steps=1
        ),
        "no denominator": run(loss_with(denominator=None), max_steps=1),
        "override": run(kind=OverridingTrainer, max_steps=1),
    }


def run_gkd_trainer():
    from datasets import Dataset
    from transformers import default_data_collator
    from trl.experimental.gkd import GKDConfig, GKDTrainer

    words = Tokenizer(models.WordLevel({str(token): token for token in range(CLASSES)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="0", eos_token="2")

    class Switched(GKDTrainer):
        generalized_jsd_loss = staticmethod(PAGE.generalized_jsd_loss)

    def build(kind=GKDTrainer):
        arguments = GKDConfig(**SETTINGS, beta=BETA, lmbda=0, bf16=False, gradient_checkpointing=False)
        data = Dataset.from_list(DATA)
        return kind(llama(), llama(1), arguments, default_data_collator, data, data, tokenizer)

    results = {"stock": train(build())}
    with mock.patch.object(GKDTrainer, "generalized_jsd_loss", side_effect=AssertionError("TRL's loss ran")):
        trainer = build()
        trainer.generalized_jsd_loss = PAGE.generalized_jsd_loss
        return results | {"instance": train(trainer), "class": train(build(Switched))}


def run_trls_loss():
    from trl.experimental.gkd import GKDTrainer

    theirs, ours = GKDTrainer.generalized_jsd_loss, PAGE.generalized_jsd_loss
    student, teacher = torch.randn(2, 2, 3, 11, generator=torch.Generator().manual_seed(0))
    some = torch.tensor([[-100, 4, 0], [9, -100, 1]])

    def differentiate(loss, dtype, *arguments, **keywords):
        leaf = student.to(dtype, copy=True).requires_grad_()
        value = loss(leaf, teacher.to(dtype), *arguments, **keywords)
        return value.detach(), torch.autograd.grad(value, leaf)[0]

    cases = itertools.product((some, None, torch.full_like(some, -100)), (0, BETA, 1), (1, 2), (None, 7))
    masked = [x.index_fill(-1, torch.tensor(0), -torch.inf) for x in (student, teacher)]
    return {
        "pairs": [
            [
                differentiate(loss, dtype, *arguments, num_items_in_batch=items)
                for loss, dtype in ((ours, torch.float32), (theirs, torch.float64))
            ]
            for *arguments, items in cases
        ],
        "inputs": (student, teacher),
        **{how: theirs(student.double(), teacher.double(), reduction=how) for how in ("sum", "mean", "none")},
        "bf16": [loss(student.bfloat16(), teacher.bfloat16()) for loss in (ours, theirs)],
        "masked": [loss(*masked) for loss in (ours, theirs)],
        "without the column": theirs(student[..., 1:].double(), teacher[..., 1:].double()),
    }


warnings.simplefilter("error", vc.VcollectWarning)
dist.init_process_group("gloo")
saved = {"trainer": run_trainer()}
if importlib.util.find_spec("trl"):
    saved |= {"gkd": run_gkd_trainer(), "jsd": run_trls_loss()}
torch.save(saved, FOLDER / f"{dist.get_rank()}.pt")
gc.collect()  # gloo can abort at exit if a DDP model still holds the group
dist.destroy_process_group()
