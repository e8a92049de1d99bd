"""The loss of TRL's `DistillationTrainer`, and the student's entropy that it logs."""

from typing import Any

import torch

from vcollect._ops.divergences import jsd_with_logits
from vcollect._ops.dtensors import whole
from vcollect._ops.logit_stats import LogitStats, logit_stats, token_loss
from vcollect.compat._trl.layer import linear_logits


def chunked_divergence_loss(
    student_hidden_states: torch.Tensor,
    teacher_hidden_states: torch.Tensor,
    student_lm_head_weight: torch.Tensor,
    teacher_lm_head_weight: torch.Tensor,
    completion_mask: torch.Tensor,
    beta: float,
    num_items_in_batch: torch.Tensor | int | None = None,
    student_lm_head_bias: torch.Tensor | None = None,
    teacher_lm_head_bias: torch.Tensor | None = None,
    student_logit_scale: float = 1.0,
    teacher_logit_scale: float = 1.0,
    student_final_logit_softcapping: float | None = None,
    teacher_final_logit_softcapping: float | None = None,
    temperature: float = 1.0,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """`_chunked_divergence_loss`: this rank's loss, sum of entropies, and number of rows that count."""
    counts = completion_mask.reshape(-1) != 0
    rows = counts.nonzero()[:, 0]  # the one wait for the GPU
    student = linear_logits(
        student_hidden_states.flatten(0, -2).index_select(0, rows),
        whole(student_lm_head_weight),  # FSDP2's DTensors are gathered as TRL gathers them
        whole(student_lm_head_bias),
        student_logit_scale,
        student_final_logit_softcapping,
        round_logits=False,
    )
    with torch.no_grad():
        teacher = linear_logits(
            teacher_hidden_states.flatten(0, -2).index_select(0, rows),
            whole(teacher_lm_head_weight),
            whole(teacher_lm_head_bias),
            teacher_logit_scale,
            teacher_final_logit_softcapping,
            round_logits=False,
        )

    options: dict[str, Any] = {"temperature": temperature, "reduction": "sum"}
    if beta == 0:  # the statistics have this divergence, so the entropy comes from the same logits
        total, entropy = token_loss(_kl_and_entropy, student, teacher=teacher, entropy=True, **options)
    else:
        total = jsd_with_logits(student, teacher, beta=beta, **options)
        with torch.no_grad():
            entropy = logit_stats(student, entropy=True, temperature=temperature).entropy

    count = counts.sum()
    divisor = count.clamp(min=1) if num_items_in_batch is None else num_items_in_batch
    if isinstance(divisor, torch.Tensor):
        divisor = divisor.to(total.device)
    return total.float() / divisor, entropy.sum().float(), count


def _kl_and_entropy(stats: LogitStats) -> tuple[torch.Tensor | None, ...]:
    return stats.kl, stats.entropy
