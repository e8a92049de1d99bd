"""The operations as modules. A constructor takes a function's options, and `forward` takes its tensors."""

from ._class_losses import CrossEntropyLoss, JSDWithLogitsLoss, KLDivWithLogitsLoss, TokenLoss, TopKKLDivLoss
from ._reductions import KLDivLoss, LogSumExp

__all__ = [
    "CrossEntropyLoss",
    "JSDWithLogitsLoss",
    "KLDivLoss",
    "KLDivWithLogitsLoss",
    "LogSumExp",
    "TokenLoss",
    "TopKKLDivLoss",
]
