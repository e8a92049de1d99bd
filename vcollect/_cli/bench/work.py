"""The computations that `vcollect bench` times, each written with vcollect and with torch."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

import vcollect as vc
from vcollect._cli.bench.timing import pinned

Function = Callable[..., Tensor | tuple[Tensor, ...]]
Randn = Callable[[], Tensor]


@dataclass(frozen=True)
class Work:
    """One computation in two forms.

    `inputs` turns a source of random tensors, of the row's shape and dtype, into the arguments of both. If
    any of them requires a gradient, the result must be a scalar, and backward is checked and timed with it.
    """

    inputs: Callable[[Randn], tuple[Tensor, ...]]
    vcollect: Function
    eager: Function


def logsumexp(dim: int) -> Work:
    return Work(
        # At unit scale all long rows have the same logsumexp, and the check could not tell them apart.
        inputs=lambda randn: (randn().mul_(4),),
        vcollect=lambda x: vc.logsumexp(x, dim),
        eager=lambda x: torch.logsumexp(x, dim),
    )


def _student_and_teacher(randn: Randn) -> tuple[Tensor, Tensor]:
    return randn().requires_grad_(), randn()


def _logits_and_labels(randn: Randn) -> tuple[Tensor, Tensor]:
    return randn().requires_grad_(), randn().argmax(-1)


def log_probs(logits: Tensor) -> Tensor:
    return logits.float().log_softmax(-1).flatten(0, -2)


def _eager_jsd(student: Tensor, teacher: Tensor) -> Tensor:
    s, t = log_probs(student), log_probs(teacher)
    mixture = torch.logaddexp(s, t) - math.log(2)
    return 0.5 * ((s.exp() * (s - mixture)).sum(-1) + (t.exp() * (t - mixture)).sum(-1)).mean()


def _logprob_plus_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    stats = vc.token_stats(logits, labels)
    return (stats.logprob + stats.entropy).mean()


def _eager_logprob_plus_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    log_p = log_probs(logits)
    return (log_p.gather(-1, labels[:, None])[:, 0] - (log_p.exp() * log_p).sum(-1)).mean()


def _eager_merge_states(values: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    return (lse.softmax(0)[..., None] * values).sum(0).to(values.dtype), lse.logsumexp(0)


KL_OF_PROBS = Work(
    inputs=lambda randn: (randn().softmax(-1), randn().softmax(-1)),
    vcollect=lambda p, q: vc.kl_div(p, q, log_input=False),
    eager=lambda p, q: F.kl_div(p.log(), q, reduction="batchmean"),
)
KL_OF_LOG_PROBS = Work(
    inputs=lambda randn: (randn().log_softmax(-1), randn().softmax(-1)),
    vcollect=lambda log_p, q: vc.kl_div(log_p, q),
    eager=lambda log_p, q: F.kl_div(log_p, q, reduction="batchmean"),
)
KL_FROM_HOST = Work(
    inputs=lambda randn: (pinned(randn().softmax(-1)), pinned(randn().softmax(-1))),
    vcollect=lambda p, q: vc.kl_div_from_host(p, q, log_input=False),
    eager=lambda p, q: KL_OF_PROBS.eager(p.to("cuda", non_blocking=True), q.to("cuda", non_blocking=True)),
)
KL_OF_LOGITS = Work(
    inputs=_student_and_teacher,
    vcollect=lambda s, t: vc.kl_div_with_logits(s, t),
    eager=lambda s, t: F.kl_div(log_probs(s), log_probs(t), reduction="batchmean", log_target=True),
)
KL_OF_LOGITS_FORWARD = replace(KL_OF_LOGITS, inputs=lambda randn: (randn(), randn()))
JSD = Work(_student_and_teacher, lambda s, t: vc.jsd_with_logits(s, t), _eager_jsd)
CROSS_ENTROPY = Work(
    inputs=_logits_and_labels,
    vcollect=lambda logits, labels: vc.cross_entropy(logits, labels),
    eager=lambda logits, labels: F.cross_entropy(logits.float().flatten(0, -2), labels.flatten()),
)
TOKEN_STATS = Work(_logits_and_labels, _logprob_plus_entropy, _eager_logprob_plus_entropy)
MERGE_STATES = Work(
    inputs=lambda randn: (randn(), randn()[..., 0].float().contiguous()),
    vcollect=lambda values, lse: vc.merge_states(values, lse),
    eager=_eager_merge_states,
)
