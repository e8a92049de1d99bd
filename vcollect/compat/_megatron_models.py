"""Finds Megatron's `GPTModel`s in what a user passes, and refuses those whose loss vcollect cannot give."""

import functools
import sys
from typing import Any

import torch

from vcollect.compat._origins import module_of


def imported(module: str, name: str) -> Any:
    """A name in `megatron.core.<module>`. None if the release lacks it, or nobody has imported the module."""
    return getattr(sys.modules.get(f"megatron.core.{module}"), name, None)


def is_megatrons(function: Any) -> bool:
    """Whether Megatron defines this function or method."""
    return module_of(function).startswith("megatron.core.")


def find(model: object) -> list[Any]:
    """Every `GPTModel` in a module, or in a list of chunks, each of which has to hold one."""
    gpt_model = imported("models.gpt.gpt_model", "GPTModel")
    found = []
    for chunk in model if isinstance(model, list | tuple) and model else [model]:
        name = type(chunk).__name__
        if not isinstance(chunk, torch.nn.Module):
            raise TypeError(f"model is {name}; expected a module, or a list of one or more modules")
        inside = [module for module in chunk.modules() if gpt_model and isinstance(module, gpt_model)]
        if not inside:
            raise ValueError(f"model is {name}, which holds no GPTModel of megatron.core")
        found += inside
    return found


def check_loss(model: Any, replaced: bool) -> None:
    """Raises unless the model's loss is plain cross-entropy. `replaced` says that the patch is in place."""
    if reason := _other_loss(model, replaced):
        raise NotImplementedError(f"vcollect cannot replace the loss of {type(model).__name__}: {reason}")


def _other_loss(model: Any, replaced: bool) -> str | None:
    kernels = "transformer.custom_layers.batch_invariant_kernels"
    is_batch_invariant = imported(kernels, "is_batch_invariant_mode_enabled")
    if model.config.batch_invariant_mode or (is_batch_invariant and is_batch_invariant()):
        return "batch_invariant_mode promises the very bits of Megatron's own kernels"
    if getattr(model.config, "cross_entropy_mxfp8_grad", False):
        return "cross_entropy_mxfp8_grad asks for a gradient in MXFP8"
    if not is_megatrons((type(model) if replaced else model).compute_language_model_loss):
        return "its compute_language_model_loss is not Megatron's"

    name, loss = _loss_function(model)
    if isinstance(loss, functools.partial) and loss.keywords.keys() == {"cuda_graph_capturable"}:
        loss = loss.func  # as Megatron binds Transformer Engine's
    if loss is not None and not is_megatrons(loss) and module_of(loss) != "vcollect.compat.megatron":
        return f"its {name} is not Megatron's"
    return None


def _loss_function(model: Any) -> tuple[str, Any]:
    """What `compute_language_model_loss` calls, after its name. None if that needs a missing library."""
    name = "vocab_parallel_cross_entropy"
    # From 0.20 on a model binds its loss as it is built. Before that it looks the function up at each call.
    if hasattr(model, name):
        return name, getattr(model, name)
    if not model.config.cross_entropy_loss_fusion:
        return name, imported("tensor_parallel", name)
    name = "te_parallel_cross_entropy" if model.config.cross_entropy_fusion_impl == "te" else f"fused_{name}"
    return name, imported("models.common.language_module.language_module", name)
