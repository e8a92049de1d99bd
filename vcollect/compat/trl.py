"""Makes TRL's trainers take their log-probabilities, entropy and divergence from vcollect."""

import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from vcollect.compat import _versions
from vcollect.compat._origins import module_of
from vcollect.compat._trl.divergence import chunked_divergence_loss
from vcollect.compat._trl.log_probs import chunked_log_probs

__all__ = ["patch", "unpatch"]


class _Target(NamedTuple):
    """A private global of TRL, which its trainers look up at each call."""

    module: str
    name: str
    replacement: Callable[..., Any]


_TARGETS = (
    _Target("trl.trainer.utils", "_ChunkedLogProbFunction", chunked_log_probs),
    _Target("trl.trainer.distillation_trainer", "_chunked_divergence_loss", chunked_divergence_loss),
)


class _Replacement:
    """Stands for a function, or for an autograd `Function`.

    It holds what it replaces. A global of vcollect could not, since each virtual rank has its own TRL.
    """

    def __init__(self, function: Callable[..., Any], original: Any) -> None:
        self.apply, self.original = function, original

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.apply(*args, **kwargs)


def patch() -> None:
    """Switches the SFT, DPO, KTO, GRPO, RLOO and distillation trainers, those that are built already too.

    They train and log as before, within rounding. Patching again does nothing.

    Raises:
        NotImplementedError: If the release of TRL is not understood, or another library has replaced the same
            functions. Nothing is changed then. A training step raises this under DeepSpeed ZeRO-3.
    """
    version = _versions.require("trl", ">=1.20,<1.21", "trl")
    replacements = []
    for target in _TARGETS:
        module = importlib.import_module(target.module)
        found = getattr(module, target.name, None)
        if isinstance(found, _Replacement):
            continue
        if difference := _difference(found, target.replacement):
            raise NotImplementedError(
                f"vcollect cannot patch trl {version}: {target.module}.{target.name} {difference}"
            )
        replacements.append((module, target.name, _Replacement(target.replacement, found)))
    for module, name, replacement in replacements:
        setattr(module, name, replacement)


def unpatch() -> None:
    """Undoes `patch`. It does nothing if TRL is not patched."""
    for target in _TARGETS:
        module = sys.modules.get(target.module)
        if isinstance(found := getattr(module, target.name, None), _Replacement):
            setattr(module, target.name, found.original)


def _difference(found: Any, replacement: Callable[..., Any]) -> str | None:
    """How `found` differs from the function that `replacement` was written for."""
    if found is None:
        return "does not exist"
    function = getattr(found, "forward", found)
    home = module_of(function) or "another library"
    if home.partition(".")[0] != "trl":
        return f"has been replaced by {home}"
    if function is not found:
        function = functools.partial(function, None)  # autograd gives `forward` its first argument
    theirs, ours = _parameters(function), _parameters(replacement)
    return None if theirs == ours else f"takes ({theirs}); expected ({ours})"


def _parameters(function: Callable[..., Any]) -> str:
    parameters = inspect.signature(function).parameters.values()
    return ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
