"""Makes backward raise in a graph that has lost an operation's gradient.

`torch.export`, `make_fx` and `functionalize` keep the operators that a forward pass ran, and drop the
`autograd.Function` around them. Differentiating those operators would give no gradient or a wrong one. So
such a graph gets one more operator, `vcollect::forward_only`, which copies a result and raises in backward.
"""

from collections.abc import Sequence
from typing import Any

import torch

from vcollect import _tracing

_MESSAGE = (
    "vcollect does not support differentiating what torch.export, make_fx or torch.func.functionalize made "
    "of its operations. Call the original function, or compile it with torch.compile"
)


def forward_only(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    """`result`, which was computed from `inputs`, marked so that a graph cannot differentiate it."""
    if result.requires_grad and not _tracing.in_export():
        return _WhileTracing.apply(result, *inputs)
    return torch.ops.vcollect.forward_only(result, list(inputs))


class _WhileTracing(torch.autograd.Function):
    """Lets the gradient pass for now: the function that `make_fx` traces may call backward itself."""

    @staticmethod
    def forward(ctx: Any, result: torch.Tensor, *inputs: torch.Tensor) -> torch.Tensor:
        return torch.ops.vcollect.forward_only(result, list(inputs))

    @staticmethod
    def backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:  # type: ignore[override]
        return upstream, *[None] * (len(ctx.needs_input_grad) - 1)


def _copy(result: torch.Tensor, inputs: Sequence[torch.Tensor]) -> torch.Tensor:
    return result.clone()


def _keep_inputs(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.inputs = [(x.shape, x.dtype) if x.requires_grad else None for x in inputs[1]]


def _backward(ctx: Any, upstream: torch.Tensor) -> tuple[Any, ...]:
    # Through an operator, so that a compiler that only traces this backward does not get the error.
    zero = torch.ops.vcollect.refuse_gradient(upstream)
    return None, [None if x is None else zero.to(x[1]).expand(x[0]) for x in ctx.inputs]


def _zero(upstream: torch.Tensor) -> torch.Tensor:
    return upstream.new_zeros(())


def _refuse(upstream: torch.Tensor) -> torch.Tensor:
    if upstream.any():  # a compiled backward passes zeros for a result that the loss does not use
        raise NotImplementedError(_MESSAGE)
    return _zero(upstream)


_library = torch.library.Library("vcollect", "FRAGMENT")
for _schema, _real, _fake in (
    ("forward_only(Tensor result, Tensor[] inputs) -> Tensor", _copy, _copy),
    ("refuse_gradient(Tensor upstream) -> Tensor", _refuse, _zero),
):
    _name = _library.define(_schema)
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"vcollect::{_name}", _fake, lib=_library)
torch.library.register_autograd("vcollect::forward_only", _backward, setup_context=_keep_inputs, lib=_library)
