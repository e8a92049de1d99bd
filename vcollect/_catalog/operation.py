"""What the description of an operation consists of."""

import abc
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor

import vcollect as vc
from vcollect._catalog.tensors import (
    Dims,
    Function,
    Randn,
    Results,
    Shape,
    Tensors,
    as_tuple,
    gradients_of,
    seeded_randn,
)

# The accuracy that docs/numerics.md states.
RTOL = 1e-5
ATOL = 3e-6  # for each row that is summed
UNDERFLOW = 1e-36  # near the smallest normal fp32, where a kernel's exp may give 0
MASKED = -1e4  # a logit or log-probability at or below this stands for a probability of 0

T = TypeVar("T")


class Traffic(NamedTuple):
    """The bytes that a call has to read and write."""

    bulk: int
    per_row: int = 0
    """The total of what moves once for each row, such as labels and results. It matters in narrow rows."""


class Case(NamedTuple):
    """An operation with whole inputs on the CPU, for `vcollect verify`."""

    operation: "Operation"
    name: str
    inputs: tuple[Tensor, ...]


class Exact(NamedTuple):
    """An operation's forward and backward in float64. `dtype` is the one that its first input had."""

    inputs: Tensors
    results: tuple[Tensor, ...]
    upstream: tuple[Tensor, ...]
    gradients: Tensors
    dtype: torch.dtype


def option(default: T, *others: T) -> T:
    """A field of a description, with the other values that the property tests try."""
    return dataclasses.field(default=default, metadata={"choices": (default, *others)})


@dataclasses.dataclass(frozen=True)
class Operation(abc.ABC):
    """A public function with one choice of options.

    Each field is a keyword of the function, with the function's default. The exception is a field named
    `with_...`, which says what the inputs hold, for example whether there is a mask among them.
    """

    name: ClassVar[str]
    """The function's name in `vcollect`, unless this is a variant."""
    variant_of: ClassVar[str | None] = None
    """The function's name, if it has another description and this one covers a further way to call it."""
    constants: ClassVar[tuple[str, ...]] = ()
    """The inputs that get no gradient."""
    is_loss: ClassVar[bool] = False
    """Whether `timed` gives a scalar, from which `bench` can run backward."""
    across_ranks: ClassVar[bool] = False
    """Whether dimension 0 of the inputs counts the ranks, each of which passes its own slice."""
    from_host: ClassVar[bool] = False
    """Whether the inputs stay on the CPU while a GPU does the work."""

    @classmethod
    def public_function(cls) -> Function:
        return getattr(vc, cls.variant_of or cls.name)

    def function(self) -> Function:
        """A function of the inputs and options that gives tensors. Override it if the public one is not."""
        return self.public_function()

    @property
    def is_defined(self) -> bool:
        """Whether the function takes this combination of options."""
        return True

    @property
    def least_classes(self) -> int:
        """The narrowest rows that these options allow."""
        return 1

    @property
    @abc.abstractmethod
    def input_dims(self) -> dict[str, Dims]:
        """The tensor parameters of the function, by name and in order, and how each is split."""

    @property
    @abc.abstractmethod
    def result_dims(self) -> Dims:
        """How each result is split."""

    @abc.abstractmethod
    def random_inputs(self, randn: Randn, shape: Shape) -> tuple[Tensor, ...]:
        """Ordinary inputs. `shape` is that of the logits, or of whatever takes their place."""

    @abc.abstractmethod
    def reference(self, inputs: Tensors) -> Results:
        """The results in plain, differentiable torch, from whole inputs."""

    def traffic(self, shape: Shape, itemsize: int, backward: bool) -> Traffic | None:
        """The bytes moved, with a gradient for the first input only. None if memory is not the limit."""
        return None

    @classmethod
    def examples(cls, ranks: int) -> Iterator[Case]:
        """What `vcollect verify` checks. Override it to add the inputs on which a formula could go wrong."""
        shape = (ranks if cls.across_ranks else 5, 3, 257)
        yield Case(cls(), "random", cls().random_inputs(seeded_randn(), shape))

    def gradient_sizes(self, exact: Exact) -> Tensors:
        """For each gradient that is a difference of larger terms, their size, which sets its error."""
        return {}

    def rows_summed(self, inputs: Tensors) -> float:
        """How many rows' rounding errors add up in a result, after any division."""
        return 1

    def result_dtypes(self, inputs: Tensors) -> Sequence[torch.dtype]:
        return [torch.float32]

    @property
    def options(self) -> dict[str, Any]:
        """The keywords that differ from the function's defaults."""
        return {name: value for name, value in self._changed().items() if not name.startswith("with_")}

    def split_options(self, sharding: vc.Sharding) -> dict[str, Any]:
        """The keywords that tell the function how its inputs are split."""
        return {"sharding": sharding}

    def bind(self, sharding: vc.Sharding | None = None) -> Function:
        """vcollect's function of this rank's inputs, with the options filled in."""
        function = functools.partial(self.function(), **self.options)
        if sharding is not None and self.across_ranks:
            return lambda *inputs: function(*(x.squeeze(0) for x in inputs), sharding.vocab)
        if sharding is not None:
            function = functools.partial(function, **self.split_options(sharding))
        if self._changed().keys() <= self.options.keys():
            return function  # with nothing around it, which `bench` would time too
        names = list(self.input_dims)  # optional inputs have to be passed by name
        return lambda *inputs: function(**dict(zip(names, inputs, strict=True)))

    def timed(self) -> Function:
        """What `vcollect bench` times."""
        return self.bind()

    def eager(self) -> Function:
        """The same as `timed` in torch. Override it where a user would write something faster than this."""
        return lambda *inputs: self.reference(
            self.named([x.float() if x.is_floating_point() else x for x in inputs])
        )

    def named(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(self.input_dims, inputs, strict=True))

    def exact(self, inputs: Sequence[Tensor], upstream_for: Callable[[Tensor], Tensor]) -> Exact:
        """Runs the reference in float64. `upstream_for` makes the upstream gradient of each result."""
        wide = self.named([x.detach().double() if x.is_floating_point() else x for x in inputs])
        leaves = {name: x.requires_grad_() for name, x in wide.items() if name not in self.constants}
        results = as_tuple(self.reference(wide))
        # Rounded, so that a result in 16 bits receives the same values.
        upstream = tuple(upstream_for(result).to(inputs[0].dtype).double() for result in results)
        gradients = gradients_of(results, list(leaves.values()), upstream)
        return Exact(
            {name: x.detach() for name, x in wide.items()},
            tuple(result.detach() for result in results),
            upstream,
            dict(zip(leaves, gradients, strict=True)),
            inputs[0].dtype,
        )

    def _changed(self) -> dict[str, Any]:
        values = {field: getattr(self, field.name) for field in dataclasses.fields(self)}
        return {field.name: value for field, value in values.items() if value != field.default}
