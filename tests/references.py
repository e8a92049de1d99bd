"""The catalog's formulas in plain torch, for whole float64 tensors. Each gives one result for each row."""

from vcollect._catalog.cross_entropy import cross_entropy, token_stats
from vcollect._catalog.divergences import jsd, kl
from vcollect._catalog.merge_states import merge_states

__all__ = ["cross_entropy", "jsd", "kl", "merge_states", "token_stats"]
