"""What the losses over rows of dense logits share.

A `Loss` says what to compute. `plan` checks a call and plans its passes, `forward` runs them, `picks` adds K
ids for each row, `faults` explains bad data, and `function` joins forward and backward for autograd. A
`Formula` is a loss in torch over what the passes give.
"""

from vcollect._ops.losses.formula import Formula
from vcollect._ops.losses.loss import Loss
from vcollect._ops.losses.plan import REDUCTIONS
from vcollect._ops.losses.row_arguments import Denominator

__all__ = ["REDUCTIONS", "Denominator", "Formula", "Loss"]
