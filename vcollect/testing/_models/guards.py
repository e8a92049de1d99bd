"""Refuses a model that cannot be compared, and a plain run that any code would match."""

import copy

from torch import nn

from vcollect.testing import _vacuous
from vcollect.testing._models.step import Step
from vcollect.testing._models.tensors import is_dtensor
from vcollect.testing._models.verdict import largest_gradient

__tracebackhide__ = True


def check_model(model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is {type(model).__name__}; expected an nn.Module")
    if any(isinstance(module, nn.parallel.DistributedDataParallel) for module in model.modules()):
        raise ValueError("model is wrapped in DDP already; expected the plain model")
    for name, x in (*model.named_parameters(), *model.named_buffers()):
        if is_dtensor(x):
            raise ValueError(f"`{name}` of model is a DTensor already; expected the plain model")
        if nn.parameter.is_lazy(x) or x.is_meta:
            raise ValueError(f"`{name}` of model has no values; expected a model that is initialised")
        if x.is_complex() and isinstance(x, nn.Parameter):
            raise TypeError(f"`{name}` of model is {x.dtype}; expected a real dtype")
    try:
        copy.deepcopy(model)
    except Exception as error:
        raise TypeError(f"model cannot be deep-copied for each rank. The cause: {error}") from error


def vacuous(plain: Step, grad_mode: bool) -> str | None:
    """Says what would not be compared, and how to mend that."""
    if not plain.loss.isfinite():
        return f"the plain model's loss is {plain.loss.item()}. Pass inputs that give a finite one"
    for name, held in plain.parameters.items():
        if held.gradient is not None and _vacuous.only_nan(held.gradient):
            return f"the plain model's gradient of `{name}` has only NaN, or NaN and 0. Look for a 0 * inf"
    if grad_mode and not largest_gradient(plain):
        return (
            "no parameter of the plain model gets a gradient other than 0. loss_fn has to use "
            "the model that it is given. To compare only the loss, call under torch.no_grad()"
        )
    return None
