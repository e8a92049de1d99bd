import os

import torch
import torch.distributed as dist
from common import files_in, main
from megatron.core import ModelParallelConfig, parallel_state, tensor_parallel


def start_through_a_rendezvous():
    """As Megatron's own test utilities do."""
    url = f"tcp://{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
    store, rank, size = next(dist.rendezvous(url, int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])))
    dist.init_process_group("gloo", store=dist.PrefixStore("job", store), rank=rank, world_size=size)


def layers():
    config = ModelParallelConfig(tensor_model_parallel_size=2, use_cpu_initialization=True)
    options = {"config": config, "init_method": torch.nn.init.xavier_normal_}
    return torch.nn.ModuleList(
        [
            tensor_parallel.VocabParallelEmbedding(12, 8, **options),
            tensor_parallel.ColumnParallelLinear(8, 16, **options),
            tensor_parallel.RowParallelLinear(
                16, 8, bias=True, input_is_parallel=True, skip_bias_add=False, **options
            ),
            tensor_parallel.ColumnParallelLinear(8, 12, **options),
        ]
    )


def step(model, tokens):
    embedding, up, down, output = model
    logits = output(down(up(embedding(tokens))[0].tanh())[0])[0]
    loss = tensor_parallel.vocab_parallel_cross_entropy(logits, tokens).mean()
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=0.5).step()
    model.zero_grad()
    return loss.detach()


def train(folder):
    if not dist.is_initialized():
        start_through_a_rendezvous()
    parallel_state.initialize_model_parallel(tensor_model_parallel_size=2)
    rank = parallel_state.get_tensor_model_parallel_rank()
    torch.manual_seed(0)
    model, tokens = layers(), torch.randint(12, (5, 3))
    losses = [step(model, tokens) for _ in range(2)]
    folder.mkdir(exist_ok=True)
    torch.save(model.state_dict(), folder / f"shard{rank}.pt")
    resumed = layers()
    resumed.load_state_dict(torch.load(folder / f"shard{rank}.pt"))
    return {
        "rank": rank,
        "losses": losses,
        "weights": [weight.detach() for weight in model.parameters()],
        "files": files_in(folder),
        "resumed": step(resumed, tokens),
    }


if __name__ == "__main__":
    main(train)
