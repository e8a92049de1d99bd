"""Megatron Core's vocabulary-parallel cross-entropy, in one read and one collective."""

import sys

import torch

from vcollect._ops import arguments
from vcollect._ops.cross_entropy import cross_entropy_unbounded
from vcollect._ranks import checks, groups
from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import Sharding

__all__ = ["vocab_parallel_cross_entropy"]


def vocab_parallel_cross_entropy(
    vocab_parallel_logits: torch.Tensor,
    target: torch.Tensor,
    label_smoothing: float = 0.0,
    tp_group: Group | None = None,
) -> torch.Tensor:
    """The cross-entropy of each token, from logits whose vocabulary is split equally over `tp_group`.

    Args:
        vocab_parallel_logits: [..., V / ranks]. Every column is a class, padding included.
        target: [...], global class ids, the same on every rank. A row labelled -100 has loss and gradient 0.
        label_smoothing: α in [0, 1). The label keeps 1 - α, and the other V - 1 classes share α equally.
        tp_group: The ranks. The default is Megatron's tensor-parallel group, which has to be initialised.

    Returns:
        [...], in float32, or in float64 if the logits are. It is the same on every rank.
    """
    group = groups.optional(_megatron_group() if tp_group is None else tp_group, "tp_group")
    alpha = checks.validate(
        "vocab_parallel_cross_entropy",
        (group,),
        vocab_parallel_logits,
        lambda: _check(vocab_parallel_logits, label_smoothing),
        lambda alpha: [{"label_smoothing": alpha}],
    )
    # V is right only for equal shards. As vocab_size, it makes any others a fault and not a wrong loss.
    size = vocab_parallel_logits.shape[-1] * groups.size(group)
    sharding = Sharding(vocab=group, vocab_size=size)
    # Torch's smoothing also gives the label a share, so it takes more to leave α for the other classes.
    return cross_entropy_unbounded(vocab_parallel_logits, target, alpha * size / max(size - 1, 1), sharding)


def _megatron_group() -> Group:
    # If nobody has imported this module then nobody has initialised it, so there is no need to import it.
    state = sys.modules.get("megatron.core.parallel_state")
    group = None if state is None else state.get_tensor_model_parallel_group(check_initialized=False)
    if group is None:
        raise ValueError(
            "tp_group is None, and Megatron's tensor-parallel group is not initialised; pass the group that "
            "splits the vocabulary, or call megatron.core.parallel_state.initialize_model_parallel first"
        )
    return group


def _check(logits: torch.Tensor, label_smoothing: float) -> float:
    arguments.floating("vocab_parallel_logits", logits)
    if logits.ndim == 0 or logits.shape[-1] == 0:
        raise ValueError(
            f"vocab_parallel_logits has shape {tuple(logits.shape)}; expected classes on the last dimension"
        )
    return arguments.number("label_smoothing", label_smoothing, "a number in [0, 1)", lambda x: 0 <= x < 1)
