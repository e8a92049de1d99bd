"""The `forward` of a patched model.

Pickles name the two classes and their attributes, `refuse_replicas` and `OPTIONS`, so those have to stay.
"""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from vcollect.compat._transformers.layer import is_deferring, output_layers, with_lazy_logits
from vcollect.compat._transformers.lazy import Deferred, LazyLogits, refuse

OPTIONS = "_vcollect_options"
"""The attribute of the model that holds those of `LinearLogits`. Without it, the wrapper does nothing."""


class FusedForward:
    """A function of the model and its arguments."""

    def __init__(self, kind: Any, inner: Callable[..., Any] | None) -> None:
        """`kind` is the model's class, and `inner` what another library has put in place of its `forward`."""
        self.kind, self.inner, self.__name__ = kind, inner, "forward"
        self.__signature__ = inspect.signature(kind.forward)  # the Trainer and `generate` read it
        self.labels_at = list(self.__signature__.parameters).index("labels") - 1
        self._spare: list[Any] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return FusedForward, (self.kind, self.inner)

    def __call__(self, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        options = model.__dict__.get(OPTIONS)
        labels = args[self.labels_at] if len(args) > self.labels_at else kwargs.get("labels")
        if options is None or labels is None or not model.training:
            return self._stock(model, args, kwargs)
        # The wrapper of an earlier patch may lie within another library's, which lies within this one.
        if is_deferring(layers := output_layers(model)):
            return self._stock(model, args, kwargs)
        call = Deferred(type(model).__name__, options)
        outputs = with_lazy_logits(layers, call, lambda: self._stock(model, args, kwargs), self._spare)
        return _without_logits(outputs, call)

    def _stock(self, model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return (
            type(model).forward(model, *args, **kwargs) if self.inner is None else self.inner(*args, **kwargs)
        )


class Method:
    """A `FusedForward` that is bound to a model. Python's own methods would not survive pickling."""

    def __init__(self, function: FusedForward, model: torch.nn.Module) -> None:
        self.__func__, self.__self__ = function, model

    @property
    def __wrapped__(self) -> FusedForward:
        """accelerate's `unwrap_model` binds the innermost of these to the model."""
        return self.__func__

    @property
    def __signature__(self) -> inspect.Signature:
        signature = self.__func__.__signature__
        return signature.replace(parameters=list(signature.parameters.values())[1:])

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__func__(self.__self__, *args, **kwargs)


def _without_logits(outputs: Any, call: Deferred) -> Any:
    if not call.is_made:
        # With no logits at all, another library's fused loss has run, such as that of TRL's trainers.
        if isinstance(outputs, tuple) or getattr(outputs, "logits", None) is not None:
            refuse(call.model, "it forms its logits without calling that layer")
        return outputs
    if not call.is_used:
        refuse(call.model, "it does not compute a loss from its logits")
    if isinstance(outputs, tuple):
        return tuple([None if isinstance(x, LazyLogits) else x for x in outputs])
    return type(outputs)(**{name: x for name, x in outputs.items() if not isinstance(x, LazyLogits)})


def refuse_replicas() -> NoReturn:
    """The replicas of `torch.nn.DataParallel` would share one `Method`, and so all run the first model."""
    refuse("a model under torch.nn.DataParallel", "start a process for each GPU, as torchrun does")
