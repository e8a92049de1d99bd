"""One description of each operation, for `vcollect verify`, `vcollect bench` and the tests.

To add an operation, subclass `Operation` in the file of its family and list the class here.
"""

from vcollect._catalog.cross_entropy import CrossEntropy, TokenStats
from vcollect._catalog.divergences import JSDWithLogits, KLDivWithLogits
from vcollect._catalog.kl_div import KLDiv, KLDivFromHost
from vcollect._catalog.linear import LinearCrossEntropy, LinearKLDiv
from vcollect._catalog.logit_stats import LogitStats
from vcollect._catalog.logsumexp import AllLogSumExp, LogSoftmax, LogSumExp
from vcollect._catalog.merge_states import AllMergeStates, MergeStates
from vcollect._catalog.operation import Operation
from vcollect._catalog.token_loss import LinearTokenLoss, TokenLoss
from vcollect._catalog.topk import TopK
from vcollect._catalog.topk_kl_div import TopKKLDiv
from vcollect._catalog.weighted_cross_entropy import WeightedCrossEntropy

OPERATIONS: tuple[type[Operation], ...] = (
    KLDiv,
    KLDivFromHost,
    LogSumExp,
    AllLogSumExp,
    LogSoftmax,
    KLDivWithLogits,
    JSDWithLogits,
    CrossEntropy,
    WeightedCrossEntropy,
    TokenStats,
    LogitStats,
    TokenLoss,
    TopK,
    TopKKLDiv,
    LinearCrossEntropy,
    LinearKLDiv,
    LinearTokenLoss,
    MergeStates,
    AllMergeStates,
)
