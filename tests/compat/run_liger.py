"""Runs Liger's KL in Triton's interpreter beside the manual's recipe, for test_real_liger.py."""

import itertools
import sys
import warnings
from pathlib import Path

import torch
from liger_kernel.ops.kl_div import LigerKLDivLossFunction
from liger_kernel.transformers.kl_div import LigerKLDIVLoss
from manual import code_of

import vcollect as vc

torch.manual_seed(0)
LOG_PROBS, LOG_TARGET = torch.randn(2, 4, 11).log_softmax(-1)
TARGET = LOG_TARGET.exp() * (LOG_TARGET > -3)  # with some zeros


def call(loss, target=TARGET, dtype=torch.float32):
    leaves = [x.to(dtype, copy=True).requires_grad_() for x in (LOG_PROBS, target)]
    value = loss(*leaves)
    value.backward(torch.full_like(value, 0.7))
    return {"value": value.detach(), "gradient": leaves[0].grad, "target's gradient": leaves[1].grad}


def both(target=TARGET, dtype=torch.float32, **options):
    makers = code_of("migrating.md").liger_kl_div_loss, LigerKLDIVLoss
    return [call(make(**options), target, dtype) for make in makers]


warnings.simplefilter("error", vc.VcollectWarning)
reductions = [{}, *({"reduction": name} for name in ("mean", "batchmean", "sum", "none"))]
saved = {
    "pairs": [
        both(LOG_TARGET if log_target else TARGET, log_target=log_target, **reduction)
        for reduction, log_target in itertools.product(reductions, (False, True))
    ],
    "fp16": both(dtype=torch.float16),
    "defaults": [call(vc.nn.KLDivLoss()), call(LigerKLDivLossFunction.apply), *both(reduction="batchmean")],
    "inputs": (LOG_PROBS, TARGET),
    "eps of 0.1": call(LigerKLDIVLoss(eps=0.1, reduction="none")),
}
torch.save(saved, Path(sys.argv[1]) / "0.pt")
