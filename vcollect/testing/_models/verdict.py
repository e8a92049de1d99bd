"""Decides whether the ranks' loss and gradients are those of the plain model."""

import copy
import dataclasses
from collections.abc import Sequence

import torch
from torch import Tensor

from vcollect.testing import _rounding
from vcollect.testing._comparison import Comparison, Tolerance, is_narrow, largest_finite
from vcollect.testing._models.shards import Shard
from vcollect.testing._models.step import Job, Step
from vcollect.testing._trial import is_float

# The plain model runs this many times with its last bits changed, to measure the noise of its rounding.
_NOISE_RUNS = 4

# An error up to this many times that noise is put down to rounding.
_NOISE_MARGIN = 4


@dataclasses.dataclass(frozen=True)
class Noise:
    """The most by which rounding alone changes the plain model's loss, and each of its gradients."""

    loss: float = 0.0
    gradients: dict[str, float] = dataclasses.field(default_factory=dict)

    @classmethod
    def measure(cls, job: Job, plain: Step, dtype: torch.dtype) -> "Noise":
        """Moves the parameters and inputs by up to one step of `dtype`."""
        generator, eps = torch.Generator().manual_seed(0), torch.finfo(dtype).eps

        def moved(x: Tensor) -> Tensor:
            return _rounding.moved(x, eps, generator).to(x.dtype).requires_grad_(x.requires_grad)

        steps = []
        for _ in range(_NOISE_RUNS):
            model = copy.deepcopy(job.model)
            for parameter in filter(is_float, model.parameters()):
                parameter.data = moved(parameter).detach()
            # Inputs of exact values, such as labels or a mask of zeros and ones, stay exact.
            inputs = [moved(x) if is_float(x) and x.frac().any() else x for x in job.inputs]
            steps.append(dataclasses.replace(job, model=model, inputs=inputs).run_plain())
        gradients = {
            name: largest_finite([gradient_of(step, name) - gradient_of(plain, name) for step in steps])
            for name in plain.parameters
        }
        if is_narrow(dtype):
            # The ranks may round where the plain model does not. A gradient that cancels to 0, as that of
            # attention's key bias does, then has an error in proportion to the other gradients.
            floor = eps * largest_gradient(plain) / _NOISE_MARGIN
            for name in gradients:
                if largest_finite([gradient_of(plain, name)]) < floor:
                    gradients[name] = max(gradients[name], floor)
        return cls(largest_finite([step.loss.double() - plain.loss.double() for step in steps]), gradients)


@dataclasses.dataclass(frozen=True)
class WrongGradient:
    shards: Sequence[Shard]  # of one parameter of the plain model, at most one on each rank
    fault: str
    found: Comparison  # of the shards alone

    @property
    def name(self) -> str:
        return self.shards[0].plain_name


@dataclasses.dataclass(frozen=True)
class Verdict:
    """The comparison of one run with the plain model, at one tolerance."""

    plain: Step
    steps: Sequence[Step]
    shards: Sequence[Shard]
    dtype: torch.dtype  # the coarsest that the models compute in
    rtol: float | None
    atol: float | None
    noise: Noise = Noise()

    def passes(self) -> bool:
        return not (self.loss_fault() or self.wrong_gradients())

    def losses(self) -> Comparison:
        whole = self.plain.loss.double()
        tolerance = self._tolerance(whole, False, self.noise.loss)
        return Comparison("the loss", [step.loss for step in self.steps], whole, None, tolerance)

    def loss_fault(self) -> str | None:
        """Each rank may have the whole loss, or one of which that is the mean or the sum over the ranks."""
        found = self.losses()
        losses = torch.stack([*found.parts]).double()
        if len(losses.unique()) == 1:
            return found.element_fault()
        if found.tolerance.accepts(losses.mean(), found.whole) or self.loss_is_a_sum():
            return None
        return (
            f"the ranks' losses are {', '.join(f'{x:.7g}' for x in losses.tolist())}: "
            f"their mean is {losses.mean():.7g}, expected {found.whole:.7g}"
        )

    def loss_is_a_sum(self) -> bool:
        found = self.losses()
        losses = torch.stack([*found.parts]).double()
        # Ranks that share their rows, as those of tensor parallelism do, count once.
        distinct = losses.unique()
        return len(distinct) > 1 and any(
            found.tolerance.accepts(x.sum(), found.whole) for x in (losses, distinct)
        )

    def wrong_gradients(self) -> list[WrongGradient]:
        groups: dict[tuple[str, str], list[Shard]] = {}
        for shard in self.shards:
            groups.setdefault((shard.plain_name, shard.own_name), []).append(shard)
        return [wrong for shards in groups.values() if (wrong := self._compare(shards))]

    def widest_margin(self) -> float:
        """The largest error in a gradient that noise would excuse, as a share of the largest gradient."""
        largest = largest_gradient(self.plain)
        return _NOISE_MARGIN * max(self.noise.gradients.values(), default=0.0) / largest if largest else 0.0

    def _compare(self, shards: Sequence[Shard]) -> WrongGradient | None:
        name = shards[0].plain_name
        whole = gradient_of(self.plain, name)
        tolerance = self._tolerance(whole, True, self.noise.gradients.get(name, 0.0))
        if self.plain.parameters[name].gradient is None:
            tolerance = dataclasses.replace(tolerance, atol=self.atol or 0.0)
        if all(tolerance.accepts(shard.gradient, shard.of(whole)) for shard in shards):
            return None
        # The report counts in the plain parameter. What a rank does not hold of that is filled in as right.
        parts = [whole] * len(self.steps)
        for shard in shards:
            parts[shard.rank] = shard.gradient.double()
            if shard.positions is not None:
                filled = whole.flatten().index_put((shard.positions,), parts[shard.rank])
                parts[shard.rank] = filled.view(whole.shape)
        title = f"the gradient of `{name}`"
        fault = Comparison(title, parts, whole, None, tolerance).element_fault() or f"{title} differs"
        if all(shard.positions is None for shard in shards):
            found = Comparison(title, [shard.gradient for shard in shards], whole, None, tolerance)
        else:
            expected = torch.cat([shard.of(whole).flatten() for shard in shards])
            found = Comparison(title, [shard.gradient.flatten() for shard in shards], expected, 0, tolerance)
        return WrongGradient(shards, fault, found)

    def _tolerance(self, whole: Tensor, gradient: bool, noise: float) -> Tolerance:
        tolerance = Tolerance.of(whole, [self.dtype], gradient, self.rtol, self.atol)
        margin = _NOISE_MARGIN * noise
        # The caller's rtol holds, but it gives no scale for a gradient that is nothing but noise.
        if self.atol is None and (self.rtol is None or largest_finite([whole]) <= margin):
            return dataclasses.replace(tolerance, atol=max(tolerance.atol, margin))
        return tolerance


def gradient_of(step: Step, name: str) -> Tensor:
    """In float64, with zeros for a parameter that is frozen or unused."""
    held = step.parameters[name]
    return (torch.zeros_like(held.value) if held.gradient is None else held.gradient).double()


def largest_gradient(step: Step) -> float:
    return largest_finite([held.gradient for held in step.parameters.values() if held.gradient is not None])
