"""Finds a model's output layer, and makes it return `LazyLogits`."""

import sys
from typing import Any

import torch
from torch import nn

from vcollect._ops.arguments import is_dtensor
from vcollect._ops.linear.layers import autocast_dtype
from vcollect._tracing import ORDINARY_TYPES, is_traced
from vcollect.compat._transformers.lazy import Deferred, LazyLogits, refuse

_OF_TP_PLAN = "TensorParallelLayer.install_forward.<locals>.tp_forward"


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
    weight, replaced = layer.weight, layer.__dict__.get(slot_of(layer))
    if hasattr(weight, "ds_id"):
        refuse(model, "DeepSpeed's ZeRO-3 has partitioned its weight")
    if type(weight) not in ORDINARY_TYPES and not is_dtensor(weight) and not is_traced(weight):
        refuse(model, f"its weight is a {type(weight).__name__}")
    if replaced is None or getattr(replaced, "__func__", None) is nn.Linear.forward:
        return
    if getattr(replaced, "__qualname__", None) != _OF_TP_PLAN:
        refuse(model, "something else has replaced the layer's forward")
    # Tensor parallelism is the last dimension of the mesh, after any of FSDP2's.
    if not is_dtensor(weight) or not weight.placements[-1].is_shard(0):
        refuse(model, "its tp_plan does not split that layer by classes")


def slot_of(layer: nn.Module) -> str:
    """The attribute for the layer's own `forward`. With a `device_map`, accelerate moves it."""
    return "_old_forward" if "_hf_hook" in layer.__dict__ else "forward"


class DeferredForward:
    """Takes the place of a layer's `forward`, between the layer's hooks."""

    def __init__(self, layer: nn.Linear, call: Deferred) -> None:
        self.layer, self.call = layer, call

    def __call__(self, hidden: Any) -> LazyLogits:
        weight: Any = self.layer.weight
        if type(hidden) not in ORDINARY_TYPES and not (
            isinstance(hidden, torch.Tensor) and is_traced(hidden)
        ):
            refuse(self.call.model, f"its input is a {type(hidden).__name__}")
        if is_dtensor(weight) and (weight.device_mesh.ndim > 1 or not weight.placements[0].is_shard(0)):
            refuse(self.call.model, f"its weight has the placements {weight.placements}")
        tensors = [hidden, weight, self.layer.bias]
        if not torch.is_grad_enabled():
            tensors = [None if x is None else x.detach() for x in tensors]
        if _is_unit_of_fsdp(self.layer):  # which may free the gathered weight as soon as the layer returns
            tensors = [None if x is None else x.clone() for x in tensors]
        dtype = autocast_dtype(hidden)
        if dtype is None or hidden.dtype is torch.float64:
            dtype = hidden.dtype
        self.call.is_made = True
        return LazyLogits(tensors[0], tensors[1], tensors[2], self.call, dtype, dtype, hidden.device)


def _is_unit_of_fsdp(layer: nn.Module) -> bool:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    return fsdp is not None and isinstance(layer, fsdp.FSDPModule)
