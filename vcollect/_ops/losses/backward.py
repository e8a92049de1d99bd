"""The backward pass of a loss, which is one map over the logits, as a part of the loss's plan."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from vcollect import _backend as backend
from vcollect._backend import plans
from vcollect._ops.autograd import SavedAs, per_row, save, types_of
from vcollect._tracing import is_watched

Steps = dict[str, Callable[..., Any]]
"""The kernels of `picks` for one kind of call, by name. Each is planned when it first runs."""


class Gradient:
    """The map, and what is known of the tensors that untraced calls save for it and get from upstream.

    Backward may run on autograd's own thread, where each step of Python is at its slowest. So once it has
    seen tensors that the kernel can read as they are, it takes the next that are like them straight there.
    Any others go through `autograd.run_backward`.
    """

    def __init__(
        self,
        request: backend.Map,
        constants: backend.Params,
        values_as: Sequence[tuple[Sequence[int], torch.dtype, torch.device]],
    ) -> None:
        """`values_as` has the shape, dtype and device of each of the loss's differentiable values."""
        self.request, self.constants, self._values_as = request, constants, values_as
        self._is_native = True
        self._saved_as: SavedAs | None = None
        self._known: tuple[plans.Guard, Callable[..., Any]] | None = None
        self._known_steps: tuple[plans.Guard, Steps] | None = None

    def save(self, ctx: Any, tensors: backend.Tensors) -> None:
        """`autograd.save` for an untraced call.

        All calls of a plan save tensors of the same types, so only the first has to look at them.
        """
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
        return None if addresses is None else run(addresses)

    def learn(self, saved: backend.Tensors, upstream: backend.Tensors, names: Sequence[str]) -> None:
        """`names` are those of the parameters that follow the logits in `saved`, and then of `upstream`."""
        if self._saved_as is None or not self._is_native or torch.is_grad_enabled() or is_watched():
            return
        if self._known is not None and not self._known[0].is_due_for_renewal():
            return
        logits = saved[: len(self.request.dtypes)]
        if self._needs_no_conversion(saved, upstream):
            given = *saved[len(logits) :], *[per_row(x, x.dtype) for x in upstream]
            run = backend.plan_by_address(
                self.request, logits, self.constants, dict(zip(names, given, strict=True))
            )
            self._is_native = run is not None
            self._known = None if run is None else (plans.Guard(saved + upstream), run)

    def steps_if_known(self, saved: backend.Tensors, upstream: backend.Tensors) -> Steps | None:
        """`run_if_known` and `learn` for a loss with picks, whose backward is several kernels."""
        if torch.is_grad_enabled() or is_watched():
            return None
        known = self._known_steps
        if known is not None and known[0].addresses(saved + upstream) is not None:
            return known[1]
        if (known is None or known[0].is_due_for_renewal()) and self._needs_no_conversion(saved, upstream):
            self._known_steps = known = plans.Guard(saved + upstream), {}
            return known[1]
        return None

    def _needs_no_conversion(self, saved: backend.Tensors, upstream: backend.Tensors) -> bool:
        try:
            if plans.key_of((), saved + upstream, ordinary=True) is None or types_of(saved) != self._saved_as:
                return False
        except RuntimeError:  # a tensor with no strides or memory
            return False
        return all(x.is_contiguous() for x in saved[len(self.request.dtypes) :]) and all(
            (x.shape, x.dtype, x.device) == value_as and (x.is_contiguous() or not any(x.stride()))
            for x, value_as in zip(upstream, self._values_as, strict=True)
        )
