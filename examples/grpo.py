"""Teaches a language model to write lists with GRPO, with the output layer split across ranks.

    vcollect run -n 2 examples/grpo.py --check
    torchrun --nproc-per-node 4 examples/grpo.py --text my.txt --reward '[0-9]+' --steps 200

The first tokens of each line are a prompt. The model draws several answers to it, and an answer's reward is
the number of times that it matches a regular expression, by default a comma or "and". No rank ever has the
logits of the whole vocabulary: `vc.topk` draws the answers, and `vc.token_loss` trains on them.

`--check` trains on the same answers in plain PyTorch. It does not draw them again, since a difference in
rounding could change a token, and with it all that follows.
"""

import argparse
import copy
import inspect
import itertools
import re
import sys
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import common
import torch
import torch.distributed as dist
import torch.nn.functional as F
from common import Model, Steps

import vcollect as vc

CLIP = 0.2
BETA = 0.04  # the weight of the KL to the model that training began with
IGNORED = -100


class Rollout(NamedTuple):
    """Answers to a batch of prompts. All but `reward` are [answers, positions]."""

    tokens: torch.Tensor  # the model's input
    ids: torch.Tensor  # the token that follows each position, or IGNORED in the prompt and past the end
    logprob: torch.Tensor  # of `ids`, under the weights that drew them
    advantage: torch.Tensor
    reward: torch.Tensor


def grpo(
    logprob: torch.Tensor, advantage: torch.Tensor, old_logprob: torch.Tensor, ref_logprob: torch.Tensor
) -> torch.Tensor:
    """Each token's loss: PPO's clipped objective, plus the estimate of KL that is never negative."""
    ratio, gap = (logprob - old_logprob).exp(), ref_logprob - logprob
    gain = torch.minimum(ratio * advantage, ratio.clamp(1 - CLIP, 1 + CLIP) * advantage)
    return BETA * (gap.exp() - gap - 1) - gain


def sharded_steps(policy: Model, rollouts: Iterable[Rollout], updates: int) -> Steps:
    sharding = policy.sharding
    # A process group cannot be copied, so the copy shares the policy's.
    reference = copy.deepcopy(policy, {id(sharding): sharding}).requires_grad_(False)
    for tokens, ids, old_logprob, advantage, reward in rollouts:
        ref_logprob = vc.logit_stats(reference.logits(reference(tokens)), ids, sharding=sharding).logprob
        for _ in range(updates):
            loss = vc.token_loss(
                lambda stats, *row_args: grpo(stats.logprob, *row_args),
                policy.logits(policy(tokens)),
                ids,
                advantage,
                old_logprob,
                ref_logprob,
                sharding=sharding,
            )
            yield {"loss": loss, "reward": reward.mean()}


def plain_steps(policy: Model, rollouts: Iterable[Rollout], updates: int) -> Steps:
    def logprob(model: Model, rollout: Rollout) -> torch.Tensor:
        counts = rollout.ids != IGNORED
        return model.plain_logprobs(model(rollout.tokens)[counts]).gather(1, rollout.ids[counts, None])[:, 0]

    reference = copy.deepcopy(policy).requires_grad_(False)
    for rollout in rollouts:
        with torch.no_grad():  # found again, so that the check covers the sampler's log-probabilities too
            old_logprob, ref_logprob = logprob(policy, rollout), logprob(reference, rollout)
        advantage = rollout.advantage[rollout.ids != IGNORED]
        for _ in range(updates):
            yield {"loss": grpo(logprob(policy, rollout), advantage, old_logprob, ref_logprob).mean()}


@torch.no_grad()
def sample(
    policy: Model, prompts: torch.Tensor, generator: torch.Generator, args: argparse.Namespace
) -> tuple[torch.Tensor, torch.Tensor]:
    """An answer to each prompt, and its tokens' log-probabilities. Every rank draws the same."""
    # Older releases of transformers have another name for the keys and values of the earlier tokens.
    name = "cache" if "cache" in inspect.signature(policy.trunk.forward).parameters else "past_key_values"
    tokens, cache, answer, logprob = prompts, None, [], []
    for _ in range(args.answer_length):
        output = policy.trunk(input_ids=tokens, use_cache=True, **{name: cache})
        logits, cache = policy.logits(output.last_hidden_state[:, -1]), output[name]
        values, ids = vc.topk(logits, args.top_k, log_probs=True, sharding=policy.sharding)
        choice = torch.multinomial(values.exp(), 1, generator=generator)
        tokens = ids.gather(1, choice)
        answer.append(tokens)
        logprob.append(values.gather(1, choice))
    return torch.cat(answer, 1), torch.cat(logprob, 1)


def draw_rollouts(policy: Model, history: list[Rollout], args: argparse.Namespace) -> Iterator[Rollout]:
    """Rollouts from the policy as it is at each moment, which are also added to `history`."""
    tokens, mask = policy.encode(args.lines, args.prompt_length)
    long_enough = tokens[mask.sum(1) == args.prompt_length]
    if len(long_enough) == 0:
        sys.exit(f"no line of the text has the {args.prompt_length} tokens of --prompt-length")
    all_prompts = itertools.cycle(long_enough)
    generator = torch.Generator(tokens.device).manual_seed(args.seed)
    while True:
        prompts = torch.stack(list(itertools.islice(all_prompts, args.batch_size)))
        prompts = prompts.repeat_interleave(args.answers, 0)
        answers, logprob = sample(policy, prompts, generator, args)
        is_end = answers == (
            IGNORED if policy.tokenizer.eos_token_id is None else policy.tokenizer.eos_token_id
        )
        ids = answers.masked_fill(is_end.cumsum(1) > is_end.long(), IGNORED)  # the first end token counts
        texts = [policy.tokenizer.decode(row[row != IGNORED], skip_special_tokens=True) for row in ids]
        reward = logprob.new_tensor([len(args.reward.findall(text)) for text in texts])

        # An answer's advantage is its reward, standardised among the answers to the same prompt.
        groups = reward.view(-1, args.answers)
        advantage = (groups - groups.mean(1, keepdim=True)) / (groups.std(1, keepdim=True) + 1e-4)
        inputs, prompt_part = torch.cat([prompts, answers[:, :-1]], 1), (args.prompt_length - 1, 0)
        ids, logprob = F.pad(ids, prompt_part, value=IGNORED), F.pad(logprob, prompt_part)
        history.append(Rollout(inputs, ids, logprob, advantage.view(-1, 1).expand_as(ids), reward))
        yield history[-1]


def print_best_answer(policy: Model, rollout: Rollout, title: str) -> None:
    best = rollout.reward.argmax()
    tokens, ids = rollout.tokens[best], rollout.ids[best]
    prompt = tokens[: (ids != IGNORED).int().argmax() + 1]
    if dist.get_rank() == 0:
        print(f"{title}: {policy.tokenizer.decode(torch.cat([prompt, ids[ids != IGNORED]]))!r}")


def main(args: argparse.Namespace, device: torch.device) -> bool:
    if args.answers < 2:
        sys.exit("--answers has to be at least 2, since GRPO compares the answers to a prompt")
    policy = Model(args.model, device, dist.group.WORLD)
    policy.require_length(args.prompt_length + args.answer_length - 1)
    if args.top_k > policy.classes:
        sys.exit(f"--top-k is {args.top_k}, but {args.model} has {policy.classes} classes")

    history: list[Rollout] = []
    steps = sharded_steps(policy, draw_rollouts(policy, history, args), args.updates)
    losses = common.train(policy, steps, args)
    print_best_answer(policy, history[0], "the best of the first answers")
    print_best_answer(policy, history[-1], "the best of the last answers")
    common.print_trend("reward", [rollout.reward.mean().item() for rollout in history])
    if not args.check:
        return True
    # The advantages are about 1 in size and cancel, which leaves a loss close to 0.
    return common.check_training(
        policy, losses, lambda model: plain_steps(model, history, args.updates), args, loss_scale=1.0
    )


def regular_expression(text: str) -> re.Pattern[str]:
    try:
        return re.compile(text)
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}") from None


if __name__ == "__main__":
    parser = common.make_parser(__doc__)
    parser.set_defaults(batch_size=2, lr=5e-5)
    add = parser.add_argument
    add("--model", default="distilbert/distilgpt2", help="a Hugging Face name or a folder")
    add("--reward", type=regular_expression, default=r",|\band\b", help="each match in an answer earns 1")
    add("--answers", type=common.count, default=8, help="how many to draw for each prompt")
    add("--prompt-length", type=common.count, default=4, help="in tokens; shorter lines are left out")
    add("--answer-length", type=common.count, default=12, help="the most tokens in an answer")
    add("--top-k", type=common.count, default=50, help="each token is drawn from this many of the likeliest")
    add("--updates", type=common.count, default=2, help="steps on each batch of answers")
    add("--seed", type=int, default=0)
    common.launch(main, parser)
