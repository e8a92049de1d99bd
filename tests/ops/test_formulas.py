"""The functions of docs/formulas.md, against plain torch in float64."""

import re
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from harness import Draw, exact, on_ranks
from shards import assert_close, gradient

import vcollect as vc

PAGE = (Path(__file__).parents[2] / "docs" / "formulas.md").read_text()
SEQUENCES, TOKENS, HIDDEN, CLASSES = 4, 5, 8, 23


def functions_of_the_page():
    """Without the last block, which only calls them."""
    names = {}
    for block in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)[:-1]:
        exec(compile(block, "formulas.md", "exec"), names)
    return names


def rollout(device):
    draw = Draw(0, device)
    batch = SimpleNamespace(
        hidden=draw.normal(SEQUENCES, TOKENS, HIDDEN).requires_grad_(),
        weight=(draw.normal(CLASSES, HIDDEN) / 2).requires_grad_(),
        teacher=draw.normal(SEQUENCES, TOKENS, CLASSES),
        advantage=draw.normal(SEQUENCES, TOKENS),
        rewards=draw.normal(2, 2),
    )
    logits = F.linear(batch.hidden, batch.weight).detach()
    batch.ids = (logits + batch.teacher).argmax(-1)
    batch.ids[:, 0] = batch.ids[1, 3:] = -100
    batch.counts = batch.ids >= 0
    # Far enough from the policy for the clip to bind in some rows, and not in others.
    batch.old, batch.ref = (
        (logprob_of(logits, batch) + 0.3 * draw.normal(SEQUENCES, TOKENS)) * batch.counts for _ in range(2)
    )
    return batch


def logprob_of(logits, batch):
    return -F.cross_entropy(logits.transpose(1, 2), batch.ids, reduction="none")


def entropy_of(logits):
    return torch.distributions.Categorical(logits=logits).entropy()


def surrogate(ratio, advantage, clip):
    return -advantage * torch.where(advantage > 0, ratio.clamp(max=1 + clip), ratio.clamp(min=1 - clip))


def advantage_of(batch):
    return torch.cat([(group - group.mean()) / (group.std() + 1e-4) for group in batch.rewards.double()])


def ppo(logits, batch):
    logprob, entropy = logprob_of(logits, batch), entropy_of(logits)
    ratio = (logprob - batch.old).exp()
    losses = surrogate(ratio, batch.advantage, 0.2) - 0.01 * entropy + 0.05 * (logprob - batch.ref)
    return losses[batch.counts].mean(), entropy * batch.counts, (ratio < 0.8) | (ratio > 1.2)


def grpo(logits, batch):
    logprob = logprob_of(logits, batch)
    losses = surrogate((logprob - batch.old).exp(), advantage_of(batch)[:, None], 0.2)
    penalty = (batch.ref - logprob).expm1() - (batch.ref - logprob)
    return (losses - 0.01 * entropy_of(logits) + 0.05 * penalty)[batch.counts].mean()


def dpo(logits, batch):
    reward = 0.1 * (logprob_of(logits, batch).sum(-1) - batch.ref.sum(-1))
    return F.softplus(reward[2:] - reward[:2]).mean()


def gspo(logits, batch):
    ratio = (logprob_of(logits, batch) - batch.old).exp().prod(-1) ** (1 / batch.counts.sum(-1))
    return surrogate(ratio, advantage_of(batch), 4e-4).mean()


def distill(logits, batch):
    student, teacher = logits[batch.counts], batch.teacher[batch.counts].double()
    kl = F.kl_div((student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean")
    return 0.5 * F.cross_entropy(student, batch.ids[batch.counts]) + 2 * kl


def distill_from_top_k(logits, batch):
    p, ids = batch.teacher[batch.counts].double().softmax(-1).topk(8)
    q = logits[batch.counts].softmax(-1).gather(-1, ids)
    p, q = (torch.cat([x, 1 - x.sum(-1, keepdim=True)], -1) for x in (p, q))
    return F.kl_div(q.log(), p, reduction="batchmean")


def loss_and_accuracy(logits, batch):
    logits, labels = logits[batch.counts], batch.ids[batch.counts]
    return F.cross_entropy(logits, labels), (logits.argmax(-1) == labels).double().mean()


# For each function in plain torch, what its namesake on the page takes after the logits.
ARGUMENTS = {
    ppo: ("ids", "advantage", "old", "ref"),
    grpo: ("ids", "rewards", "old", "ref"),
    dpo: ("ids", "ref"),
    gspo: ("ids", "rewards", "old"),
    distill: ("teacher", "ids"),
    distill_from_top_k: ("teacher", "ids"),
    loss_and_accuracy: ("ids",),
}


def test_every_loss_of_the_page_is_compared():
    assert re.findall(r"^def (\w+)\(.*\*\*options", PAGE, re.MULTILINE) == [x.__name__ for x in ARGUMENTS]


@on_ranks(1, 2)
@pytest.mark.parametrize("reference", ARGUMENTS, ids=lambda reference: reference.__name__)
def test_a_formula_matches_plain_torch(device, reference):
    batch, formula = rollout(device), functions_of_the_page()[reference.__name__]
    leaves = batch.hidden, batch.weight
    wide = [exact(x) for x in leaves]
    expected = reference(F.linear(*wide), batch)
    expected = expected if isinstance(expected, tuple) else (expected,)
    group = dist.group.WORLD
    weight = vc.shard(batch.weight, 0, group)
    tensors = {**vars(batch), "teacher": vc.shard(batch.teacher, -1, group)}
    arguments = [tensors[name] for name in ARGUMENTS[reference]]
    for logits in (
        F.linear(vc.replicate(batch.hidden, group), weight),
        vc.LinearLogits(batch.hidden, weight, chunk_size=8),
    ):
        results = formula(logits, *arguments, sharding=vc.Sharding(vocab=group, vocab_size=CLASSES))
        results = results if isinstance(results, tuple) else (results,)
        for result, value in zip(results, expected, strict=True):
            assert_close(result, value)
        for leaf, wide_leaf in zip(leaves, wide, strict=True):
            assert_close(gradient(results[0], leaf), gradient(expected[0], wide_leaf))
