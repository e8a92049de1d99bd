"""A policy-gradient loss with an entropy bonus, on a 2 x 2 mesh of batch by vocabulary.

vcollect run -n 4 examples/rl_logprobs.py
torchrun --nproc-per-node 4 examples/rl_logprobs.py
"""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh

import vcollect as vc

SEQUENCES, LENGTH, HIDDEN, CLASSES, BONUS = 5, 12, 32, 1001, 0.01


def main(device_type: str) -> None:
    mesh = init_device_mesh(device_type, (2, 2), mesh_dim_names=("dp", "tp"))
    dp, tp = mesh["dp"], mesh["tp"]

    # Every rank makes the same rollout. The prompts are labelled -100, so that they do not count.
    torch.manual_seed(0)
    with torch.device(mesh.device_type):
        hidden, weight = torch.randn(SEQUENCES, LENGTH, HIDDEN), torch.randn(CLASSES, HIDDEN) / 4
        actions, advantages = torch.randint(CLASSES, (SEQUENCES, LENGTH)), torch.randn(SEQUENCES, 1)
    actions[:, :4] = -100
    tokens = (actions != -100).sum()

    # This rank has some of the sequences, and some of the rows of the output layer.
    my_hidden = vc.shard(hidden, 0, dp).clone().requires_grad_()
    my_weight = vc.shard(weight, 0, tp).clone().requires_grad_()
    # The hidden states feed every shard of the vocabulary, so their gradient is the sum over those.
    logits = F.linear(vc.replicate(my_hidden, tp), my_weight)
    stats = vc.token_stats(
        logits, vc.shard(actions, 0, dp), sharding=vc.Sharding(vocab=tp, vocab_size=CLASSES)
    )
    # Dividing by the global count makes this rank's loss a part of the whole, and the parts add up.
    loss = -(vc.shard(advantages, 0, dp) * stats.logprob + BONUS * stats.entropy).sum() / tokens
    loss.backward()
    loss = loss.detach()
    for part in (loss, my_weight.grad):
        dist.all_reduce(part, group=dp.get_group())

    # The same on one device, in float64.
    hidden, weight = hidden.double().requires_grad_(), weight.double().requires_grad_()
    policy = torch.distributions.Categorical(logits=F.linear(hidden, weight))
    gains = advantages * policy.log_prob(actions.clamp(min=0)) + BONUS * policy.entropy()
    expected = -gains[actions != -100].mean()
    expected.backward()
    torch.testing.assert_close(loss, expected.float())
    torch.testing.assert_close(my_hidden.grad, vc.shard(hidden.grad, 0, dp).float())
    torch.testing.assert_close(my_weight.grad, vc.shard(weight.grad, 0, tp).float())
    if dist.get_rank() == 0:
        print(f"loss {loss.item():.6f}, which with its gradients matches one device")


if __name__ == "__main__":
    # A group that a global still holds outlives its destruction, and gloo can then abort the process as it
    # exits. So the mesh, and the results whose graphs hold its groups, are local to a function.
    main("cuda" if torch.cuda.is_available() else "cpu")
    dist.destroy_process_group()
