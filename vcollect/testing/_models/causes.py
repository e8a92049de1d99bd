"""Guesses which of the usual bugs of a parallel model is behind a difference."""

import torch
from torch import Tensor, nn

from vcollect.testing import _causes
from vcollect.testing._comparison import Comparison
from vcollect.testing._models.layouts import Match, group_sizes, match
from vcollect.testing._models.names import owner_of
from vcollect.testing._models.search import Difference
from vcollect.testing._models.verdict import Verdict, WrongGradient
from vcollect.testing._splits import Split

_MEAN_OF_MEANS = (
    "a mean of means: each rank averages over its own rows, but the ranks count different numbers of them. "
    "Divide by the count of all ranks"
)
_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d)


def of_loss(verdict: Verdict, split: Split) -> str | None:
    """For a loss that differs although no module does."""
    found = verdict.losses()
    if not all(loss.isfinite() for loss in found.parts):
        return _causes.of_not_finite(found, split)
    if cause := _of_factor(found, split, "loss", "a sum where a mean belongs", "it is divided too often"):
        return cause
    losses = [loss.item() for loss in found.parts]
    if min(losses) < found.whole < max(losses):
        return _MEAN_OF_MEANS
    return "the loss needs what other ranks hold, such as their classes or their rows, and does not get it"


def of_forward(
    found: Difference, model: nn.Module, verdict: Verdict, split: Split, rtol: float
) -> str | None:
    if not found.leaves_module:
        return _of_any_tensor(found, split, rtol)
    name = found.event.call.module
    module = model.get_submodule(name)
    if isinstance(module, _BATCH_NORMS) and (module.training or module.running_mean is None):
        return (
            "batch norm takes its statistics from each rank's own rows. Use SyncBatchNorm, or a norm that "
            "does not mix rows, such as GroupNorm or LayerNorm"
        )
    if cause := _of_bias(found, getattr(module, "bias", None), split, rtol):
        return cause
    for shard in verdict.shards:
        if owner_of(shard.plain_name) == name and not shard.same_value:
            return f"parallelize changes the values of `{shard.plain_name}` on rank {shard.rank}"
    if split.sizes and any(event.has_dtensor_parameters for event in found.on_ranks):
        return (
            "dims gives each rank other inputs, but the ranks of tensor parallelism need the same ones. Pass "
            "None in dims and, on a 2-D mesh, let loss_fn take the rows of its data-parallel rank"
        )
    if split.sizes and found.whole.ndim == 0:
        return _MEAN_OF_MEANS
    if cause := _of_any_tensor(found, split, rtol):
        return cause
    if split.sizes:
        return "the module mixes elements along the dimension that is split, but sees only its rank's shard"
    return "a collective is missing, or a rank has the wrong shard of a weight or of the input"


def of_backward(found: Difference, split: Split, rtol: float) -> str:
    if found.match is Match.PARTIAL:
        return (
            "each rank has only its own part of this gradient. An input that all ranks share, as that of a "
            "column-parallel layer, needs an all-reduce in backward: pass it through vc.replicate"
        )
    return (
        _of_any_tensor(found, split, rtol) or "the values match, so look at the backward of its collectives"
    )


def of_gradient(wrong: WrongGradient, model: nn.Module, verdict: Verdict, split: Split) -> str | None:
    """For a parameter's gradient that differs although the gradients of the activations before it do not."""
    found, parameter = wrong.found, model.get_parameter(wrong.name)
    if verdict.plain.parameters[wrong.name].gradient is None:
        state = "unused" if parameter.requires_grad else "frozen"
        return f"the parameter is {state} in the plain model, but the parallel one trains it"
    names = [name for name, x in model.named_parameters(remove_duplicate=False) if x is parameter]
    copies = [
        each for each in verdict.shards if (each.plain_name, each.rank) == (wrong.name, wrong.shards[0].rank)
    ]
    if len(names) > 1 and len(copies) > 1:
        return f"parallelize unties `{names[0]}` and `{names[1]}`. Tie them again, or add up their gradients"
    if not any(part.any() for part in found.parts):
        return _causes.CUT_GRAPH
    if cause := _causes.of_not_finite(found, split):
        return cause
    if found.dim is None and len(distinct := torch.stack([*found.parts]).double().unique(dim=0)) > 1:
        if found.tolerance.accepts(distinct.sum(0), found.whole):
            return (
                "the gradient is not summed over the ranks. Each has only the part from its own tokens, as a "
                "norm's weight does under sequence parallelism: all-reduce it"
            )
        if found.tolerance.accepts(distinct.mean(0), found.whole):
            return "the gradient is not averaged over the ranks: DDP or FSDP is missing, or does not sync"
    too_small = "a gradient is averaged that should be summed"
    if verdict.loss_is_a_sum():
        too_small = (
            "the ranks' losses add up to the whole, while DDP and FSDP average: multiply each by their number"
        )
    elif split.sizes:
        too_small += ", as when a loss over all ranks' rows lacks grad_sync='mean'"
    return _of_factor(found, split, "gradient", "it is summed where it should not be", too_small)


def _of_factor(found: Comparison, split: Split, what: str, too_large: str, too_small: str) -> str | None:
    for size in group_sizes(split.ranks):
        if _causes.is_scaled(found, size):
            return f"the {what} is {size}× the plain model's. Perhaps {too_large}"
        if _causes.is_scaled(found, 1 / size):
            return f"the {what} is 1/{size} of the plain model's. Perhaps {too_small}"
    return None


def _of_bias(found: Difference, bias: object, split: Split, rtol: float) -> str | None:
    if not isinstance(bias, Tensor) or bias.shape != found.whole.shape[-1:] or found.match is not Match.WRONG:
        return None
    for size in group_sizes(split.ranks):
        result = match(found.parts, found.whole + (size - 1) * bias.detach().cpu().double(), rtol)
        if result in (Match.SAME, Match.PARTIAL):
            return (
                f"the bias is added on every rank, so the sum over the ranks has it {size} times. A "
                "row-parallel layer needs an all-reduce, and adds its bias after that"
            )
    return None


def _of_any_tensor(found: Difference, split: Split, rtol: float) -> str | None:
    if found.match is Match.PARTIAL:
        return "each rank has a partial sum, as after a row-parallel layer, and the all-reduce is missing"
    for size in group_sizes(split.ranks):
        if match(found.parts, found.whole * size, rtol) is Match.SAME:
            return f"it is {size}× the plain model's: the ranks sum what is already the same on all of them"
        if match(found.parts, found.whole / size, rtol) is Match.SAME:
            return f"it is 1/{size} of the plain model's: the ranks average what they should sum"
    return None
