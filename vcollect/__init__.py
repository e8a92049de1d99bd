"""Reductions and losses over tensors split across ranks, with the value and gradient of one device.

The public API is what `__all__` names, here and in the modules that it names.
"""

from vcollect import nn, virtual
from vcollect._ops.kl_div import kl_div
from vcollect._ops.kl_div_from_host import kl_div_from_host
from vcollect._ops.logsumexp import all_logsumexp, logsumexp
from vcollect._ops.slices import replicate, shard, unshard
from vcollect._ranks.checks import checked
from vcollect._ranks.sharding import Sharding, shard_range

__version__ = "0.1.0"

__all__ = [
    "Sharding",
    "all_logsumexp",
    "checked",
    "kl_div",
    "kl_div_from_host",
    "logsumexp",
    "nn",
    "replicate",
    "shard",
    "shard_range",
    "unshard",
    "virtual",
]
