"""One description of each operation, for `vcollect verify`, `vcollect bench` and the tests.

To add an operation, subclass `Operation` in the file of its family and list the class here.
"""

from vcollect._catalog.cross_entropy import CrossEntropy, TokenStats
from vcollect._catalog.divergences import JSDWithLogits, KLDivWithLogits
from vcollect._catalog.kl_div import KLDiv, KLDivFromHost
from vcollect._catalog.linear import LinearCrossEntropy, LinearKLDiv
from vcollect._catalog.logsumexp import AllLogSumExp, LogSoftmax, LogSumExp
from vcollect._catalog.merge_states import AllMergeStates, MergeStates
from vcollect._catalog.operation import Operation

OPERATIONS: tuple[type[Operation], ...] = (
    KLDiv,
    KLDivFromHost,
    LogSumExp,
    AllLogSumExp,
    LogSoftmax,
    KLDivWithLogits,
    JSDWithLogits,
    CrossEntropy,
    TokenStats,
    LinearCrossEntropy,
    LinearKLDiv,
    MergeStates,
    AllMergeStates,
)
