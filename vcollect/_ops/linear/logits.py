"""`LinearLogits`: an output layer that stands for its logits."""

import dataclasses

import torch


@dataclasses.dataclass(frozen=True, eq=False)
class LinearLogits:
    """`softcap * tanh(scale * F.linear(hidden, weight, bias) / softcap)`, without it ever existing whole.

    Every function and module that takes logits with the classes last takes one. Making it computes nothing,
    and the call that takes it checks it. **As a teacher it gets no gradient.**

    Args:
        hidden: [..., H], the same on every rank of `sharding.vocab`.
        weight: [classes, H]: this rank's rows of the output layer, or a DTensor.
        bias: [classes].
        scale: A positive number that multiplies the product. A loss's temperature comes after the softcap.
        softcap: A positive number that bounds the logits, or None.
        round_logits: Whether to round the product to its inputs' dtype, as `F.linear` does. False keeps
            float32 logits from 16-bit inputs.
        skip_ignored: Whether to leave the rows that do not count out of every product. It waits for the GPU.
        accum_dtype: In what the weight's gradient is added up across chunks: float32, or the dtype of the
            products, which takes less memory and loses accuracy with each chunk.
        chunk_size: How many rows have their logits at once, the same on every rank of `sharding.vocab`. More
            take more memory and less time. By default, those that take about 600 MiB on a GPU, or more
            beside a large trained weight. A split vocabulary with no `vocab_size` is taken to have 131072
            classes.
        reduce_hidden_grad: Whether to sum the gradient of `hidden` across `sharding.vocab`. Pass False if
            `hidden` has already been through `replicate`, or the like.
    """

    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None
    _: dataclasses.KW_ONLY
    scale: float = 1.0
    softcap: float | None = None
    round_logits: bool = True
    skip_ignored: bool = False
    accum_dtype: torch.dtype = torch.float32
    chunk_size: int | None = None
    reduce_hidden_grad: bool = True

    @property
    def shape(self) -> torch.Size:
        """That of the logits."""
        return torch.Size((*self.hidden.shape[:-1], self.weight.shape[0]))

    @property
    def ndim(self) -> int:
        return self.hidden.ndim

    @property
    def device(self) -> torch.device:
        return self.hidden.device


Logits = torch.Tensor | LinearLogits


def data_of(logits: Logits) -> torch.Tensor:
    """The tensor that has the rows, and shows the device."""
    return logits.hidden if isinstance(logits, LinearLogits) else logits
