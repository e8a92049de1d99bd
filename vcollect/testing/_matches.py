"""`assert_matches_single_device`: runs the reference once, and the sharded function on every split."""

import copy
import functools
import re
from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from vcollect import virtual
from vcollect.testing import _arguments, _causes
from vcollect.testing._comparison import Comparison, Tolerance, slices_like
from vcollect.testing._splits import Split, splits

T = TypeVar("T")

__tracebackhide__ = True  # pytest then shows a failure at the caller's line

_FLOAT64_NOTE = (
    "reference_fn gets the floating-point tensors among the inputs in float64. Convert what else it uses, "
    "as in `lambda x, module: module.double()(x)`, where an input `module` is its own copy"
)


def assert_matches_single_device(
    sharded_fn: Callable[..., Any],
    reference_fn: Callable[..., Any],
    inputs: Sequence[Any],
    *,
    dims: Sequence[int | None],
    out_dim: int | Sequence[int | None] | None = None,
    world_sizes: Sequence[int] = (1, 2, 3, 4),
    rtol: float | None = None,
    atol: float | None = None,
) -> None:
    """Check that ``sharded_fn(*shards)`` on virtual ranks has the values and gradients of one device.

    The inputs are split evenly (as by `shard_range`), unevenly, and with an empty shard. Gradients are
    taken under a random upstream gradient, for the inputs that require one or, if none does, for every
    floating-point input. Under ``torch.no_grad()`` only values are compared.

    Args:
        sharded_fn: The program of one rank. It gets its own copies of the shards, in their dtypes, and
            returns a tensor or a tuple of tensors. To learn where its shard starts, it can take
            ``torch.arange(size)`` as one more split input.
        reference_fn: The same computation on the whole inputs. Floating-point ones arrive in float64.
        inputs: The whole inputs, which are not modified. Each call gets a deep copy of the non-tensors.
        dims: For each input, the dimension to split, or None if every rank gets all of it. Every rank
            has to end up with the whole gradient of such an input.
        out_dim: The dimension along which the result stays split, or None if every rank has all of it.
            For a tuple of results, one for all or one for each.
        world_sizes: The numbers of ranks to try.
        rtol: By default it suits the narrowest dtype among the inputs and the result.
        atol: By default ``rtol`` times the largest element of the reference. Pass it for a sum that
            cancels, whose error is in proportion to its terms.

    Raises:
        AssertionError: With the split, the rank, the worst element and, if one fits, the likely cause.

    Example:
        >>> assert_matches_single_device(
        ...     lambda x: vc.logsumexp(x, 1, group=dist.group.WORLD),
        ...     lambda x: x.logsumexp(1),
        ...     [torch.randn(4, 12)],
        ...     dims=[1],
        ... )
    """
    dims = _arguments.check(sharded_fn, reference_fn, inputs, dims, world_sizes, rtol, atol)
    check = _Check(sharded_fn, reference_fn, inputs, out_dim, rtol, atol)
    for ranks in world_sizes:
        for split in splits(inputs, dims, ranks):
            # Two runs: a rank's slice of the upstream gradient depends on the shapes of all ranks' results,
            # and a collective to exchange those would pair up with one that the code under test skipped.
            results = check.values(split)
            if check.gradients_needed:
                check.gradients(split, results)


class _Check:
    """The reference's values and gradients, and the comparison of one split with them."""

    def __init__(
        self,
        sharded_fn: Callable[..., Any],
        reference_fn: Callable[..., Any],
        inputs: Sequence[Any],
        out_dim: int | Sequence[int | None] | None,
        rtol: float | None,
        atol: float | None,
    ) -> None:
        self._sharded_fn, self._reference_fn, self._inputs = sharded_fn, reference_fn, inputs
        self._rtol, self._atol, self._grad_mode = rtol, atol, torch.is_grad_enabled()
        floats = [i for i, x in enumerate(inputs) if _is_float(x)]
        self._dtypes = [inputs[i].dtype for i in floats]
        self._wanted = ([i for i in floats if inputs[i].requires_grad] or floats) if self._grad_mode else []

        try:
            results, leaves = _call("reference_fn", reference_fn, _in_float64(inputs), self._wanted)
        except RuntimeError as error:
            if re.search("double|float64|dtype", str(error), re.IGNORECASE):
                vars(error).setdefault("__notes__", []).append(_FLOAT64_NOTE)
            raise
        self._out_dims = _arguments.out_dims(out_dim, results)
        self._values = [x.detach().double() if _is_float(x) else x for x in results]
        generator = torch.Generator().manual_seed(0)
        self._upstream = [_random_like(x, generator) if x.requires_grad else None for x in results]
        self.gradients_needed = bool(leaves) and any(x.requires_grad for x in results)
        self._gradients = _backward(results, self._upstream, leaves)

    def values(self, split: Split) -> list[Sequence[Tensor]]:
        """Returns every rank's part of each result."""
        by_rank = self._run(split, lambda results, _: [x.detach() for x in results])
        for rank, own in enumerate(by_rank):
            if len(own) != len(self._values):
                _fail(split, f"rank {rank} has {len(own)} results, and the reference {len(self._values)}")
        results: list[Sequence[Tensor]] = list(zip(*by_rank, strict=True))
        for i, parts in enumerate(results):
            name = "the result" if len(results) == 1 else f"result {i}"
            found = self._compare(name, parts, self._values[i], self._out_dims[i], gradient=False)
            if fault := found.shape_fault():
                _fail(split, fault)
            if fault := found.element_fault():
                _fail(split, fault, _causes.of_value(found, split, functools.partial(self._alone, split, i)))
        return results

    def gradients(self, split: Split, results: list[Sequence[Tensor]]) -> None:
        upstream = [
            [None] * split.ranks if whole is None else slices_like(whole, parts, dim)
            for whole, parts, dim in zip(self._upstream, results, self._out_dims, strict=True)
        ]
        by_rank = self._run(
            split, lambda own, leaves: _backward(own, [each[dist.get_rank()] for each in upstream], leaves)
        )
        for i, whole, parts in zip(self._wanted, self._gradients, zip(*by_rank, strict=True), strict=True):
            found = self._compare(f"the gradient of input {i}", parts, whole, split.dims[i], gradient=True)
            if fault := found.element_fault():
                _fail(split, fault, _causes.of_gradient(found, split))

    def _run(self, split: Split, finish: Callable[[list[Tensor], list[Tensor]], T]) -> list[T]:
        def program() -> T:
            shards = split.shards(self._inputs, dist.get_rank())
            with torch.set_grad_enabled(self._grad_mode):
                return finish(*_call("sharded_fn", self._sharded_fn, shards, self._wanted))

        try:
            return virtual.run(program, split.ranks)
        except Exception as error:
            _fail(split, f"{type(error).__name__}: {error}", _causes.of_error(error, split), error)

    def _compare(
        self, name: str, parts: Sequence[Tensor], whole: Tensor, dim: int | None, *, gradient: bool
    ) -> Comparison:
        whole, parts = whole.cpu(), [part.cpu() for part in parts]
        dtypes = [*self._dtypes, *(part.dtype for part in parts)]
        return Comparison(
            name, parts, whole, dim, Tolerance.of(whole, dtypes, gradient, self._rtol, self._atol)
        )

    def _alone(self, split: Split, result: int) -> list[Tensor] | None:
        # On the CPU, where a label beyond the shard raises. On a GPU it would end the CUDA context.
        inputs = [x.cpu() if isinstance(x, Tensor) else x for x in _in_float64(self._inputs)]
        try:
            shards = [split.shards(inputs, rank) for rank in range(split.ranks)]
            return [_call("reference_fn", self._reference_fn, own, [])[0][result].cpu() for own in shards]
        except Exception:  # nothing says that the reference works on a shard
            return None


def _call(
    name: str, fn: Callable[..., Any], inputs: Sequence[Any], wanted: list[int]
) -> tuple[list[Tensor], list[Tensor]]:
    """The results of `fn` on copies of the inputs, which it may overwrite, and the leaves behind those."""
    memo: dict[int, Any] = {}  # one for all, so that inputs which point at each other still do
    own = [
        x.detach().requires_grad_(i in wanted) if isinstance(x, Tensor) else _deep_copy(i, x, memo)
        for i, x in enumerate(inputs)
    ]
    result = fn(
        *(x.clone(memory_format=torch.contiguous_format) if isinstance(x, Tensor) else x for x in own)
    )
    return _arguments.results(name, result), [own[i] for i in wanted]


def _deep_copy(index: int, x: object, memo: dict[int, Any]) -> Any:
    try:
        return copy.deepcopy(x, memo)
    except Exception as error:
        raise TypeError(
            f"input {index} is {type(x).__name__}, which cannot be deep-copied for each rank; "
            f"to share it, reach it through a closure. The cause: {error}"
        ) from error


def _backward(results: list[Tensor], upstream: Sequence[Tensor | None], leaves: list[Tensor]) -> list[Tensor]:
    pairs = [
        (x, u.to(x)) for x, u in zip(results, upstream, strict=True) if u is not None and x.requires_grad
    ]
    if pairs and leaves:
        # Reentrant checkpoints refuse `torch.autograd.grad`, and `inputs=` too.
        torch.autograd.backward([x for x, _ in pairs], [u for _, u in pairs])
    return [torch.zeros_like(leaf) if leaf.grad is None else leaf.grad.to_dense() for leaf in leaves]


def _random_like(x: Tensor, generator: torch.Generator) -> Tensor:
    """Of either sign, never near 0, and exact in every dtype from bfloat16 up."""
    steps = torch.randint(-64, 64, x.shape, generator=generator, device="cpu")
    return (steps + torch.where(steps < 0, -32, 32)) / 64


def _in_float64(inputs: Sequence[Any]) -> list[Any]:
    return [x.detach().double() if _is_float(x) else x for x in inputs]


def _is_float(x: object) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point()


def _fail(split: Split, fault: str, cause: str | None = None, error: Exception | None = None) -> NoReturn:
    raise AssertionError(f"{split}: {fault}" + (f"\n  likely cause: {cause}" if cause else "")) from error
