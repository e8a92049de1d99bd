"""For Megatron Core: a patch that fuses a `GPTModel`'s output layer with its loss, and that loss alone."""

import functools
import sys
from typing import Any, TypeVar

import torch

from vcollect._ops import arguments
from vcollect._ops.cross_entropy import cross_entropy, cross_entropy_unbounded
from vcollect._ops.linear.logits import Logits
from vcollect._ranks import checks, groups
from vcollect._ranks.groups import Group
from vcollect._ranks.sharding import Sharding
from vcollect.compat import _megatron_layer, _megatron_models, _versions

__all__ = ["patch", "unpatch", "vocab_parallel_cross_entropy"]

_VERSIONS = ">=0.16,<0.22"
_Model = TypeVar("_Model")


def patch(model: _Model) -> _Model:
    """Makes a `GPTModel` take its loss from vcollect, without forming the logits where it can.

    Where it cannot, a `FallbackWarning` says why, and only the loss is replaced. A negative label has loss
    and gradient 0. Without labels the model gives its logits as before. Patching twice is the same as once.

    Args:
        model: A `GPTModel`, a module that holds one, or a list of such chunks. Any pipeline stage will do.

    Returns:
        `model` itself.

    Raises:
        TypeError: If it is not a module, or a list of one or more.
        ValueError: If it holds no `GPTModel`.
        NotImplementedError: If the release of Megatron or the model's loss is not one that vcollect knows.
            No chunk has been changed then.
    """
    models = _megatron_models.find(model)
    _versions.require("megatron-core", _VERSIONS, "megatron")
    for each in models:
        _megatron_models.check_loss(each, _is_patched(each, "compute_language_model_loss"))
    for each in models:
        each.compute_language_model_loss = functools.partial(_compute_language_model_loss, each)
        if "_postprocess" not in vars(each):
            each._postprocess = functools.partial(_postprocess, each)
    return model


def unpatch(model: _Model) -> _Model:
    """Undoes `patch`, and returns `model`. A model that is not patched stays as it is."""
    for each in _megatron_models.find(model):
        for name in ("compute_language_model_loss", "_postprocess"):
            if _is_patched(each, name):
                delattr(each, name)
    return model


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


def _is_patched(model: Any, method: str) -> bool:
    return getattr(vars(model).get(method), "func", None) in (_compute_language_model_loss, _postprocess)


def _postprocess(model: Any, *args: Any, **kwargs: Any) -> Any:
    """Wraps the method of `GPTModel` that runs the output layer and the loss. It is called by keyword."""
    stock = functools.partial(type(model)._postprocess, model, *args, **kwargs)
    has_loss = model.post_process and kwargs.get("labels") is not None
    if not has_loss or not _is_patched(model, "compute_language_model_loss"):
        return stock()
    with _megatron_layer.fused(model, kwargs):
        return stock()


def _compute_language_model_loss(
    model: Any, labels: torch.Tensor, logits: Logits, return_argmax: bool = False
) -> torch.Tensor | tuple[torch.Tensor, None]:
    """The logits are [length, batch, classes], while the labels and the result are [batch, length]."""
    _megatron_models.check_loss(model, replaced=True)  # a script may have set another loss since the patch
    if isinstance(logits, torch.Tensor) and not _is_patched(model, "_postprocess"):
        _megatron_layer.warn_unfused("_postprocess is not Megatron's")
    group = groups.optional(model.tp_group, "tp_group")
    sharding = Sharding(vocab=group, vocab_size=logits.shape[-1] * groups.size(group))
    # Megatron takes any negative label for padding, whose loss the script then masks.
    target = labels.masked_fill(labels < 0, -100).T.contiguous()
    loss = cross_entropy(logits, target, reduction="none", sharding=sharding).T.contiguous()
    return (loss, None) if return_argmax else loss  # given None, Megatron finds the argmax itself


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
