"""The list of passes. A pass is one trip over its inputs: a reduction, or a map.

The reduction `name` and the maps `name.*` are structs in kernels/passes/name.h. Each has a twin in plain
torch, in plain/name.py. Every compiled kernel asserts that what this list says of its pass is true.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch

TYPE_NAMES = {torch.float32: "f32", torch.bfloat16: "bf16", torch.float16: "f16"}
"""The dtypes of the native kernels, and what C++ calls them."""

MASKED = -1e4
"""A logit or log-probability at or below this stands for a probability of exactly 0."""

Tensors = tuple[torch.Tensor, ...]
Params = Mapping[str, Any]
"""Numbers and tensors, by the names in a pass's struct of parameters. A pass takes those that it declares."""


class Pass(NamedTuple):
    """What Python has to know about a pass."""

    struct: str
    inputs: str
    """The type of each input: "f32", "uniform", or a capital letter, which is a parameter of the template."""
    outputs: str = ""
    """The same for the outputs of a map."""
    state_fields: int = 0
    saved_fields: int = 0
    """Floats that a loss saves of each row. It is 0 for any other pass."""
    values: int = 1
    """Results that a finished state gives."""
    columns: bool = False
    """Whether it can run along a leading dimension in place."""
    tiles: bool = True
    """Whether it has kernels for many narrow rows."""
    params: str = ""
    """The struct of its parameters, if that is not `struct` followed by "Params"."""


_WEIGHTED = "X uniform uniform uniform"

PASSES = {
    "logsumexp": Pass("LogSumExp", "X", state_fields=2, columns=True),
    "logsumexp.gradient": Pass("LogSumExpGradient", "X", "X", columns=True),
    "log_softmax.forward": Pass("LogSoftmax", "X", "Y", columns=True),
    "log_softmax.gradient": Pass("LogSoftmaxGradient", "X Y", "X", columns=True),
    "weighted_sum": Pass(
        "WeightedSum", _WEIGHTED, state_fields=1, columns=True, tiles=False, params="WeightedParams"
    ),
    "weighted_sum.terms": Pass(
        "WeightedTerms", _WEIGHTED, "X", columns=True, tiles=False, params="WeightedParams"
    ),
    "centred_dot": Pass("CentredDot", "X X f32", state_fields=1),
    "scale.forward": Pass("Scale", "X", "Y", tiles=False),
    "kl_div": Pass("KlSum", "X T", state_fields=1, tiles=False),
    "kl_div.gradient": Pass("KlSumGradient", "X T", "X T", tiles=False),
    "kl_div.terms": Pass("KlTerms", "X T", "f32", tiles=False),
    "kl_div.terms_gradient": Pass("KlTermsGradient", "X T f32", "X T", tiles=False),
    "kl_logits": Pass("KlLogits", "P Q", state_fields=7, saved_fields=6),
    "kl_logits.gradient": Pass("KlLogitsGradient", "P Q", "P Q"),
    "jsd": Pass("Jsd", "P Q", state_fields=3, saved_fields=3),
    "jsd.gradient": Pass("JsdGradient", "P Q", "P Q"),
    "cross_entropy": Pass("CrossEntropy", "X", state_fields=7, saved_fields=2),
    "cross_entropy.gradient": Pass("CrossEntropyGradient", "X", "X"),
    "logit_stats": Pass("LogitStats", "X", state_fields=8, saved_fields=4, values=4),
    "logit_stats.gradient": Pass("LogitStatsGradient", "X", "X"),
    "teacher_stats": Pass("TeacherStats", "Q P", state_fields=15, saved_fields=10, values=5, tiles=False),
    "teacher_stats.gradient": Pass("TeacherStatsGradient", "Q P", "Q P", tiles=False),
    "picks.log_probs": Pass("PickedLogProbs", "f32 f32", "f32", tiles=False),
    "picks.gradient": Pass("PickedGradient", "f32 f32", "f32", tiles=False),
}

TRANSFORMS = {"softcap": "Softcap"}
"""The structs of kernels/transforms.h, which a loss and its gradient apply to logits as they load them."""


def saved_fields(name: str) -> int:
    return PASSES[name].saved_fields


def is_gradient(name: str) -> bool:
    """Whether a transform's derivative multiplies the outputs of this map."""
    return name.endswith(".gradient")


def state_dtype(*dtypes: torch.dtype) -> torch.dtype:
    """The dtype in which inputs of these dtypes accumulate."""
    return torch.float64 if torch.float64 in dtypes else torch.float32
