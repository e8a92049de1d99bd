"""The cases of `vcollect verify` for `merge_states` and `all_merge_states`."""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

import vcollect as vc
from vcollect._cli.verify import logsumexp
from vcollect._cli.verify.checks import RTOL, Case, Dims, Split

LOG_OF_BASE = {"e": 1.0, "2": math.log(2)}


def examples(ranks: int) -> Iterator[Case]:
    generator = torch.Generator().manual_seed(0)

    def states(*shape: int) -> tuple[Tensor, Tensor]:
        return torch.randn(shape, generator=generator), 3 * torch.randn(shape[:-1], generator=generator)

    for across_ranks, count in [(False, 5), (True, ranks)]:
        values, lse = states(count, 7, 3, 33)
        yield _case("+1000, base 2", values, lse + 1000, across_ranks, base="2")
        yield _case("empty states, bf16", *_with_empty_states(values.bfloat16(), lse.clone()), across_ranks)
    yield _case("large", *states(ranks, 177, 4, 128), across_ranks=True)


def _with_empty_states(values: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
    """Empty all the states of one row, all but one of the next, and one of a third. Their values are NaN."""
    lse[:, 0] = lse[:-1, 1] = lse[-1, 2] = -math.inf
    values[lse.isinf()] = math.nan
    return values, lse


def _case(name: str, values: Tensor, lse: Tensor, across_ranks: bool, base: str = "e") -> Case:
    """The states lie along dimension 0. The two results are compared as one, with lse as its last column."""
    rate = LOG_OF_BASE[base]

    def sharded(split: Split, values: Tensor, lse: Tensor) -> Tensor:
        if across_ranks:
            merged, total = vc.all_merge_states(values.squeeze(0), lse.squeeze(0), split.columns, base=base)
        else:
            merged, total = vc.merge_states(values, lse, base=base)
        return torch.cat([merged, total[..., None]], -1)

    def terms(values: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        """The states' weights and values, both 0 for an empty one."""
        empty = lse.isinf()
        weights = (rate * lse).masked_fill(empty.all(0), 0).softmax(0).masked_fill(empty, 0)
        return weights[..., None], values.masked_fill(empty[..., None], 0)

    def reference(values: Tensor, lse: Tensor) -> Tensor:
        weights, values = terms(values, lse)
        return torch.cat(
            [(weights * values).sum(0), logsumexp.reference(rate * lse, 0)[..., None] / rate], -1
        )

    def gradient_sizes(
        inputs: Sequence[Tensor], gradients: Sequence[Tensor], upstream: Tensor
    ) -> list[Tensor]:
        # A larger lse moves the result towards its state's values, by the difference of the two.
        weights, values = terms(*inputs)
        pull = rate * (upstream[..., :-1] * (values.abs() + (weights * values).sum(0).abs())).sum(-1)
        return [gradients[0].abs(), weights[..., 0] * (pull + upstream[..., -1])]

    dims = Dims(columns=0) if across_ranks else Dims(rows=1)
    return Case(
        operation="all_merge_states" if across_ranks else "merge_states",
        name=name,
        inputs=(values, lse),
        dims=(dims, dims),
        result_dims=Dims() if across_ranks else Dims(rows=0),
        sharded=sharded,
        reference=reference,
        gradient_sizes=gradient_sizes,
        # The merged values keep their dtype, and so its rounding.
        rtol=torch.tensor([max(RTOL, torch.finfo(values.dtype).eps)] * values.shape[-1] + [RTOL]),
    )
