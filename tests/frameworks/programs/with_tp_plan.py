import torch
import torch.distributed as dist
from common import files_in, main
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from with_trainer import TOKENS, llama


def local(tensor):
    return (tensor.to_local() if hasattr(tensor, "to_local") else tensor).detach().clone()


def train(folder):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    llama().save_pretrained(folder / "start")
    dist.barrier()
    model = AutoModelForCausalLM.from_pretrained(folder / "start", tp_plan="auto")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, foreach=False)
    loss = model.train()(TOKENS, labels=TOKENS).loss
    loss.backward()
    optimizer.step()
    model.save_pretrained(folder / "final")
    files = files_in(folder)
    resumed = AutoModelForCausalLM.from_pretrained(folder / "final", tp_plan="auto")
    shards = {name: local(weight) for name, weight in model.named_parameters()}
    assert shards["model.layers.0.mlp.up_proj.weight"].shape == (16, 16)
    return {
        "rank": dist.get_rank(),
        "loss": loss.detach(),
        "weights": shards,
        "files": files,
        "saved": load_file(folder / "final" / "model.safetensors"),
        "resumed": resumed(TOKENS, labels=TOKENS).loss.detach(),
    }


if __name__ == "__main__":
    main(train)
