"""Runs the reference on one set of inputs, and the sharded function on splits of them."""

import contextlib
import copy
import dataclasses
import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from vcollect import virtual
from vcollect.testing import _arguments
from vcollect.testing._comparison import Comparison, Tolerance, slices_like
from vcollect.testing._splits import Split

__tracebackhide__ = True

_FLOAT64_NOTE = (
    "reference_fn gets the floating-point tensors among the inputs in float64. Convert what else it uses, "
    "as in `lambda x, module: module.double()(x)`, where an input `module` is its own copy"
)


@dataclasses.dataclass(frozen=True)
class Task:
    """What the caller asked for, apart from the inputs' values."""

    sharded_fn: Callable[..., Any]
    reference_fn: Callable[..., Any]
    out_dim: int | Sequence[int | None] | None
    atol: float | None
    grad_mode: bool
    dtypes: list[torch.dtype]  # of the floating-point inputs, as the caller gave them
    wanted: list[int]  # the inputs whose gradients are compared


class Outcome(NamedTuple):
    """What one call of either function gave."""

    results: list[Tensor]
    differentiable: list[bool]  # for each result
    gradients: list[Tensor]  # for each wanted input, or none if backward was not asked for
    overwritten: set[int]  # the inputs that it changed, other than those that it returned


class Trial:
    """One set of inputs, with the reference's outcome on them."""

    def __init__(self, task: Task, inputs: Sequence[Any]) -> None:
        self.task, self.inputs = task, inputs
        try:
            call = _Call("reference_fn", task.reference_fn, _in_float64(inputs), task.wanted)
        except RuntimeError as error:
            if re.search("double|float64|dtype", str(error), re.IGNORECASE):
                vars(error).setdefault("__notes__", []).append(_FLOAT64_NOTE)
            raise
        self._out_dims = _arguments.out_dims(task.out_dim, call.results)
        generator = torch.Generator().manual_seed(0)
        self._upstream = [_random_like(x, generator) if is_float(x) else None for x in call.results]
        self.reference = call.finish(self._upstream)
        self.reference_has_gradient = any(leaf.grad is not None for leaf in call.leaves)
        self.reference_changes = call.changed()

    def run(
        self,
        split: Split,
        earlier: Sequence[Outcome] | None = None,
        contexts: Mapping[int, AbstractContextManager[object]] | None = None,
    ) -> list[Outcome]:
        """Each rank's outcome. Backward runs only given an `earlier` run on the same split.

        A rank's slice of the upstream gradient depends on the shapes of all ranks' results, and a collective
        to exchange those would pair up with one that the code under test skipped.

        A rank that has an entry in `contexts` runs inside it, with its backward.
        """

        def program() -> Outcome:
            rank = dist.get_rank()
            shards = split.shards(self.inputs, rank)
            upstream = None if earlier is None else self._upstream_of(rank, earlier)
            context = (contexts or {}).get(rank, contextlib.nullcontext())
            with torch.set_grad_enabled(self.task.grad_mode), context:
                return _Call("sharded_fn", self.task.sharded_fn, shards, self.task.wanted).finish(upstream)

        return virtual.run(program, split.ranks)

    def values(self, outcomes: Sequence[Outcome], rtol: float | None) -> list[Comparison]:
        wholes = self.reference.results
        by_result = zip(*(outcome.results for outcome in outcomes), strict=True)
        return [
            self._compare("the result" if len(wholes) == 1 else f"result {i}", parts, whole, dim, False, rtol)
            for i, (parts, whole, dim) in enumerate(zip(by_result, wholes, self._out_dims, strict=True))
        ]

    def gradients(self, split: Split, outcomes: Sequence[Outcome], rtol: float | None) -> list[Comparison]:
        by_input = zip(*(outcome.gradients for outcome in outcomes), strict=True)
        return [
            self._compare(f"the gradient of input {i}", parts, whole, split.dims[i], True, rtol)
            for i, parts, whole in zip(self.task.wanted, by_input, self.reference.gradients, strict=True)
        ]

    def compare(self, split: Split, earlier: Sequence[Outcome], rtol: float | None) -> list[Comparison]:
        """The values and then the gradients of one more run."""
        outcomes = self.run(split, earlier)
        return self.values(outcomes, rtol) + self.gradients(split, outcomes, rtol)

    def alone(self, split: Split, result: int) -> list[Tensor] | None:
        """The reference's result on each rank's shards, which is what a rank gets with no collective."""
        # On the CPU, where a label beyond the shard raises. On a GPU it would end the CUDA context.
        inputs = [x.cpu() if isinstance(x, Tensor) else x for x in _in_float64(self.inputs)]
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                calls = [
                    _Call("reference_fn", self.task.reference_fn, split.shards(inputs, rank), [])
                    for rank in range(split.ranks)
                ]
            return [call.results[result].detach().cpu() for call in calls]
        except Exception:  # nothing says that the reference works on a shard
            return None

    def _upstream_of(self, rank: int, earlier: Sequence[Outcome]) -> list[Tensor | None]:
        return [
            None if whole is None else slices_like(whole, [each.results[i] for each in earlier], dim)[rank]
            for i, (whole, dim) in enumerate(zip(self._upstream, self._out_dims, strict=True))
        ]

    def _compare(
        self,
        name: str,
        parts: Sequence[Tensor],
        whole: Tensor,
        dim: int | None,
        gradient: bool,
        rtol: float | None,
    ) -> Comparison:
        whole, parts = (whole.double() if is_float(whole) else whole).cpu(), [part.cpu() for part in parts]
        dtypes = [*self.task.dtypes, *(part.dtype for part in parts)]
        return Comparison(
            name, parts, whole, dim, Tolerance.of(whole, dtypes, gradient, rtol, self.task.atol)
        )


class _Call:
    """One call of a function, on its own copies of the inputs."""

    def __init__(self, name: str, fn: Callable[..., Any], inputs: Sequence[Any], wanted: list[int]) -> None:
        self._originals, self._arguments = own_copies(inputs, wanted)
        self.leaves: list[Tensor] = [self._originals[i] for i in wanted]
        self.results = _arguments.results(name, fn(*self._arguments))

    def finish(self, upstream: Sequence[Tensor | None] | None) -> Outcome:
        """Runs backward, unless `upstream` is None."""
        values = [x.detach().clone() for x in self.results]  # backward may reuse their memory
        gradients = [] if upstream is None else self._backward(upstream)
        overwritten = {i for i in self.changed() if not self._returned(self._arguments[i])}
        return Outcome(values, [x.requires_grad for x in self.results], gradients, overwritten)

    def changed(self) -> set[int]:
        """The tensors among the inputs that no longer have their values."""
        return {
            i
            for i, (old, new) in enumerate(zip(self._originals, self._arguments, strict=True))
            if isinstance(old, Tensor) and not _same(old.detach(), new.detach())
        }

    def _returned(self, argument: Tensor) -> bool:
        return any(x.untyped_storage() is argument.untyped_storage() for x in self.results)

    def _backward(self, upstream: Sequence[Tensor | None]) -> list[Tensor]:
        # Copies, since a backward may all-reduce its upstream gradient in place.
        pairs = [
            (x, u.to(x, copy=True))
            for x, u in zip(self.results, upstream, strict=True)
            if u is not None and x.requires_grad
        ]
        if pairs and self.leaves:
            # Reentrant checkpoints refuse `torch.autograd.grad`, and `inputs=` too.
            torch.autograd.backward([x for x, _ in pairs], [u for _, u in pairs])
        return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in self.leaves]


def own_copies(inputs: Sequence[Any], wanted: Sequence[int]) -> tuple[list[Any], list[Any]]:
    """The inputs as leaves, with a gradient if `wanted`, and copies of those that a call may change."""
    memo: dict[int, Any] = {}  # one for all, so that inputs which point at each other still do
    leaves = [
        x.detach().requires_grad_(i in wanted) if isinstance(x, Tensor) else _deep_copy(i, x, memo)
        for i, x in enumerate(inputs)
    ]
    return leaves, [
        x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in leaves
    ]


def is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _same(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and (a.equal(b) or bool(((a == b) | (a.isnan() & b.isnan())).all()))


def _deep_copy(index: int, x: object, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(x, memo)
    except Exception as error:
        raise TypeError(
            f"input {index} is {type(x).__name__}, which cannot be deep-copied for each rank; "
            f"to share it, reach it through a closure. The cause: {error}"
        ) from error


def _random_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """Of either sign, never near 0, and exact in every dtype from bfloat16 up."""
    steps = torch.randint(-64, 64, x.shape, generator=generator, device="cpu")
    return (steps + torch.where(steps < 0, -32, 32)).float() / 64


def _in_float64(inputs: Sequence[Any]) -> list[Any]:
    return [x.detach().double() if is_float(x) else x for x in inputs]
