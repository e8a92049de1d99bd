"""Makes the output layer of Megatron's `GPTModel` return a `LinearLogits`, for the length of one call.

Megatron's own `_postprocess` and `ColumnParallelLinear.forward` still run, and so do the hooks that wait for
the weight's all-gather. Only the product inside them, `_forward_impl`, is replaced.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from vcollect._ops.linear.logits import LinearLogits, Logits
from vcollect._warnings import FallbackWarning, warn_once
from vcollect.compat._megatron_models import imported, is_megatrons


@contextlib.contextmanager
def fused(model: Any, call: dict[str, Any]) -> Iterator[None]:
    """Fuses the layer, unless something other than the loss would read its logits.

    `call` holds the arguments of `model._postprocess`.
    """
    if reason := _other_reader(model, call) or _other_formula(model):
        warn_unfused(reason)
        yield
        return
    layer = model.output_layer
    with contextlib.ExitStack() as stack:
        stack.enter_context(_replaced(layer, "_forward_impl", _product))
        if hasattr(model, "_scale_logits"):
            stack.enter_context(_replaced(model, "_scale_logits", functools.partial(_scale, model.config)))
        yield


def warn_unfused(reason: str) -> None:
    warn_once(
        f"Megatron's output layer forms its logits, and only the loss is vcollect's, because {reason}. "
        "The results are the same, but take more memory.",
        FallbackWarning,
    )


@contextlib.contextmanager
def _replaced(module: Any, name: str, function: Callable[..., Any]) -> Iterator[None]:
    """Puts `function` in place of a method, which it gets as its first argument."""
    attributes = vars(module)
    earlier = {name: attributes[name]} if name in attributes else {}
    attributes[name] = functools.partial(function, getattr(module, name))
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(earlier)


def _other_reader(model: Any, call: dict[str, Any]) -> str | None:
    """What needs the logits themselves, if anything does."""
    layer, gather = model.output_layer, call.get("runtime_gather_output")
    if model.config.mtp_num_layers:
        return "mtp_num_layers is set"
    for name in ("inference_context", "output_processor"):
        if call.get(name) is not None:
            return f"the call has an {name}"
    if gather or (gather is None and getattr(layer, "gather_output", False)):
        return "parallel_output or runtime_gather_output asks for gathered logits"
    if model.config.config_logger_dir:
        return "config_logger_dir asks to log them"
    is_observing = imported("tensor_observation", "is_observing_tensor")
    if is_observing and is_observing("output_logits"):
        return "output_logits is being observed"
    # Hooks that run before forward see only the inputs.
    for hooks in ("_forward_hooks", "_backward_hooks", "_backward_pre_hooks"):
        if getattr(layer, hooks) or getattr(torch.nn.modules.module, f"_global{hooks}"):
            return "a hook on output_layer sees them"
    return None


def _other_formula(model: Any) -> str | None:
    """What makes the logits something other than a scaled product, if anything does."""
    layer = model.output_layer
    if type(layer) is not imported("tensor_parallel.layers", "ColumnParallelLinear"):
        return f"output_layer is {type(layer).__name__}, and not Megatron's ColumnParallelLinear"
    for name in ("forward", "_forward_impl"):
        method = getattr(layer, name)
        if not is_megatrons(method) or getattr(method, "__self__", None) is not layer:
            return f"output_layer.{name} is not Megatron's own method"
    for name in ("linear_with_grad_accumulation_and_async_allreduce", "linear_with_frozen_weight"):
        if not is_megatrons(imported("tensor_parallel.layers", name)):
            return f"{name} is not Megatron's"
    if not is_megatrons(type(model)._postprocess):
        return "_postprocess is not Megatron's"
    if hasattr(model, "_scale_logits") and not is_megatrons(model._scale_logits):
        return "_scale_logits is not Megatron's"
    if not 0 < _mup_scale(model.config) < math.inf:
        return "mup_output_mult is not a positive number"
    return None


def _mup_scale(config: Any) -> float:
    return config.mup_output_mult if getattr(config, "use_mup", False) else 1.0


def _scale(config: Any, stock: Callable[[torch.Tensor], torch.Tensor], logits: Logits) -> Logits:
    if isinstance(logits, LinearLogits):
        return dataclasses.replace(logits, scale=_mup_scale(config))
    return stock(logits)


def _product(stock: Callable[..., torch.Tensor], **call: Any) -> Logits:
    """In place of `ColumnParallelLinear._forward_impl`, whose arguments say which collectives it owes."""
    hidden, weight = call["input"], call["weight"]
    to_main_grad = call["gradient_accumulation_fusion"] and weight.requires_grad and torch.is_grad_enabled()
    if reason := _other_product(call, to_main_grad):
        warn_unfused(reason)
        return stock(**call)
    if call["sequence_parallel"]:
        # Its backward sums the gradient across the ranks as it scatters it.
        gather = imported("tensor_parallel", "gather_from_sequence_parallel_region")
        hidden = gather(hidden, tensor_parallel_output_grad=True, group=call["tp_group"])
    if to_main_grad:
        weight = _AddToMainGrad.apply(weight)
    round_logits = call.get("output_dtype") in (None, hidden.dtype)
    return LinearLogits(
        hidden, weight, call["bias"], round_logits=round_logits, reduce_hidden_grad=call["allreduce_dgrad"]
    )


def _other_product(call: dict[str, Any], to_main_grad: bool) -> str | None:
    """What only Megatron's own product can do, if anything."""
    weight = call["weight"]
    if call["grad_output_buffer"] is not None:
        return "defer_embedding_wgrad_compute keeps their gradient"
    if call["bias"] is not None and call["bias"].requires_grad and not weight.requires_grad:
        return "Megatron gives no gradient to the bias of a frozen weight"
    if call.get("gtp_remat_size", 1) > 1:
        return "gtp_weight_remat_size shards the weight further"
    if call.get("output_dtype") not in (None, call["input"].dtype, torch.float32):
        return "logit_dtype is neither float32 nor the model's dtype"
    if hasattr(weight, "__fsdp_param__"):
        return "Megatron's FSDP holds the weight"
    if type(weight) not in (torch.nn.Parameter, torch.Tensor):
        return f"the weight is {type(weight).__name__}, and not a plain tensor"
    if to_main_grad and getattr(weight, "main_grad", None) is None:
        return "gradient_accumulation_fusion is on, and the weight has no main_grad"
    if to_main_grad and weight.dtype == torch.float16:
        return "under gradient_accumulation_fusion, an fp16 gradient could overflow before it is in main_grad"
    return None


class _AddToMainGrad(torch.autograd.Function):
    """The identity. Backward delivers the weight's gradient as `gradient_accumulation_fusion` does."""

    @staticmethod
    def forward(ctx: Any, weight: Any) -> torch.Tensor:
        ctx.weight, ctx.main_grad = weight, weight.main_grad
        return weight.view_as(weight)

    @staticmethod
    def backward(ctx: Any, grad_weight: torch.Tensor) -> torch.Tensor | None:
        weight = ctx.weight
        ctx.main_grad.add_(grad_weight)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        # Megatron's DDP needs some gradient for its hook to run. This flag makes the hook drop it.
        weight.grad_added_to_main_grad = True
        # It keeps that of a tied weight, though, since the embedding's gradient arrives in the same tensor.
        return torch.zeros_like(grad_weight) if getattr(weight, "zero_out_wgrad", False) else grad_weight
