"""Fuses the output layer of a causal language model of Hugging Face's transformers with its loss."""

import inspect
from typing import Any, TypeVar

import torch

from vcollect._ops.linear.layers import check_options
from vcollect._ops.linear.logits import LinearLogits
from vcollect.compat import _versions
from vcollect.compat._transformers import forward
from vcollect.compat._transformers.layer import output_layers
from vcollect.compat._transformers.lazy import refuse

__all__ = ["patch", "unpatch"]

Model = TypeVar("Model", bound=torch.nn.Module)

_OPTIONS = "round_logits", "skip_ignored", "accum_dtype", "chunk_size"
# The first training step would refuse these in any configuration. Listed here, they are refused sooner.
_REFUSED = {
    "ProphetNetForCausalLM": "its loss is over several streams of logits",
    "XLMWithLMHeadModel": "its loss is formed within that layer",
}


def patch(model: Model, **options: Any) -> Model:
    """Makes the model return its stock loss and `logits=None`, when it gets labels in training mode.

    The logits then never exist whole. Any other call is that of the stock model. Patching again replaces the
    options.

    Args:
        model: A causal language model, or a module that wraps one, such as PEFT's or DDP's.
        options: `round_logits`, `skip_ignored`, `accum_dtype` and `chunk_size`, as for `LinearLogits`. Here
            `skip_ignored` is True by default.

    Returns:
        `model`, which is changed in place.

    Raises:
        NotImplementedError: If the release of transformers, or the model's output layer, is not understood.
            A training step raises this too, if the model does something unknown to its logits.
    """
    _versions.require("transformers", ">=5,<6", "transformers")
    inner = _language_model_in(model)
    name, options = type(inner).__name__, {"skip_ignored": True, **options}
    if unknown := sorted(options.keys() - _OPTIONS):
        raise ValueError(
            f"patch takes no {', '.join(unknown)}; expected {', '.join(_OPTIONS)}. The model's own forward "
            "gives its scale, softcap and sharding"
        )
    check_options(LinearLogits(torch.empty(0), torch.empty(0), **options))
    if name in _REFUSED:
        refuse(name, _REFUSED[name])
    if "labels" not in inspect.signature(type(inner).forward).parameters:
        refuse(name, "its forward takes no labels")
    output_layers(inner)

    attributes = vars(inner)
    if _outermost_function(attributes) is None:
        function = forward.FusedForward(type(inner), attributes.get("forward"))
        attributes["forward"] = forward.Method(function, inner)
    attributes[forward.OPTIONS] = options
    attributes["_replicate_for_data_parallel"] = forward.refuse_replicas
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, and returns `model`. It does nothing to a model that is not patched."""
    attributes = vars(_language_model_in(model))
    if attributes.pop(forward.OPTIONS, None) is not None:
        del attributes["_replicate_for_data_parallel"]
    # If another library has wrapped the method since, it stays within that wrapper, and does nothing.
    if (function := _outermost_function(attributes)) is not None:
        if function.inner is None:
            del attributes["forward"]
        else:
            attributes["forward"] = function.inner
    return model


def _outermost_function(attributes: dict[str, Any]) -> forward.FusedForward | None:
    function = getattr(attributes.get("forward"), "__func__", None)
    return function if isinstance(function, forward.FusedForward) else None


def _language_model_in(model: torch.nn.Module) -> Any:
    from transformers import PreTrainedModel

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected a model of transformers")
    found: list[Any] = []
    for module in model.modules():
        if isinstance(module, PreTrainedModel) and not any(module in outer.modules() for outer in found):
            found.append(module)
    if len(found) != 1:
        raise ValueError(f"{type(model).__name__} holds {len(found)} models of transformers; expected one")
    return found[0]
