"""The backward pass of a loss: one map over the logits."""

from typing import Any, Literal

from vcollect import _backend as backend
from vcollect._ops.autograd import SavedAs, save, types_of


class Gradient:
    """The map, and what the calls that share a plan save for it: the logits, and then parameters."""

    def __init__(self, request: backend.Map, constants: backend.Params) -> None:
        self.request, self.constants = request, constants
        self.saved_as: SavedAs | None = None
        """Known once an untraced call has saved its tensors as they are."""

    def save(self, ctx: Any, tensors: backend.Tensors) -> None:
        """`autograd.save` for an untraced call. What it finds out holds for all that share the plan."""
        if self.saved_as is not None:
            ctx.save_for_backward(*tensors)
            ctx.saved_as = self.saved_as
            return
        save(ctx, *tensors)
        if not any(x.is_inference() for x in tensors):
            self.saved_as = types_of(tensors)


def plan_gradient(untraced: bool, *arguments: Any) -> backend.Planned | Literal[False]:
    """The `make` of `planning.find`, for the saved tensors, the upstream gradients and a `Gradient`.

    It gives False for tensors that a hook or the like has changed, which need `autograd.run_backward`.
    """
    *tensors, gradient = arguments
    saved, inputs = tensors[: len(gradient.saved_as)], len(gradient.request.dtypes)
    if (
        not untraced
        or types_of(saved) != gradient.saved_as
        or not all(x.is_contiguous() for x in saved[inputs:])
    ):
        return False
    return backend.plan(gradient.request, tuple(saved[:inputs]), gradient.constants)
