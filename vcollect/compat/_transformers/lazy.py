"""Logits that are not computed: they record what a model does to them, until its loss asks for them."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

from vcollect._ops.arguments import is_dtensor
from vcollect._ops.cross_entropy import cross_entropy
from vcollect._ops.linear.logits import LinearLogits
from vcollect._ops.logit_stats import logit_stats
from vcollect._ranks.sharding import Sharding
from vcollect._tracing import is_watched


def refuse(model: str, reason: str) -> NoReturn:
    raise NotImplementedError(f"vcollect cannot fuse the output layer of {model}: {reason}")


class Deferred:
    """What the `LazyLogits` of one call of a model share. It is no dataclass, since FSDP2 copies those."""

    def __init__(self, model: str, options: dict[str, Any]) -> None:
        """`model` is its name, and `options` are for `LinearLogits`."""
        self.model, self.options = model, options
        self.is_made = self.is_used = self.is_grad_enabled = False


def _unknown(name: str) -> Callable[..., NoReturn]:
    def method(self: "LazyLogits", *_: object) -> NoReturn:
        self._refuse(name)

    return method


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class LazyLogits:
    """`scale * z`, or `softcap * tanh(scale * z)`, where z is `F.linear(hidden, weight, bias)`.

    It has those of a tensor's methods that lead to another such value, or to a loss. Any other raises. It is
    a dataclass and a pytree so that FSDP2 finds its tensors, and hooks their gradients.
    """

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    call: Deferred
    product_dtype: torch.dtype
    # What the logits would have.
    dtype: torch.dtype
    device: torch.device
    scale: float = 1.0
    softcap: float | None = None

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    def dim(self) -> int:
        return self.ndim

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    # What changes only how the logits are stored.

    def contiguous(self) -> "LazyLogits":
        return self

    def to(self, *args: Any, **kwargs: Any) -> "LazyLogits":
        like = torch.empty(0, dtype=self.dtype, device=self.device).to(*args, **kwargs)
        if torch.promote_types(like.dtype, self.product_dtype) != like.dtype:
            self._refuse(f"a cast to {like.dtype}")
        return self._with(dtype=like.dtype, device=like.device)

    # What chooses or arranges the rows is done to the hidden states.

    def view(self, *shape: Any) -> "LazyLogits":
        *rows, classes = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        if classes == -1 and math.prod(rows) == math.prod(self.shape[:-1]):
            classes = self.shape[-1]
        if classes != self.shape[-1]:
            self._refuse(f"a view of shape {(*rows, classes)}, from {tuple(self.shape)},")
        return self._with(hidden=self.hidden.reshape(*rows, self.hidden.shape[-1]))

    reshape = view

    def __getitem__(self, index: Any) -> "LazyLogits":
        if isinstance(index, torch.Tensor) and index.ndim < self.ndim:
            return self._with(hidden=self.hidden[index])
        index = index if isinstance(index, tuple) else (index,)
        if not all(x is Ellipsis or isinstance(x, slice) or type(x) is int for x in index):
            self._refuse("indexing by anything but integers, slices or one tensor")
        if index[-1] is Ellipsis or (len(index) < self.ndim and not any(x is Ellipsis for x in index)):
            return self._with(hidden=self.hidden[index])
        lazy, classes = self._with(hidden=self.hidden[(*index[:-1], slice(None))]), index[-1]
        if classes == slice(None):
            return lazy
        if not isinstance(classes, slice) or classes.step is not None or is_dtensor(self.weight):
            self._refuse("this choice of classes")
        return lazy._with(weight=self.weight[classes], bias=None if self.bias is None else self.bias[classes])

    # What makes up a scale and a softcap.

    def __mul__(self, factor: Any) -> "LazyLogits":
        factor = self._positive(factor)
        if self.softcap is None:
            return self._with(scale=self.scale * factor)
        return self._with(softcap=self.softcap * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> "LazyLogits":
        return self * (1 / self._positive(divisor))

    def tanh(self) -> "LazyLogits":
        if self.softcap is not None:
            self._refuse("a second tanh")
        return self._with(softcap=1.0)

    # What computes.

    def logsumexp(self, dim: int) -> torch.Tensor:
        """For a z-loss."""
        if dim not in (-1, self.ndim - 1):
            self._refuse("a logsumexp over the rows")
        return self._compute(lambda logits, sharding: logit_stats(logits, sharding=sharding).logsumexp)

    def _cross_entropy(
        self,
        target: torch.Tensor,
        weight: torch.Tensor | None = None,
        size_average: bool | None = None,
        ignore_index: int = -100,
        reduce: bool | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
    ) -> torch.Tensor:
        """`F.cross_entropy`, with its parameters."""
        if self.ndim != 2 or target.is_floating_point():
            self._refuse("a cross-entropy of anything but [tokens, classes] against class ids")
        if weight is not None or size_average is not None or reduce is not None:
            self._refuse("a cross-entropy with weight, size_average or reduce")
        labels = target.to(self.hidden.device)
        loss = self._compute(
            lambda logits, sharding: cross_entropy(
                logits,
                labels,
                ignore_index=ignore_index,
                label_smoothing=label_smoothing,
                reduction=reduction,
                sharding=sharding,
            )
        )
        if reduction == "mean":  # of no tokens is NaN in torch, and 0 in vcollect
            loss = loss.masked_fill((target == ignore_index).all(), math.nan)
        return loss

    def _compute(self, loss: Callable[[LinearLogits, Sharding | None], torch.Tensor]) -> torch.Tensor:
        """The result has the dtype and the device that torch would give it."""
        self._check_grad_mode()
        weight: Any = self.weight
        sharding = Sharding(vocab=weight.device_mesh.get_group()) if is_dtensor(weight) else None
        if sharding is None and not is_watched() and not weight.untyped_storage().nbytes():
            refuse(self.call.model, "a wrapper that shards it has freed its weight before the loss")
        scale = self.scale * (self.softcap or 1)
        logits = LinearLogits(
            self.hidden, weight, self.bias, scale=scale, softcap=self.softcap, **self.call.options
        )
        kind, dtype = self.hidden.device.type, self.product_dtype
        least = torch.float32 if torch.is_autocast_enabled(kind) else self.dtype
        # The product is formed as it would have been when the layer was called.
        with torch.autocast(kind, dtype if dtype.itemsize == 2 else None, enabled=dtype.itemsize == 2):
            result = loss(logits, sharding)
        self.call.is_used = True
        return result.to(self.device, torch.promote_types(least, self.dtype))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(args[0], cls):
            if func is F.cross_entropy:
                return args[0]._cross_entropy(*args[1:], **kwargs)
            if func is torch.tanh and not kwargs:
                return args[0].tanh()
        lazy = next(
            x for x in tree_leaves((args, kwargs), lambda x: isinstance(x, cls)) if isinstance(x, cls)
        )
        return lazy._refuse(func.__name__)

    def __getattr__(self, name: str) -> NoReturn:
        if name.startswith("_") or not hasattr(torch.Tensor, name):
            raise AttributeError(
                f"the logits of a model that vcollect has patched have no attribute {name!r}"
            )
        self._refuse(name)

    __add__ = __radd__ = _unknown("+")
    __sub__ = __rsub__ = __neg__ = _unknown("-")
    __rtruediv__, __matmul__, __pow__ = _unknown("/"), _unknown("@"), _unknown("**")
    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _unknown("a comparison")
    __hash__ = object.__hash__
    # Python would make these out of place, and leave any other name for the logits with the old values.
    __imul__ = __itruediv__ = __setitem__ = _unknown("an operation in place")

    def _with(self, **changes: Any) -> "LazyLogits":
        self._check_grad_mode()
        return dataclasses.replace(self, **changes)

    def _check_grad_mode(self) -> None:
        if torch.is_grad_enabled() != self.call.is_grad_enabled:
            self._refuse("no_grad, enable_grad or a reentrant checkpoint")

    def _positive(self, number: Any) -> float:
        if not isinstance(number, (int, float)) or not number > 0:
            self._refuse("a factor that is not a positive number")
        return number

    def _refuse(self, operation: str) -> NoReturn:
        refuse(self.call.model, f"it applies {operation} to its logits, which vcollect does not follow")

    def float(self) -> "LazyLogits":  # last, since it hides the built-in from the annotations
        return self._with(dtype=torch.float32)


torch.export.register_dataclass(LazyLogits)
