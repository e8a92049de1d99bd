"""Tells rounding errors from wrong code, by running the code again.

Rounding errors change completely when the inputs change a little. The error of a wrong formula hardly moves.
Nor is an error wrong code if rounding the inputs to fp32 would change the exact answer by as much.
"""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from vcollect.testing._comparison import Comparison, is_narrow, largest_finite
from vcollect.testing._splits import Split
from vcollect.testing._trial import Outcome, Trial, is_float

# One factor for all elements keeps ties, zeros and infinities. These are far enough from 1 to change TF32's
# roundings too.
_FACTORS = (0.99971, 0.99931, 0.99873, 0.99789)


def widened(inputs: Sequence[Any]) -> list[Any]:
    """The same values, with fp32 in place of narrower types, in modules too."""
    memo: dict[int, Any] = {}
    wide = [x.detach() if isinstance(x, Tensor) else copy.deepcopy(x, memo) for x in inputs]
    for x in wide:
        if isinstance(x, torch.nn.Module) and any(is_narrow(p.dtype) for p in x.parameters()):
            x.float()
    return [x.float() if isinstance(x, Tensor) and is_narrow(x.dtype) else x for x in wide]


def noise(trial: Trial, split: Split, earlier: Sequence[Outcome], found: Sequence[Comparison]) -> list[float]:
    """For each comparison, the most by which an element's error changes when the inputs shrink a little.

    That misses a rounding which repeats itself, as that of log(2) beside a large offset. So the reference's
    sensitivity to its inputs is the least that this returns.
    """
    largest = _sensitivity(trial, found)
    for factor in _FACTORS:
        inputs = [x.detach() * factor if is_float(x) else x for x in trial.inputs]
        again = Trial(trial.task, inputs).compare(split, earlier, None)
        for i, (old, new) in enumerate(zip(found, again, strict=False)):
            for before, after in zip(old.errors(), new.errors(), strict=True):
                largest[i] = max(largest[i], largest_finite([after - before]))
    return largest


def _sensitivity(trial: Trial, found: Sequence[Comparison]) -> list[float]:
    """The most by which the reference changes when each input moves by up to one step of fp32."""
    generator = torch.Generator().manual_seed(0)
    eps = torch.finfo(torch.float32).eps
    again = Trial(
        trial.task, [moved(x, eps, generator) if is_float(x) else x for x in trial.inputs]
    ).reference
    return [
        largest_finite([new.cpu().double() - old.whole.double()])
        for old, new in zip(found, [*again.results, *again.gradients], strict=False)
    ]


def moved(x: Tensor, eps: float, generator: torch.Generator) -> Tensor:
    """`x` in float64, with each element changed at random by up to `eps` of its size."""
    steps = torch.rand(x.shape, generator=generator, dtype=torch.float64, device="cpu") * 2 - 1
    return x.detach().double() * (1 + eps * steps.to(x.device))


def rounds_to_16_bits(trial: Trial, split: Split, earlier: Sequence[Outcome]) -> bool:
    """Whether either function makes a tensor narrower than fp32 from these inputs, as a cast does."""
    watcher = NarrowWatcher()
    with watcher:
        Trial(trial.task, trial.inputs)  # runs the reference
    # One rank at a time. A mode saves and restores flags of the whole process, so modes that overlap on
    # several ranks would leave those set, and torch.compile would then skip every function.
    for rank in range(split.ranks):
        if not watcher.found:
            trial.run(split, earlier, {rank: watcher})
    return bool(watcher.found)


class NarrowWatcher(TorchDispatchMode):
    """Collects the dtypes narrower than fp32 of the tensors that are made inside it."""

    found: frozenset[torch.dtype] = frozenset()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if not func.is_view:
            tensors = [x for x in _pytree.tree_leaves(result) if isinstance(x, Tensor)]
            self.found |= {x.dtype for x in tensors if is_narrow(x.dtype)}
        return result
