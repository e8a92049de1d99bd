"""The fused output layers of other libraries, each at its default and at its best settings."""

import contextlib
import importlib
import importlib.metadata
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor

from .contenders import Contender, Layer, Stats
from .inputs import IGNORE_INDEX


def spec_of(name: str) -> ModuleSpec:
    if (spec := importlib.util.find_spec(name)) is None:
        raise ModuleNotFoundError(f"No module named {name!r}")
    return spec


def import_alone(name: str) -> ModuleType:
    """Imports a module without running its packages' `__init__`, which need a whole training stack."""
    parts = name.split(".")
    for depth in range(1, len(parts)):
        if (package := ".".join(parts[:depth])) not in sys.modules:
            sys.modules[package] = importlib.util.module_from_spec(spec_of(package))
    return importlib.import_module(name)


def stand_in(name: str, **attributes: Any) -> None:
    """Replaces a module of helpers that has many dependencies by the few names that the kernels use."""
    vars(sys.modules.setdefault(name, ModuleType(name))).update(attributes)


class Peer(Contender):
    distribution: str
    choices: ClassVar[list[dict[str, Any]]] = [{}]  # the settings to try, the default first

    @classmethod
    def load(cls) -> None:
        """Imports the library, or raises."""
        raise NotImplementedError

    @classmethod
    def version(cls) -> str:
        return importlib.metadata.version(cls.distribution)


class Liger(Peer):
    library, distribution = "Liger", "liger-kernel"
    choices: ClassVar = [
        {},
        {"chunk_mem_const": 8},
        {"chunk_mem_const": 8, "accum_dtype": torch.float32},
        {"chunk_mem_const": 32},
    ]

    @classmethod
    def load(cls) -> None:
        cls.functional = importlib.import_module("liger_kernel.transformers.functional")
        cls.ops = importlib.import_module("liger_kernel.ops")

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        return self.functional.liger_fused_linear_cross_entropy(*layer, labels, **self.settings)

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        if not entropy:
            loss = self.functional.liger_fused_linear_cross_entropy
            return -loss(*layer, labels, reduction="none", **self.settings), None
        if self.settings:  # only its cross-entropy has a choice of chunks
            raise NotImplementedError
        # On Hopper this one needs nvidia-cutlass-dsl.
        function = self.ops.LigerFusedLinearScaledCrossEntropyFunction
        losses, entropies = function.apply(*layer, labels, return_entropy=True)
        return -losses, entropies

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        if self.settings:
            raise NotImplementedError
        return self.functional.liger_fused_linear_jsd(*student, *teacher, jsd_beta=beta)


class Unsloth(Peer):
    library, distribution = "Unsloth", "unsloth_zoo"
    choices: ClassVar = [{}, {"rows_per_chunk": 4096}]

    @classmethod
    def load(cls) -> None:
        """Loads one file as a module of its own, apart from its package."""
        path = Path(spec_of("unsloth_zoo").origin).parent / "fused_losses" / "fused_linear.py"
        spec = importlib.util.spec_from_file_location("unsloth_fused_linear", path)
        cls.module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(cls.module)

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings)
        self.counted: tuple[Tensor, int] | None = None

    def count(self, labels: Tensor) -> int:
        """How many labels are not ignored. A trainer knows that beforehand, so only the first call counts."""
        if self.counted is None or self.counted[0] is not labels:
            self.counted = labels, int((labels != IGNORE_INDEX).sum())
        return self.counted[1]

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        loss = self.module.fused_linear_cross_entropy
        return loss(*layer, None, labels, divisor=self.count(labels), **self.settings)

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        results = self.module.fused_linear_logprobs(*layer, labels, return_entropy=entropy, **self.settings)
        return (
            (results[0], results[1] if entropy else None) if isinstance(results, tuple) else (results, None)
        )

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        return self.module.fused_linear_jsd(*student, *teacher, beta=beta, **self.settings)


class Verl(Peer):
    library = distribution = "verl"

    @classmethod
    def load(cls) -> None:
        cls.module = import_alone("verl.utils.kernel.linear_cross_entropy")
        stand_in(
            "verl.utils.device",
            is_cuda_available=torch.cuda.is_available(),
            get_device_capability=torch.cuda.get_device_capability,
            get_device_name=lambda: "cuda",
            get_torch_device=lambda: torch.cuda,
        )

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        results = self.module.linear_cross_entropy(*layer, labels, 1.0, "none", None)
        for result in results:
            if result.requires_grad:  # its backward asserts that it gets contiguous gradients
                result.register_hook(lambda grad: grad if grad is None else grad.contiguous())
        return results


class Trl(Peer):
    library, distribution = "TRL", "trl"
    choices: ClassVar = [{}, {"chunk_size": 8192}]

    @classmethod
    def load(cls) -> None:
        cls.logprob = import_alone("trl.kernels.chunked_logprob").ChunkedLogProbFunction
        # The real one gathers a weight that DeepSpeed has split, and otherwise does nothing.
        stand_in("trl.trainer.utils", maybe_gather_lm_head_ctx=lambda *_: contextlib.nullcontext())
        cls.jsd = import_alone("trl.kernels.chunked_divergence").ChunkedDivergenceFunction

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        classes_at_once = self.settings.get("chunk_size", 32768)  # its trainers pass 32768
        outputs = ("entropy",) if entropy else ()
        return self.logprob.apply(*layer, None, labels, 1.0, classes_at_once, None, 1.0, outputs, None, None)[
            :2
        ]

    def divergence(self, student: Layer, teacher: Layer, beta: float) -> Tensor:
        if self.settings:
            raise NotImplementedError
        return self.jsd.apply(*student, None, *teacher, None, beta, 1.0, 1.0, None, 1.0, None)[0].mean()


class CutCrossEntropy(Peer):
    """It skips the blocks whose gradient is small, so its time depends on the logits."""

    library, distribution = "CCE", "cut-cross-entropy"

    @classmethod
    def load(cls) -> None:
        cls.module = importlib.import_module("cut_cross_entropy")

    def cross_entropy(self, layer: Layer, labels: Tensor, some_ignored: bool) -> Tensor:
        return self.module.linear_cross_entropy(*layer, labels)

    def token_stats(self, layer: Layer, labels: Tensor, entropy: bool) -> Stats:
        if entropy:
            raise NotImplementedError
        return -self.module.linear_cross_entropy(*layer, labels, reduction="none"), None


PEERS = {peer.library.lower(): peer for peer in (Liger, Unsloth, Verl, Trl, CutCrossEntropy)}
