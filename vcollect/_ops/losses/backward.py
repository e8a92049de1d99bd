"""The backward pass of a loss, which is one map over the logits, as a part of the loss's plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import plans
from vcollect._ops.autograd import SavedAs, per_row, save, types_of
from vcollect._tracing import is_watched


class Gradient:
    """The map, and what is known of the tensors that untraced calls save for it and get from upstream.

    Backward may run on autograd's own thread, where each step of Python is at its slowest. So once it has
    seen these tensors, it takes the next that are like them straight to the kernel. Any others, as from a
    hook that changes them, go through `autograd.run_backward`.
    """

    def __init__(self, request: backend.Map, constants: backend.Params) -> None:
        self.request, self.constants = request, constants
        self._saved_as: SavedAs | None = None
        self._known: tuple[plans.Guard, Callable[..., Any] | None] | None = None

    def save(self, ctx: Any, tensors: backend.Tensors) -> None:
        """`autograd.save` for an untraced call. What it finds out holds for all that share the plan."""
        if self._saved_as is not None:
            ctx.save_for_backward(*tensors)
            ctx.saved_as = self._saved_as
            return
        save(ctx, *tensors)
        if not any(x.is_inference() for x in tensors):
            self._saved_as = types_of(tensors)

    def run_if_known(self, tensors: backend.Tensors) -> list[torch.Tensor | None] | None:
        """The gradients, if the saved tensors and the upstream gradients are like those that it knows."""
        if self._known is None or torch.is_grad_enabled() or is_watched():
            return None
        guard, run = self._known
        addresses = guard.addresses(tensors)
        return None if run is None or addresses is None else run(addresses)

    def learn(self, saved: backend.Tensors, upstream: backend.Tensors, names: Sequence[str]) -> None:
        """`names` are those of the parameters that follow the logits in `saved`, and then of `upstream`."""
        if (
            self._saved_as is None
            or is_watched()
            or (self._known and not self._known[0].is_due_for_renewal())
        ):
            return
        tensors, count = saved + upstream, len(self.request.dtypes)
        try:
            if plans.key_of((), tensors, ordinary=True) is None or types_of(saved) != self._saved_as:
                return
        except RuntimeError:  # a tensor with no strides or memory
            return
        given = [x.contiguous() for x in saved[count:]] + [per_row(x, x.dtype) for x in upstream]
        if [x.data_ptr() for x in given] == [
            x.data_ptr() for x in tensors[count:]
        ]:  # so none had to be copied
            params = dict(zip(names, given, strict=True))
            self._known = (
                plans.Guard(tensors),
                backend.plan_by_address(self.request, saved[:count], self.constants, params),
            )
