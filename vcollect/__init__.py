"""Reductions and losses over tensors split across ranks, with the value and gradient of one device.

The public API is what `__all__` names, here and in the modules that it names.
"""

from vcollect import compat, nn, testing, virtual
from vcollect._ops.cross_entropy import cross_entropy
from vcollect._ops.divergences import jsd_with_logits, kl_div_with_logits
from vcollect._ops.kl_div import kl_div
from vcollect._ops.kl_div_from_host import kl_div_from_host
from vcollect._ops.linear.logits import LinearLogits
from vcollect._ops.linear_losses import linear_cross_entropy, linear_kl_div
from vcollect._ops.log_softmax import log_softmax
from vcollect._ops.logit_stats import LogitStats, TokenStats, logit_stats, token_loss, token_stats
from vcollect._ops.logsumexp import all_logsumexp, logsumexp
from vcollect._ops.merge_states import all_merge_states, merge_states
from vcollect._ops.slices import replicate, shard, unshard
from vcollect._ops.topk import topk
from vcollect._ops.topk_kl_div import topk_kl_div
from vcollect._ranks.checks import checked
from vcollect._ranks.sharding import Sharding, shard_range
from vcollect._warnings import (
    FallbackWarning,
    GradientWarning,
    ShardingWarning,
    ToleranceWarning,
    VcollectWarning,
    VirtualRankWarning,
)

__version__ = "0.1.0"

__all__ = [
    "FallbackWarning",
    "GradientWarning",
    "LinearLogits",
    "LogitStats",
    "Sharding",
    "ShardingWarning",
    "TokenStats",
    "ToleranceWarning",
    "VcollectWarning",
    "VirtualRankWarning",
    "all_logsumexp",
    "all_merge_states",
    "checked",
    "compat",
    "cross_entropy",
    "jsd_with_logits",
    "kl_div",
    "kl_div_from_host",
    "kl_div_with_logits",
    "linear_cross_entropy",
    "linear_kl_div",
    "log_softmax",
    "logit_stats",
    "logsumexp",
    "merge_states",
    "nn",
    "replicate",
    "shard",
    "shard_range",
    "testing",
    "token_loss",
    "token_stats",
    "topk",
    "topk_kl_div",
    "unshard",
    "virtual",
]
