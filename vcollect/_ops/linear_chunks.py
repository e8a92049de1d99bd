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

from .autograd import apply, first_order, per_row, save
from .losses import faults
from .losses.forward import average_over_batch, read_rows
from .losses.plan import Call, gradient_request
from .products import add_product

_PER_ROW = ("labels", "mask")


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
    student_index: int
    """The place of the student's logits among those that the loss takes."""
    per_call: backend.Params
    """From `row_arguments.for_kernels`."""
    chunk_size: int
    reduce_hidden_grad: bool


def compute(job: Job, student: Layer) -> torch.Tensor:
    def without_gradient(*_: object) -> torch.Tensor:
        with torch.no_grad(), _no_autocast(student):
            return _forward(job, student, None)[0]

    return apply(_LinearLoss, student[:3], (student.dtype, job), without_gradient)


class _Chunk(NamedTuple):
    rows: slice
    hidden: torch.Tensor
    weight: torch.Tensor
    params: dict[str, Any]
    """With the labels or the mask of these rows."""
    logits: list[torch.Tensor]


def _chunks(job: Job, student: Layer) -> Iterator[_Chunk]:
    """Each chunk's logits, which go when the next chunk is asked for. No rows make one empty chunk."""
    layers, index = [*job.teachers], job.student_index
    layers.insert(index, student)
    params = {**job.call.plan.params, **job.per_call}
    flat = {name: params[name].reshape(-1) for name in _PER_ROW if name in job.per_call}
    weights = [layer.weight.to(layer.dtype) for layer in layers]
    biases = [None if layer.bias is None else layer.bias.to(layer.dtype).contiguous() for layer in layers]
    count = student.hidden.shape[:-1].numel()
    for start in range(0, max(count, 1), job.chunk_size):
        rows = slice(start, min(start + job.chunk_size, count))
        hiddens = [_rows_of(layer.hidden, rows).to(layer.dtype) for layer in layers]
        logits = list(map(F.linear, hiddens, weights, biases))
        own = {name: values[rows] for name, values in flat.items()}
        yield _Chunk(rows, hiddens[index], weights[index], {**params, **own}, logits)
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

    def __init__(self, job: Job, student: Layer, wanted: Sequence[bool]) -> None:
        self._job, hidden = job, student.hidden
        shapes = (hidden.shape[:-1].numel(), hidden.shape[-1]), student.weight.shape, student.weight.shape[:1]
        dtype = backend.state_dtype(student.dtype)
        self.totals = [
            hidden.new_empty(shape, dtype=dtype) if needed else None
            for shape, needed in zip(shapes, wanted, strict=True)
        ]

    def add(self, chunk: _Chunk, params: backend.Params) -> None:
        """Takes in a chunk, whose logits it uses up. `params` are those that only the gradient takes."""
        plan, index = self._job.call.plan, self._job.student_index
        grad_hidden, grad_weight, grad_bias = self.totals
        needed = [each == index for each in range(len(chunk.logits))]
        request = gradient_request(plan, [x.dtype for x in chunk.logits], 2, needed, overwrite=True)
        params = {"divisor": None, **chunk.params, **params, "needs_grad_p": needed[0]}
        grad = backend.run(request, tuple(chunk.logits), params)[index]
        first, width = chunk.rows.start == 0, plan.columns.width
        # Padding and rows that do not count may hold NaN, which a gradient of 0 would not cancel.
        if grad_hidden is not None:
            add_product(grad_hidden[chunk.rows], grad[:, :width], chunk.weight[:width], first=True)
        if grad_weight is not None:
            add_product(grad_weight, grad.T, _zero_skipped_rows(chunk.hidden, chunk.params), first=first)
        if grad_bias is not None:
            (grad_bias.zero_() if first else grad_bias).add_(grad.sum(0, dtype=grad_bias.dtype))

    def finish(self) -> list[torch.Tensor | None]:
        """The totals, after that of the hidden states has been summed across the vocabulary, in place."""
        job = self._job
        if self.totals[0] is not None and job.reduce_hidden_grad and job.call.vocab is not None:
            collectives.total(self.totals[0], job.call.vocab, in_place=True)
        return self.totals


def _zero_skipped_rows(hidden: torch.Tensor, params: backend.Params) -> torch.Tensor:
    if "labels" in params:
        return hidden.masked_fill((params["labels"] == params["ignore_index"])[:, None], 0)
    return hidden if params["mask"] is None else hidden.masked_fill((params["mask"] == 0)[:, None], 0)


def _rounded(total: torch.Tensor, scale: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    """total * scale as the gradient of `like`, in one pass and with no wide copy."""
    request = backend.Map("scale.forward", (0,), (like.dtype,))
    return backend.run(request, (total.reshape(-1),), {"factor": scale.to(total.dtype)})[0].view(like.shape)


def _no_autocast(layer: Layer) -> contextlib.AbstractContextManager[object]:
    kind = layer.hidden.device.type
    return (
        torch.autocast(kind, enabled=False)
        if torch.amp.is_autocast_available(kind)
        else contextlib.nullcontext()
    )


def _forward(
    job: Job, student: Layer, gradients: _Gradients | None
) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    """The loss, and the parameters that its gradient takes from forward. It fills `gradients`, undivided."""
    call, parts = job.call, []
    one = student.hidden.new_ones((), dtype=call.plan.dtype)
    for chunk in _chunks(job, student):
        of_chunk, kept, coverage = read_rows(call, tuple(chunk.logits), chunk.params)
        parts.append(of_chunk)
        if gradients is not None:
            gradients.add(chunk, {**kept, "grad_loss": one})
    rows, params = student.hidden.shape[:-1], {**call.plan.params, **job.per_call}
    results = {name: torch.cat([part[name] for part in parts]) for name in parts[0]}
    kept["saved"] = results["saved"]
    results["row_status"] = results["row_status"].view(rows)
    if call.plan.reduction != "none":
        # The batch's collective comes after the loop, since its ranks may have different numbers of chunks.
        results |= average_over_batch(
            call, backend.totals_of(results["values"], results["row_status"]), params
        )
        kept["divisor"] = results["divisor"]
    if call.plan.raises_on_data:
        faults.raise_any(call, results, coverage, params)
    # Detached, since autograd forbids changing in place a view that a Function returns.
    return results["loss"] if "loss" in results else results["values"].view(rows).detach(), kept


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
        ctx.recomputes = call.plan.reduction == "none" or dtype is torch.float16
        gradients = None if ctx.recomputes else _Gradients(job, student, ctx.needs_input_grad[:3])
        with _no_autocast(student):
            loss, kept = _forward(job, student, gradients)
        inputs: Sequence[torch.Tensor | None] = student[:3]
        others: Sequence[torch.Tensor | None]
        if gradients is None:
            kept |= {name: job.per_call[name] for name in _PER_ROW if name in job.per_call}
            if "mask" in kept:
                kept["mask"] = kept["mask"].clone()  # the caller may use its memory again at once
            others = [x for teacher in job.teachers for x in teacher[:3]]
        else:
            kept, others = {"divisor": kept["divisor"]}, gradients.finish()
            # Backward does not read a frozen input, whose owner may release it after forward.
            inputs = [x if needed else None for x, needed in zip(inputs, ctx.needs_input_grad, strict=False)]
        save(ctx, *inputs, *kept.values(), *others)
        # Tensors stay out of ctx, where autograd would neither free them nor notice a change.
        ctx.job, ctx.kept_names = job._replace(teachers=[], per_call={}), tuple(kept)
        ctx.dtypes = [layer.dtype for layer in (student, *job.teachers)]
        ctx.checked = checks.mesh_to_check(call.vocab, call.batch if "divisor" in kept else None)
        return loss

    @staticmethod
    @first_order
    def backward(ctx: Any, saved: Sequence[Any], upstream: torch.Tensor) -> tuple[Any, ...]:
        hidden, weight, bias, *rest = saved
        kept, others = dict(zip(ctx.kept_names, rest, strict=False)), rest[len(ctx.kept_names) :]
        job: Job = ctx.job
        checks.same_upstream(job.call.name, ctx.checked, upstream)
        if ctx.recomputes:
            student = Layer(hidden, weight, bias, ctx.dtypes[0])
            job = job._replace(
                per_call=kept, teachers=[Layer._make((*others, dtype)) for dtype in ctx.dtypes[1:]]
            )
            gradients = _Gradients(job, student, ctx.needs_input_grad[:3])
            grad_loss = per_row(upstream, job.call.plan.dtype).reshape(-1)
            with _no_autocast(student):
                for chunk in _chunks(job, student):
                    own = grad_loss if len(grad_loss) == 1 else grad_loss[chunk.rows]
                    gradients.add(chunk, {"saved": kept["saved"][chunk.rows], "grad_loss": own})
            totals, scale = gradients.finish(), upstream.new_ones(())
        else:
            totals, scale = others, upstream / kept["divisor"]
        results = [
            None if total is None else _rounded(total, scale, x)
            for total, x in zip(totals, (hidden, weight, bias), strict=True)
        ]
        return *results, None, None
