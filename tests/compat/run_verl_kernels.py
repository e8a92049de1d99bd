"""One of two ranks that run verl's linear_cross_entropy in Triton's interpreter, for test_real_verl.py."""

import contextlib
import functools
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import verl_files
from manual import code_of
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

import vcollect as vc

torch.manual_seed(0)
HIDDEN, WEIGHT, LABELS = torch.randn(2, 3, 128), torch.randn(24, 128) / 8, torch.randint(24, (2, 3))
UPSTREAM = torch.randn(2, 6)


@functools.cache
def verls_function():
    package = sys.modules["verl_kernel"] = types.ModuleType("verl_kernel")
    package.kernels = verl_files.load("utils/kernel/kernels.py", "verl_kernel.kernels")
    return verl_files.load("utils/kernel/linear_cross_entropy.py", "verl_kernel.linear").linear_cross_entropy


def call(function, group, dtype=torch.float32, width=128):
    weight = WEIGHT if group is None else vc.shard(WEIGHT, 0, group)
    leaves = [x[..., :width].to(dtype, copy=True).requires_grad_() for x in (HIDDEN, weight)]
    results = function(*leaves, LABELS, 0.7, "none", group)
    torch.autograd.backward(results, list(UPSTREAM))
    return [x.detach() for x in results] + [x.grad for x in leaves]


def refuses_a_hidden_size_of_100(function):
    try:
        call(function, None, width=100)
    except AssertionError:
        return True
    return False


def store_with_any_mask(builder, pointers, value, mask, *rest, store=InterpreterBuilder.create_masked_store):
    """The interpreter makes integers of a mask that compares scalars, and then refuses those."""
    return store(builder, pointers, value, TensorHandle(mask.data.astype(bool), mask.dtype), *rest)


def both(run, *arguments):
    ours = run(code_of("migrating.md").linear_cross_entropy, *arguments)
    # verl asserts that its tensors are on a GPU, and marks its calls for NVIDIA's profiler.
    with (
        mock.patch.object(torch.Tensor, "is_cuda", True),
        mock.patch.object(torch.cuda.nvtx, "range", contextlib.nullcontext),
        mock.patch.object(InterpreterBuilder, "create_masked_store", store_with_any_mask),
    ):
        return ours, run(verls_function(), *arguments)


warnings.simplefilter("error", vc.VcollectWarning)
dist.init_process_group("gloo")
saved = {
    "whole": both(call, None),
    "split": both(call, dist.group.WORLD),
    "fp16": both(call, None, torch.float16),
    "refuses": both(refuses_a_hidden_size_of_100),
}
torch.save(saved, Path(sys.argv[1]) / f"{dist.get_rank()}.pt")
dist.barrier()
dist.destroy_process_group()
