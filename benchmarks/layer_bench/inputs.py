"""The random tensors of one output layer, which every contender is given."""

import functools
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

IGNORE_INDEX = -100
CHUNK = 2048  # how many tokens have logits at once outside the timed steps


class Size(NamedTuple):
    tokens: int
    hidden: int
    classes: int

    def __str__(self) -> str:
        return f"{self.tokens}×{self.hidden}×{self.classes}"


class Inputs:
    """In bf16, and the same in every run. What few rows need is made at its first use."""

    def __init__(self, size: Size, device: torch.device) -> None:
        self.size, self.device = size, device
        self.hidden, self.weight = self._layer(seed=0)
        generator = self._generator(seed=1)
        self.labels = torch.randint(size.classes, (size.tokens,), device=device, generator=generator)
        self.advantage = torch.randn(size.tokens, device=device, generator=generator)

    @functools.cached_property
    def teacher(self) -> tuple[Tensor, Tensor]:
        """The hidden states and the weight of a second layer."""
        return self._layer(seed=2)

    @functools.cached_property
    def chat_labels(self) -> Tensor:
        """The labels of sequences whose first 60% are a prompt, which is ignored."""
        length = min(1024, self.size.tokens)
        position = torch.arange(self.size.tokens, device=self.device) % length
        return self.labels.masked_fill(position < int(0.6 * length), IGNORE_INDEX)

    @functools.cached_property
    def old_logprob(self) -> Tensor:
        """Those of an earlier policy, whose ratio to this one is outside the clip for one token in ten.

        No ratio is near the clip's edge. Rounding would switch the gradient of such a token on or off, and
        that would hide every other error.
        """
        chunks = zip(self.hidden.split(CHUNK), self.labels.split(CHUNK), strict=True)
        losses = [F.cross_entropy(F.linear(h, self.weight).float(), y, reduction="none") for h, y in chunks]
        logprob = -torch.cat(losses)
        drift = torch.empty_like(logprob).uniform_(-0.1, 0.1, generator=self._generator(seed=3))
        drift[::10] = 0.5 * drift[::10].sign()
        return logprob + drift

    def _generator(self, seed: int) -> torch.Generator:
        return torch.Generator(self.device).manual_seed(seed)

    def _layer(self, seed: int) -> tuple[Tensor, Tensor]:
        """Hidden states and a weight whose logits have a standard deviation of 2."""
        generator = self._generator(seed)
        hidden, weight = (
            torch.empty(rows, self.size.hidden, device=self.device, dtype=torch.bfloat16)
            for rows in (self.size.tokens, self.size.classes)
        )
        hidden.normal_(generator=generator)
        weight.normal_(std=2 / self.size.hidden**0.5, generator=generator)
        return hidden, weight
