"""Works through an output layer and its loss in chunks of rows, so that only one chunk's logits exist.

For "mean" and "sum", each chunk's gradient is formed at once, undivided, while its logits are there; backward
only scales the result. Two cases compute the logits again in backward instead: "none", whose rows have their
own upstream gradients, and fp16, where the gradient underflows unless the loss scale is applied first.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from vcollect import _backend as backend
from vcollect._ranks import checks, collectives

from . import class_loss
from .autograd import apply, first_order, save
from .class_loss import Call
from .products import add_product


class Layer(NamedTuple):
    hidden: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None
    dtype: torch.dtype
    """That of the matrix products, which under autocast is not the tensors' own."""


class Job(NamedTuple):
    """All of a call but the student's layer."""

    call: Call
    teachers: list[Layer]
    selector: torch.Tensor | None
    denominator: torch.Tensor | None
    chunk_size: int
    reduce_hidden_grad: bool


def compute(job: Job, student: Layer) -> torch.Tensor:
    def without_gradient() -> torch.Tensor:
        with torch.no_grad(), _no_autocast(student):
            return _forward(job, student, None)[0]

    return apply(_LinearLoss, student[:3], student.dtype, job, without_gradient=without_gradient)


class _Chunk(NamedTuple):
    rows: slice
    hidden: torch.Tensor
    weight: torch.Tensor
    selector: torch.Tensor | None
    logits: list[torch.Tensor]


def _chunks(job: Job, student: Layer) -> Iterator[_Chunk]:
    """Each chunk's logits, which go when the next chunk is asked for. No rows make one empty chunk."""
    layers = [student, *job.teachers]
    weights = [layer.weight.to(layer.dtype) for layer in layers]
    biases = [None if layer.bias is None else layer.bias.to(layer.dtype).contiguous() for layer in layers]
    count = student.hidden.shape[:-1].numel()
    for start in range(0, max(count, 1), job.chunk_size):
        rows = slice(start, min(start + job.chunk_size, count))
        hiddens = [_rows_of(layer.hidden, rows).to(layer.dtype) for layer in layers]
        logits = list(map(F.linear, hiddens, weights, biases))
        yield _Chunk(
            rows,
            hiddens[0],
            weights[0],
            None if job.selector is None else job.selector.reshape(-1)[rows],
            logits,
        )
        logits.clear()


def _rows_of(x: torch.Tensor, rows: slice) -> torch.Tensor:
    """Rows of x [..., H], without a copy of all of a view such as `x[:, :-1]`."""
    if x.ndim <= 2 or x.is_contiguous():
        return x.reshape(x.shape[:-1].numel(), x.shape[-1])[rows]
    rest, index = torch.arange(rows.start, rows.stop, device=x.device), []
    for size in reversed(x.shape[:-1]):
        index.append(rest % size)
        rest = rest // size
    return x[tuple(reversed(index))]


class _Gradients:
    """The gradients of a layer's hidden states, weight and bias, accumulated in at least fp32."""

    def __init__(self, call: Call, student: Layer, wanted: Sequence[bool]) -> None:
        self._call, hidden = call, student.hidden
        shapes = (hidden.shape[:-1].numel(), hidden.shape[-1]), student.weight.shape, student.weight.shape[:1]
        dtype = backend.state_dtype(student.dtype)
        self.totals = [
            hidden.new_empty(shape, dtype=dtype) if needed else None
            for shape, needed in zip(shapes, wanted, strict=True)
        ]

    def add(
        self,
        chunk: _Chunk,
        states: Sequence[torch.Tensor],
        upstream: torch.Tensor,
        divisor: torch.Tensor | None,
    ) -> None:
        """Takes in a chunk, whose logits it uses up."""
        call, (grad_hidden, grad_weight, grad_bias) = self._call, self.totals
        wanted = [True, False][: len(chunk.logits)]
        grad_logits = class_loss.gradients(
            call, chunk.logits, chunk.selector, states, upstream, divisor, wanted, overwrite=True
        )[0]
        assert grad_logits is not None
        first, width = chunk.rows.start == 0, call.columns.width
        # Padding and rows that do not count may hold NaN, which a gradient of 0 would not cancel.
        if grad_hidden is not None:
            add_product(grad_hidden[chunk.rows], grad_logits[:, :width], chunk.weight[:width], first=True)
        if grad_weight is not None:
            hidden = chunk.hidden
            if chunk.selector is not None:
                hidden = hidden.masked_fill((chunk.selector == (call.loss.ignore_index or 0))[:, None], 0)
            add_product(grad_weight, grad_logits.T, hidden, first=first)
        if grad_bias is not None:
            (grad_bias.zero_() if first else grad_bias).add_(grad_logits.sum(0, dtype=grad_bias.dtype))

    def finish(self, job: Job) -> list[torch.Tensor | None]:
        """The totals, after that of the hidden states has been summed across the vocabulary, in place."""
        if self.totals[0] is not None and job.reduce_hidden_grad and job.call.vocab is not None:
            collectives.total(self.totals[0], job.call.vocab, in_place=True)
        return self.totals


def _rounded(total: torch.Tensor, scale: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """total * scale as the gradient of `like`, in one pass and with no wide copy."""
    flat, factor = total.reshape(-1), scale.to(total.dtype)
    return backend.map("scale", "forward", (flat,), (like.dtype,), (0,), row_data=(factor,))[0].view(
        like.shape
    )


def _no_autocast(layer: Layer) -> contextlib.AbstractContextManager[object]:
    kind = layer.hidden.device.type
    return (
        torch.autocast(kind, enabled=False)
        if torch.amp.is_autocast_available(kind)
        else contextlib.nullcontext()
    )


def _forward(
    job: Job, student: Layer, gradients: _Gradients | None
) -> tuple[torch.Tensor, torch.Tensor | None, torch.Tensor]:
    """The loss, what divides its gradient, and the rows' states. It fills `gradients`, undivided."""
    call, parts = job.call, []
    one = student.hidden.new_ones((), dtype=call.dtype)
    for chunk in _chunks(job, student):
        parts.append(class_loss.rows(call, chunk.logits, chunk.selector))
        if gradients is not None:
            gradients.add(chunk, parts[-1].states, one, None)
    # The batch's collective comes after the loop, since its ranks may have different numbers of chunks.
    values = torch.cat([part.values for part in parts], 1).view(2, *student.hidden.shape[:-1])
    (loss,), divisor = class_loss.finish(call, values, parts[0].coverage, job.selector, job.denominator)
    return loss, divisor, torch.cat([part.states[0] for part in parts])


class _LinearLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: torch.Tensor,
        weight: torch.Tensor,
        bias: torch.Tensor | None,
        dtype: torch.dtype,
        job: Job,
    ) -> torch.Tensor:
        student, call = Layer(hidden, weight, bias, dtype), job.call
        ctx.recomputes = call.reduction == "none" or dtype is torch.float16
        gradients = None if ctx.recomputes else _Gradients(call, student, ctx.needs_input_grad[:3])
        with _no_autocast(student):
            loss, divisor, states = _forward(job, student, gradients)
        inputs: Sequence[torch.Tensor | None] = student[:3]
        if gradients is None:
            kept = [states, job.selector, *[x for teacher in job.teachers for x in teacher[:3]]]
        else:
            kept = gradients.finish(job)
            # Backward does not read a frozen input, whose owner may release it after forward.
            inputs = [x if needed else None for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)]
        save(ctx, *inputs, divisor, *kept)
        # Tensors stay out of ctx, where autograd would neither free them nor notice a change.
        ctx.job = job._replace(teachers=[], selector=None, denominator=None)
        ctx.dtypes = [layer.dtype for layer in (student, *job.teachers)]
        ctx.checked = checks.mesh_to_check(call.vocab, None if divisor is None else call.batch)
        return loss

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, divisor, *kept = saved
        job: Job = ctx.job
        checks.same_upstream(job.call.loss.name, ctx.checked, upstream)
        if ctx.recomputes:
            student = Layer(hidden, weight, bias, ctx.dtypes[0])
            states, selector, *teacher = kept
            job = job._replace(
                selector=selector, teachers=[Layer._make((*teacher, dtype)) for dtype in ctx.dtypes[1:]]
            )
            gradients = _Gradients(job.call, student, ctx.needs_input_grad[:3])
            upstream = upstream if divisor is not None else upstream.reshape(-1)
            with _no_autocast(student):
                for chunk in _chunks(job, student):
                    gradients.add(
                        chunk,
                        [states[chunk.rows]],
                        upstream[chunk.rows] if upstream.ndim else upstream,
                        divisor,
                    )
            totals, scale = gradients.finish(job), upstream.new_ones(())
        else:
            totals, scale = kept, upstream / divisor
        results = [
            None if total is None else _rounded(total, scale, x)
            for total, x in zip(totals, (hidden, weight, bias), strict=True)
        ]
        return *results, None, None
