"""What every operation's autograd.Function shares."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.autograd import forward_ad

from vcollect import _tracing

from .traced_graphs import forward_only

NO_TRANSFORMS = (
    "vcollect does not support the transforms of torch.func, such as grad, vmap, jvp and jacrev. Use "
    "backward() or torch.autograd.grad for gradients, and leading dimensions in place of vmap"
)

Backward = Callable[..., tuple[Any, ...]]
SavedAs = tuple[tuple[torch.Size, torch.dtype, torch.device] | None, ...]


def is_recorded(*inputs: torch.Tensor | None) -> bool:
    """Whether autograd has to see a call with these inputs."""
    if torch.is_grad_enabled():
        for x in inputs:
            if x is not None and x.requires_grad:
                return True
    return _tracing.in_forward_ad()


class Mode(NamedTuple):
    """How a call is made. All calls that share a plan are made in the same way."""

    untraced: bool
    """Whether no tracer, mode, transform or tensor subclass has to see it."""
    recorded: bool
    """Whether autograd has to."""


UNOBSERVED = Mode(untraced=True, recorded=False)


def apply(
    function: type[torch.autograd.Function],
    inputs: Sequence[torch.Tensor | None],
    options: Sequence[object] = (),
    without_gradient: Callable[..., Any] | None = None,
    mode: Mode | None = None,
) -> Any:
    """Runs an operation as `function.apply(*inputs, *options)`, where only `inputs` are differentiable.

    If no gradient is needed, `without_gradient` gives the same result from the same arguments, for less.
    """
    if mode is not None and mode.untraced:
        # `Function.apply` itself only adds support for transforms, in a tenth of the time of a small call.
        run = super(torch.autograd.Function, function).apply if mode.recorded else without_gradient  # type: ignore[misc]
        return run(*inputs, *options)  # type: ignore[misc]
    recorded = without_gradient is None or is_recorded(*inputs)
    if _tracing.in_transform() or _tracing.in_forward_ad():
        _refuse_transforms(recorded, inputs)
    if without_gradient is None or recorded:
        result = function.apply(*inputs, *options)
    else:
        result = without_gradient(*inputs, *options)
    if not _tracing.loses_backward():
        return result
    present = [x for x in inputs if x is not None]
    if isinstance(result, tuple):
        return tuple([forward_only(each, present) for each in result])
    return forward_only(result, present)


def _refuse_transforms(recorded: bool, inputs: Sequence[torch.Tensor | None]) -> None:
    """Torch would raise too, but with advice for the author of a Function or an operator."""
    if _tracing.in_transform():
        if recorded:
            raise NotImplementedError(NO_TRANSFORMS)
    elif any(x is not None and forward_ad.unpack_dual(x).tangent is not None for x in inputs):
        raise NotImplementedError(
            "vcollect does not support forward-mode differentiation (jvp). Use backward() instead"
        )


def save(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """`ctx.save_for_backward`, for `run_backward`."""
    if torch.compiler.is_compiling():
        ctx.save_for_backward(*tensors)
        return
    # A teacher or a rollout often runs under inference mode, whose tensors autograd does not keep.
    ctx.save_for_backward(*[x.clone() if x is not None and x.is_inference() else x for x in tensors])
    ctx.saved_as = types_of(tensors)


def save_to_use_up(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """`save`, for a backward that calls `use_up`. A hook may hand back a buffer that it uses again."""
    save(ctx, *tensors)
    ctx.owns_saved = not torch.compiler.is_compiling() and not _tracing.has_saved_tensors_hooks()


def use_up(ctx: Any, tensors: Sequence[torch.Tensor | None]) -> bool:
    """Whether this backward may overwrite those saved tensors. If it then fails, a second one raises."""
    if (
        not ctx.owns_saved
        or torch.compiler.is_compiling()
        or _tracing.is_watched()
        or not _tracing.is_last_backward()
    ):
        return False
    torch.autograd.graph.increment_version([x for x in tensors if x is not None])
    return True


def types_of(tensors: Sequence[torch.Tensor | None]) -> SavedAs:
    return tuple([None if x is None else (x.shape, x.dtype, x.device) for x in tensors])


def first_order(backward: Backward) -> Backward:
    """Wraps `backward(ctx, saved_tensors, *upstream)` in `run_backward`."""

    def wrapped(ctx: Any, *upstream: torch.Tensor) -> tuple[Any, ...]:
        return run_backward(backward, ctx, ctx.saved_tensors, upstream)

    return wrapped


def run_backward(
    backward: Backward, ctx: Any, saved: Sequence[Any], upstream: Sequence[torch.Tensor]
) -> tuple[Any, ...]:
    """Runs a backward on tensors of the types that it expects, so that differentiating its result raises.

    `once_differentiable` does not do: under a constant upstream gradient it returns a result with no graph,
    and a gradient penalty would then silently contribute nothing.
    """
    if not torch.compiler.is_compiling():
        saved = [_as_saved(x, ctx.saved_as[index]) for index, x in enumerate(saved)]
        upstream = [x if x is None else _single_and_dense(x) for x in upstream]
    if not torch.is_grad_enabled():
        return backward(ctx, saved, *upstream)
    with torch.no_grad():
        gradients = backward(ctx, saved, *upstream)
    return tuple(None if g is None else _Final.apply(g, *saved, *upstream) for g in gradients)


def _as_saved(x: torch.Tensor | None, saved_as: tuple[torch.Size, torch.dtype, torch.device]) -> Any:
    """Autograd does not check what a saved-tensors hook returns, and a kernel would misread another dtype."""
    if x is None or ((x.shape, x.dtype, x.device) == saved_as and x.layout is torch.strided):
        return x
    shape, dtype, device = saved_as
    if x.shape != shape:
        raise RuntimeError(
            f"a tensor that vcollect saved for backward had shape {tuple(shape)}, and now has "
            f"{tuple(x.shape)}. A saved-tensors hook, or an assignment to its .data, has to keep the shape"
        )
    return x.to_dense().to(device, dtype)


def _single_and_dense(upstream: torch.Tensor) -> torch.Tensor:
    if _tracing.is_batched(upstream):
        raise NotImplementedError(
            "vcollect does not support batched gradients (is_grads_batched, vectorize or vmap over "
            "backward). Call backward once for each upstream gradient"
        )
    return upstream if upstream.layout is torch.strided else upstream.to_dense()


def per_row(upstream: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """An upstream gradient as a kernel's `PerRow`: a single number if it is one, as after `.sum()`."""
    if upstream.numel() > 1 and not torch.compiler.is_compiling() and not any(upstream.stride()):
        upstream = upstream[(0,) * upstream.ndim]
    return (upstream if upstream.dtype is dtype else upstream.to(dtype)).contiguous()


class _Final(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradient: torch.Tensor, *sources: torch.Tensor | None) -> torch.Tensor:
        return gradient.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: torch.Tensor) -> Any:
        raise RuntimeError(
            "vcollect does not support double backward: its gradients cannot be differentiated"
        )
