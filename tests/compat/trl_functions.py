"""Loads TRL's two functions from its source files, without importing TRL.

TRL's modules import transformers, accelerate, datasets and pandas, which take long and keep global state. The
functions need none of them: only torch, packaging, and on a GPU Triton.
"""

import ast
import contextlib
import functools
import importlib.util
import types
from pathlib import Path

import torch
import torch.distributed.tensor


class _WithoutLibraryImports(ast.NodeTransformer):
    def visit_ImportFrom(self, node):
        is_kept = node.level == 0 and not node.module.startswith("transformers")
        return node if is_kept else ast.copy_location(ast.Pass(), node)


def _run(path, names, only=None):
    """The globals of a file, or of `only` one function in it. `names` take the place of its imports."""
    file = Path(importlib.util.find_spec("trl").origin).parent / path
    tree = ast.parse(file.read_text())
    if only is not None:
        tree.body = [node for node in tree.body if getattr(node, "name", None) == only]
    names = {**names, "__name__": file.stem}
    exec(compile(_WithoutLibraryImports().visit(tree), file, "exec"), names)
    return names


@functools.cache
def load():
    imported = {
        "is_triton_available": lambda: torch.cuda.is_available(),  # only a GPU runs Triton's kernels
        "maybe_gather_lm_head_ctx": lambda *_: contextlib.nullcontext(),  # as it is without DeepSpeed
    }
    log_probs = _run("kernels/chunked_logprob.py", imported)
    divergence = _run("kernels/chunked_divergence.py", log_probs)
    trainer = _run("trainer/distillation_trainer.py", divergence, only="_chunked_divergence_loss")
    return types.SimpleNamespace(
        log_probs=log_probs["ChunkedLogProbFunction"].apply, divergence=trainer["_chunked_divergence_loss"]
    )
