"""Options that may change at every step, such as a temperature, without a new graph or a wait for the GPU.

Such an option is a number or a 0-d tensor. A tensor stays on the device, where the kernels read it, and so
does a float that torch.compile has seen change.
"""

from typing import Any

import torch

from vcollect import _tracing
from vcollect._ops import arguments
from vcollect._ops.exchange import raises_on_data

Scheduled = float | torch.Tensor

_FRACTION = 0.0, 1.0, "a number from 0 to 1"
_TEMPERATURE = 1e-30, 1e30, "a positive number, from 1e-30 to 1e30"  # its inverse stays well inside float32
_RANGES = {
    "temperature": _TEMPERATURE,
    "kl_temperature": _TEMPERATURE,
    "beta": _FRACTION,
    "label_smoothing": _FRACTION,
    "z_loss": (0.0, 1e30, "a number from 0 to 1e30"),
}


def at_hand(option: Any) -> Any:
    """The option, as a number if it is a tensor. None if knowing that would take a wait or a new graph."""
    if not isinstance(option, torch.Tensor):
        return None if _varies(option) else option
    if _mistake(option) is not None:
        return option
    return option.item() if option.is_cpu and not _tracing.is_traced(option) else None


def placed(option: Any, like: torch.Tensor) -> Any:
    """A number if the option's value is at hand, and otherwise a float64 tensor on the device of `like`.

    Anything that is no valid schedule stays as it is, for `check` to name.
    """
    if (value := at_hand(option)) is not None or option is None:
        if value is not option and like.is_cuda and torch.cuda.is_current_stream_capturing():
            raise ValueError(
                "an option is a CPU tensor, whose later values a CUDA graph would not see; expected a tensor "
                "on the GPU, or a number"
            )
        return value
    if isinstance(option, torch.Tensor) and not option.is_cpu:
        return option.to(like.device, torch.float64)
    return like.new_ones((), dtype=torch.float64) * option  # unlike a copy, this does not wait for the GPU


def check(name: str, value: Scheduled) -> Scheduled:
    """The value. A tensor out of range is a fault in the data: it raises, or else becomes NaN."""
    low, high, expected = _RANGES[name]
    if not isinstance(value, torch.Tensor):
        return arguments.constant(arguments.number(name, value, expected, lambda x: low <= x <= high))
    if (mistake := _mistake(value)) is not None:
        raise mistake[0](f"{name} is {mistake[1]}")
    if raises_on_data(value):
        check(name, value.item())
    return value.where((value >= low) & (value <= high), torch.nan)


def temperature(value: Scheduled, like: torch.Tensor) -> Scheduled:
    return check("temperature", placed(value, like))


def _mistake(x: torch.Tensor) -> tuple[type[Exception], str] | None:
    if x.ndim or not x.is_floating_point() or arguments.is_dtensor(x):
        kind = f"a {type(x).__name__} of shape {tuple(x.shape)} and dtype {x.dtype}"
        return TypeError, f"{kind}; expected a number, or an ordinary 0-d tensor of floats"
    if x.requires_grad:
        return ValueError, (
            "a tensor that requires a gradient, which it would not get; expected a detached one. To learn a "
            "temperature, divide the logits or the hidden states by it"
        )
    return None


def _varies(option: object) -> bool:
    if not torch.compiler.is_compiling() or not isinstance(option, (float, torch.SymFloat)):
        return False
    return not torch.fx.experimental.symbolic_shapes.has_static_value(option)
