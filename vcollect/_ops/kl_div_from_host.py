"""KL divergence of CPU tensors that need not fit on the GPU."""

import itertools
import math
from collections.abc import Iterator, Sequence

import torch

from vcollect import _backend as backend
from vcollect._ranks import checks
from vcollect._ranks.sharding import Sharding, resolve

from . import kl_div
from .autograd import is_recorded
from .kl_div_plan import Plan, facts, make_plan, request_for, restore_padding, views

_CHUNK_BYTES = 16 << 20  # of each input; a copy of this size runs at the full rate of the bus
_SLOTS = 3  # chunks on the GPU at once

Index = tuple[int | slice, ...]


def kl_div_from_host(
    input: torch.Tensor,
    target: torch.Tensor,
    *,
    device: torch.device | str | int = "cuda",
    reduction: str = "batchmean",
    log_target: bool = False,
    log_input: bool = True,
    sharding: Sharding | None = None,
) -> torch.Tensor:
    """`kl_div` of CPU tensors of any size, streamed through a GPU within 256 MiB of its memory.

    The copy of one chunk overlaps the kernel of another. Pinned inputs move at the rate of the bus; pageable
    ones work, more slowly. There is no gradient.

    Args:
        input: As for `kl_div`, on the CPU.
        target: As for `kl_div`, on the CPU.
        device: The GPU.
        reduction: As for `kl_div`.
        log_target: As for `kl_div`.
        log_input: As for `kl_div`.
        sharding: As for `kl_div`.

    Returns:
        The result on the CPU, complete, so the inputs may be reused at once.
    """
    mesh, placement = resolve(sharding)

    def check() -> Plan:
        _check(input, target, device)
        return make_plan(False, input, target, reduction, log_target, log_input, placement)

    plan = checks.validate(
        "kl_div_from_host", mesh, input, check, lambda plan: facts(plan, input, target, placement)
    )
    input, target = views(input, target, plan, mesh[0])
    params = {**plan.params, "term_divisor": 1}
    gpu = torch.device(device)
    result = torch.empty_like(input, dtype=plan.dtype) if reduction == "none" else None
    total = torch.zeros((), dtype=torch.float64, device=gpu)
    # In the order of memory, a chunk of a dense tensor is one run of bytes.
    order = sorted(range(input.ndim), key=lambda dim: -max(input.stride()[dim], target.stride()[dim]))
    elements = _CHUNK_BYTES // plan.dtype.itemsize
    for index, chunk in _stream((input.permute(order), target.permute(order)), elements, gpu):
        results = backend.run(request_for(reduction, plan.dtype, chunk[0].ndim), tuple(chunk), params)
        if result is None:
            total += results["values"]
        else:
            result.permute(order)[index].copy_(results[0])
    if result is not None:
        kl_div.check_coverage(plan, mesh, gpu, may_wait=True)
        return restore_padding(result, plan)
    return kl_div.sum_across(total, plan, mesh, may_wait=True)[0].cpu()


def _check(input: torch.Tensor, target: torch.Tensor, device: torch.device | str | int) -> None:
    for name, x in (("input", input), ("target", target)):
        if not isinstance(x, torch.Tensor):
            continue  # kl_div's own check says so
        if x.device.type != "cpu":
            raise ValueError(
                f"{name} is on {x.device}; expected a CPU tensor. Use kl_div for tensors on a GPU"
            )
        if is_recorded(x):
            raise ValueError(
                f"{name} requires a gradient, but kl_div_from_host gives none. Detach it, or use kl_div"
            )
    if not isinstance(device, int) and torch.device(device).type != "cuda":
        raise ValueError(f"device is {device}; expected a CUDA device. Use kl_div to compute on the CPU")
    if not torch.cuda.is_available():
        raise ValueError(f"device is {device}, but torch sees no GPU. Use kl_div to compute on the CPU")


def chunks(shape: Sequence[int], elements: int) -> Iterator[Index]:
    """Indices that cover a tensor of `shape` in order, each with at most `elements` elements."""
    if 0 in shape:
        return
    if not shape:
        yield ()
        return
    dim = next(dim for dim in range(len(shape)) if math.prod(shape[dim + 1 :]) <= elements)
    step = elements // math.prod(shape[dim + 1 :])
    for leading in itertools.product(*map(range, shape[:dim])):
        for start in range(0, shape[dim], step):
            yield (*leading, slice(start, start + step))


def _stream(
    tensors: Sequence[torch.Tensor], elements: int, gpu: torch.device
) -> Iterator[tuple[Index, list[torch.Tensor]]]:
    """Yields each chunk on the GPU, ready for the current stream, and valid until the next is asked for."""
    kernels, copies = torch.cuda.current_stream(gpu), torch.cuda.Stream(gpu)
    size = min(elements, tensors[0].numel())
    slots = [[torch.empty(size, dtype=x.dtype, device=gpu) for x in tensors] for _ in range(_SLOTS)]
    free = [kernels.record_event()] * _SLOTS
    try:
        for count, index in enumerate(chunks(tensors[0].shape, elements)):
            slot = count % _SLOTS
            copies.wait_event(free[slot])
            with torch.cuda.stream(copies):
                chunk = [
                    buffer[: part.numel()].view(part.shape).copy_(part, non_blocking=True)
                    for buffer, part in zip(slots[slot], (x[index] for x in tensors), strict=True)
                ]
            kernels.wait_stream(copies)
            yield index, chunk
            free[slot] = kernels.record_event()
    finally:
        kernels.wait_stream(copies)  # the buffers return to this stream's pool
