import torch
from common import files_in, main, weights
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

SETTINGS = {
    "use_cpu": True,
    "ddp_backend": "gloo",
    "max_steps": 4,
    "save_steps": 2,
    "logging_steps": 1,
    "per_device_train_batch_size": 2,
    "per_device_eval_batch_size": 2,
    "learning_rate": 1e-2,
    "report_to": [],
    "disable_tqdm": True,
}
TOKENS = torch.randint(32, (14, 8), generator=torch.Generator().manual_seed(0))


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=32, initializer_range=0.2, **sizes))


def observe(make_trainer, folder):
    trainer = make_trainer()
    trainer.train()
    evaluation = trainer.evaluate()
    trainer.save_model(folder / "final")
    files = files_in(folder)
    resumed = make_trainer()
    resumed.train(resume_from_checkpoint=str(folder / "checkpoint-2"))
    return {
        "rank": trainer.args.process_index,
        "device": str(trainer.model.device),
        "losses": torch.tensor([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]),
        "evaluation": torch.tensor(evaluation["eval_loss"]),
        "weights": weights(trainer.model),
        "files": files,
        "saved": load_file(folder / "final" / "model.safetensors"),
        "resumed": weights(resumed.model),
    }


def train(folder, **settings):
    data = [{"input_ids": row, "labels": row} for row in TOKENS]

    def make_trainer():
        arguments = TrainingArguments(str(folder), **SETTINGS | settings)
        return Trainer(llama(), arguments, train_dataset=data, eval_dataset=data)

    return observe(make_trainer, folder)


if __name__ == "__main__":
    main(train)
