"""Attention with the keys and values split across ranks, as in split-KV decoding and context parallelism.

vcollect run -n 3 examples/split_attention.py
torchrun --nproc-per-node 3 examples/split_attention.py
"""

import os

import torch
import torch.distributed as dist
import torch.nn.functional as F

import vcollect as vc


def attention(
    query: torch.Tensor, my_keys: torch.Tensor, my_values: torch.Tensor, group: dist.ProcessGroup
) -> torch.Tensor:
    """Attention over every rank's keys. All ranks pass the same query, and get the same result."""
    # The query meets every shard of the keys, so its gradient is the sum over those.
    scores = vc.replicate(query, group) @ my_keys.mT / query.shape[-1] ** 0.5
    merged, _ = vc.all_merge_states(scores.softmax(-1) @ my_values, vc.logsumexp(scores, -1), group)
    return merged


def main(device: str, world: dist.ProcessGroup) -> None:
    torch.manual_seed(0)
    # [batch, heads, positions, size]: 7 queries and 50 keys.
    query, keys, values, upstream = (torch.randn(2, 4, n, 16, device=device) for n in (7, 50, 50, 7))

    mine = [x.clone().requires_grad_() for x in (query, vc.shard(keys, 2, world), vc.shard(values, 2, world))]
    result = attention(*mine, world)
    result.backward(upstream)

    whole = [x.double().requires_grad_() for x in (query, keys, values)]
    expected = F.scaled_dot_product_attention(*whole)
    expected.backward(upstream.double())
    torch.testing.assert_close(result, expected.float())
    torch.testing.assert_close(mine[0].grad, whole[0].grad.float())
    for part, full in zip(mine[1:], whole[1:], strict=True):
        torch.testing.assert_close(part.grad, vc.shard(full.grad, 2, world).float())
    if dist.get_rank() == 0:
        print(f"attention on {dist.get_world_size()} ranks, with its gradients, matches one device")


if __name__ == "__main__":
    device = "cpu"
    if torch.cuda.is_available():
        device = f"cuda:{os.environ['LOCAL_RANK']}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device == "cpu" else "nccl")
    # A group that a global still holds outlives its destruction, and gloo can then abort the process as it
    # exits. So the group, and the results whose graphs hold it, are local to a function.
    main(device, dist.group.WORLD)
    dist.destroy_process_group()
