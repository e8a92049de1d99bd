"""Training steps of a Llama under FSDP2 and tensor parallelism, to plan on fake tensors.

    vcollect run --fake --trace -n 64 plan_llama.py

It is an ordinary torchrun script for NCCL. The defaults are the sizes of Llama 3 8B.
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import vcollect as vc

HEAD_SIZE = 128
QUERIES_PER_KEY = 4


def rotate(x: Tensor, angles: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * angles.cos().to(x.dtype) + torch.cat([-second, first], -1) * angles.sin().to(x.dtype)


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width), nn.RMSNorm(width)
        self.q, self.o = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.k, self.v = (nn.Linear(width, width // QUERIES_PER_KEY, bias=False) for _ in range(2))
        self.gate, self.up = (nn.Linear(width, width * 7 // 2, bias=False) for _ in range(2))
        self.down = nn.Linear(width * 7 // 2, width, bias=False)

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        h = self.attention_norm(x)
        q, k, v = (
            layer(h).unflatten(-1, (-1, HEAD_SIZE)).transpose(1, 2) for layer in (self.q, self.k, self.v)
        )
        h = F.scaled_dot_product_attention(
            rotate(q, angles), rotate(k, angles), v, is_causal=True, enable_gqa=True
        )
        x = x + self.o(h.transpose(1, 2).flatten(2))
        h = self.mlp_norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, layers: int, width: int, classes: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(classes, width)
        self.blocks = nn.ModuleList(Block(width) for _ in range(layers))
        self.norm = nn.RMSNorm(width)
        self.output = nn.Linear(width, classes, bias=False)

    def forward(self, tokens: Tensor) -> Tensor:
        frequencies = 5e5 ** -(torch.arange(0, HEAD_SIZE, 2, device=tokens.device) / HEAD_SIZE)
        angles = torch.arange(tokens.shape[1], device=tokens.device)[:, None] * frequencies.repeat(2)
        x = self.embedding(tokens)
        for block in self.blocks:
            x = block(x, angles)
        return self.output(self.norm(x))


def parallelize(model: Llama, mesh: DeviceMesh) -> None:
    plan = {"embedding": RowwiseParallel(input_layouts=Replicate()), "output": ColwiseParallel()}
    plan |= {f"blocks.*.{name}": ColwiseParallel() for name in ("q", "k", "v", "gate", "up")}
    plan |= {f"blocks.*.{name}": RowwiseParallel() for name in ("o", "down")}
    parallelize_module(model, mesh["tensor"], plan)
    precision = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh["data"], mp_policy=precision)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    defaults = {
        "layers": 32,
        "width": 4096,
        "classes": 128256,
        "tokens": 8192,
        "tensor-parallel": 8,
        "steps": 1,
    }
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    args = parser.parse_args()

    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    shape = dist.get_world_size() // args.tensor_parallel, args.tensor_parallel
    mesh = init_device_mesh("cuda", shape, mesh_dim_names=("data", "tensor"))
    with torch.device("meta"):  # so that no rank ever holds the whole model
        model = Llama(args.layers, args.width, args.classes)
    parallelize(model, mesh)
    model.to_empty(device="cuda")
    for parameter in model.parameters():
        nn.init.normal_(parameter.detach().to_local(), mean=float(parameter.dim() == 1), std=0.02)
    optimizer = torch.optim.AdamW(model.parameters(), foreach=False)

    torch.manual_seed(mesh["data"].get_local_rank())
    for step in range(args.steps):
        tokens = torch.randint(args.classes, (1, args.tokens + 1), device="cuda")
        split = vc.Sharding(vocab=mesh["tensor"].get_group())
        loss = vc.cross_entropy(model(tokens[:, :-1]), tokens[:, 1:], sharding=split)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
