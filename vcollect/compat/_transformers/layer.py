"""Finds a model's output layer, and makes it return `LazyLogits`."""

import sys
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from vcollect._ops.arguments import is_dtensor
from vcollect._ops.linear.layers import autocast_dtype
from vcollect._tracing import ORDINARY_TYPES, is_traced
from vcollect.compat._transformers.lazy import Deferred, LazyLogits, refuse

_OF_TP_PLAN = "TensorParallelLayer.install_forward.<locals>.tp_forward"
# Earlier releases ignore a `forward` that a graph gives to a module, or fail as it is taken away again.
_CAN_TRACE_REPLACING = torch.__version__ >= "2.13"


def output_layers(model: Any) -> list[nn.Linear]:
    """Those that may form the logits. Resizing and PEFT replace them, so every call looks again."""
    name, head = type(model).__name__, model.get_output_embeddings()
    if head is None:
        refuse(name, "it has none")
    # PEFT's `modules_to_save` calls the original, or a trained copy for the active adapter.
    if copies := getattr(head, "modules_to_save", None):
        layers = [head.original_module, *copies.values()]
    elif hasattr(head, "base_layer") or hasattr(head, "token_adapter"):
        refuse(name, "it has an adapter. Leave it out of target_modules, or train it through modules_to_save")
    else:
        layers = [head]
    for layer in layers:
        _check(name, layer)
    return layers


def _check(model: str, layer: Any) -> None:
    if type(layer).forward is not nn.Linear.forward:
        refuse(model, f"it is a {type(layer).__name__}, and not a plain torch.nn.Linear")
    # A hook may pass over what is no tensor, and so change the stock model alone.
    hooks = [x for x in layer._forward_hooks.values() if not _is_fsdps(x)]
    if hooks or layer._backward_hooks or layer._backward_pre_hooks:
        refuse(model, "it has a hook on its output or its gradient")
    # Reading `layer.weight` would run any parametrisation once more.
    weight, replaced = layer._parameters.get("weight"), layer.__dict__.get(_slot_of(layer))
    if hasattr(weight, "ds_id"):
        refuse(model, "DeepSpeed's ZeRO-3 has partitioned its weight")
    if weight is not None and not _is_ordinary(weight) and not is_dtensor(weight):
        refuse(model, f"its weight is a {type(weight).__name__}")
    if isinstance(replaced, _Deferring):
        if not replaced.is_this_threads():
            refuse(model, "another thread is in a training step of the same model")
        return
    if replaced is None or getattr(replaced, "__func__", None) is nn.Linear.forward:
        return
    if getattr(replaced, "__qualname__", None) != _OF_TP_PLAN:
        refuse(model, "something else has replaced the layer's forward")
    # Tensor parallelism is the last dimension of the mesh, after any of FSDP2's.
    if not is_dtensor(weight) or not weight.placements[-1].is_shard(0):
        refuse(model, "its tp_plan does not split that layer by classes")


def _slot_of(layer: nn.Module) -> str:
    """The attribute for the layer's own `forward`. With a `device_map`, accelerate moves it."""
    return "_old_forward" if "_hf_hook" in layer.__dict__ else "forward"


class _Deferring:
    """Takes the place of a layer's `forward`, between the layer's hooks, for one call on one thread."""

    layer: Any
    own: Any
    """What it replaces, if that is an attribute of the layer and not of its class."""
    call: Deferred
    thread: threading.local | None
    """None within one graph. Unlike a thread's id, a local is something that torch.compile can guard."""

    def is_this_threads(self) -> bool:
        return self.thread is None or getattr(self.thread, "is_caller", False)

    def __call__(self, hidden: Any) -> Any:
        layer, call = self.layer, self.call
        if not self.is_this_threads():
            return nn.Linear.forward(layer, hidden) if self.own is None else self.own(hidden)
        weight = layer.weight
        if not _is_ordinary(hidden):
            refuse(call.model, f"its input is a {type(hidden).__name__}")
        if is_dtensor(weight) and (weight.device_mesh.ndim > 1 or not weight.placements[0].is_shard(0)):
            refuse(call.model, f"its weight has the placements {weight.placements}")
        tensors = [hidden, weight, layer.bias]
        if _is_unit_of_fsdp(layer):  # which may free the gathered weight as soon as the layer returns
            tensors = [None if x is None else x.clone() for x in tensors]
        dtype = autocast_dtype(hidden)
        if dtype is None or hidden.dtype is torch.float64:
            dtype = hidden.dtype
        call.is_made, call.is_grad_enabled = True, torch.is_grad_enabled()
        return LazyLogits(tensors[0], tensors[1], tensors[2], call, dtype, dtype, hidden.device)


def is_deferring(layers: list[nn.Linear]) -> bool:
    return isinstance(layers[0].__dict__.get(_slot_of(layers[0])), _Deferring)


def with_lazy_logits(
    layers: list[nn.Linear], call: Deferred, forward: Callable[[], Any], spare: list[Any]
) -> Any:
    """Runs `forward`, during which the layers compute nothing.

    `spare` keeps their replacements from call to call: after a graph break, torch.compile would compile again
    for each new one.
    """
    thread, replacements = None, _new_replacements(len(layers))
    if not torch.compiler.is_compiling():
        spare += replacements[len(spare) :]
        thread, replacements = threading.local(), spare[: len(layers)]
        thread.is_caller = True
    for layer, new in zip(layers, replacements, strict=True):
        new.layer, new.own, new.call, new.thread = layer, layer.__dict__.get(_slot_of(layer)), call, thread
        layer.__dict__[_slot_of(layer)] = new
    try:
        if thread is None and not _CAN_TRACE_REPLACING:
            # Within `try`, this leaves the function uncompiled. The model's own forward is still one graph.
            torch._dynamo.graph_break(msg="vcollect's patch needs torch 2.13 or later for fullgraph=True")
        return forward()
    finally:
        for layer, new in zip(layers, replacements, strict=True):
            if new.own is None:
                del layer.__dict__[_slot_of(layer)]
            else:
                layer.__dict__[_slot_of(layer)] = new.own


def _new_replacements(count: int) -> list[_Deferring]:
    """Apart from its caller, since torch 2.11 crashes on a graph break in a function with a comprehension."""
    return [_Deferring() for _ in range(count)]


def _is_ordinary(x: Any) -> bool:
    return type(x) in ORDINARY_TYPES or (isinstance(x, torch.Tensor) and is_traced(x))


def _is_unit_of_fsdp(layer: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(layer, fsdp.FSDPModule)


def _is_fsdps(hook: object) -> bool:
    return (getattr(hook, "__module__", None) or "").startswith("torch.distributed.fsdp.")
