"""Tells which of torch's tracers and transforms is running. Most of this has only a private API."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.autograd import forward_ad

F = TypeVar("F", bound=Callable[..., object])

ORDINARY_TYPES = (torch.Tensor, torch.nn.Parameter)
_UNWATCHED_TYPES = frozenset((*ORDINARY_TYPES, int, float, bool, type(None)))
_FUNCTIONALIZE = torch._C._functorch.TransformType.Functionalize
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch
_HAS_EXPORT_FLAG = hasattr(torch.compiler, "_is_exporting_flag")
_PROXY = torch._C._TorchDispatchModeKey.PROXY

# Every call asks these, and looking them up would take as long as asking.
_in_dynamo = torch.compiler.is_dynamo_compiling  # any other compiler traces under a mode
_modes = torch._C._len_torch_dispatch_stack
_in_jit_trace = torch._C._is_tracing
_in_transform = torch._C._are_functorch_transforms_active
_has_key = torch._C._dispatch_tls_is_dispatch_key_included


def is_watched() -> bool:
    """Whether a tracer, a mode or a transform has to see each operator, which raw pointers would hide."""
    if _in_dynamo() or _modes() or _in_jit_trace() or _in_transform() or _has_key(_PRE_DISPATCH):
        return True
    return forward_ad._current_level >= 0


def needs_dispatcher(values: Iterable[object]) -> bool:
    """Whether a call `is_watched`, or the type of a tensor among its `values` has to see it."""
    if is_watched():
        return True
    for x in values:  # noqa: SIM110 (a generator would double the cost)
        if type(x) not in _UNWATCHED_TYPES and isinstance(x, torch.Tensor):
            return True
    return False


def is_traced(tensor: torch.Tensor) -> bool:
    """Whether a graph is being recorded, or the tensor has no values, so that nothing may branch on them."""
    return (
        torch.compiler.is_compiling()
        or _in_make_fx()
        or (type(tensor) not in ORDINARY_TYPES and is_fake(tensor))
    )


def loses_backward() -> bool:
    """Whether only the operators of a forward pass are kept, without its `autograd.Function`.

    That is so under `torch.export`, `make_fx` and `functionalize`. `torch.compile` keeps the Function.
    """
    if torch.compiler.is_compiling():
        return in_export()
    return _in_make_fx() or (in_transform() and _in_functionalize())


def in_export() -> bool:
    # A torch with this flag may take `is_exporting()` to be true under torch.compile as well.
    return torch.compiler._is_exporting_flag if _HAS_EXPORT_FLAG else torch.compiler.is_exporting()


def in_forward_ad() -> bool:
    """Whether a tensor may carry a tangent, which `requires_grad` does not show."""
    return forward_ad._current_level >= 0


def in_transform() -> bool:
    """Whether a transform of `torch.func` is running."""
    return _in_transform()


def in_jit_trace() -> bool:
    return not torch.compiler.is_compiling() and _in_jit_trace()


def has_saved_tensors_hooks() -> bool:
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def is_last_backward() -> bool:
    """Whether the backward that is running frees its graph."""
    return not torch._C._autograd._get_current_graph_task_keep_graph()


def is_batched(tensor: torch.Tensor) -> bool:
    """Whether the tensor stands for a whole batch of tensors, under `vmap` or `is_grads_batched`."""
    functorch = torch._C._functorch
    return functorch.is_batchedtensor(tensor) or functorch.is_legacy_batchedtensor(tensor)


def run_while_compiling(function: F) -> F:
    """Makes `torch.compile` call the function once, as it traces, and leave it out of the graph.

    This is `torch.compiler.assume_constant_result`, which would import the compiler along with vcollect.
    """
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def traced_whole_or_not_at_all(function: F) -> F:
    """After a graph break within the function, `torch.compile` runs it eagerly, with all that it calls.

    It would otherwise compile each inner function apart, and torch 2.11 cannot pass the result of a
    NamedTuple's `_replace` from one to the next.
    """
    frames = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
    return function


def _in_make_fx() -> bool:
    if torch._C._get_dispatch_mode(_PROXY) is not None:
        return True
    return _has_key(_PRE_DISPATCH)


def _in_functionalize() -> bool:
    return any(level.key() == _FUNCTIONALIZE for level in torch._C._functorch.get_interpreter_stack())
