"""`vcollect bench` with Liger and Megatron in the same run. It takes the same arguments.

pip install ".[bench]" && python benchmarks/peers.py cross_entropy
"""

import argparse
import gc
import importlib
import os
import sys
import warnings
from collections.abc import Callable
from types import ModuleType

import torch
import torch.distributed as dist
from torch import Tensor

from vcollect._catalog.logits import flat_log_probs
from vcollect._catalog.tensors import Function
from vcollect._cli import bench
from vcollect._cli.bench.rows import Row
from vcollect._cli.errors import UsageError


def liger(row: Row) -> Function | None:
    def kl(**options: bool) -> Function:
        from liger_kernel.transformers import LigerKLDIVLoss

        return LigerKLDIVLoss(reduction="batchmean", **options)

    match row.operation.name:
        case "kl_div" if row.operation.options == {"log_input": False}:
            of_logs = kl()
            return lambda p, q: of_logs(p.log(), q)
        case "kl_div":
            return kl()
        case "kl_div_with_logits":
            return after_log_softmax(kl(log_target=True))
        case "jsd_with_logits":
            from liger_kernel.transformers import LigerJSD

            return after_log_softmax(LigerJSD(beta=0.5))
        case "cross_entropy":
            from liger_kernel.transformers import LigerCrossEntropyLoss

            loss = LigerCrossEntropyLoss()
            return lambda logits, labels: loss(logits.flatten(0, -2), labels.flatten())
    return None


def liger_sharded(row: Row) -> Function | None:
    if row.operation.name != "cross_entropy":
        return None
    from liger_kernel.transformers.vocab_parallel_cross_entropy import LigerVocabParallelCrossEntropy

    return mean_over_tokens(LigerVocabParallelCrossEntropy())


def megatron(row: Row) -> Function | None:
    return megatron_cross_entropy() if row.operation.name == "cross_entropy" else None


def megatron_fused(row: Row) -> Function | None:
    if row.operation.name != "cross_entropy" or row.dtype != torch.bfloat16:  # its gradient is always bf16
        return None
    group = megatron_group()
    loss = megatron_module("fused_cross_entropy", "fusions").fused_vocab_parallel_cross_entropy
    torch.compiler.reset()  # it is compiled, and a second shape would be compiled as a dynamic one
    return mean_over_tokens(lambda logits, labels: loss(logits, labels, group))


LIBRARIES = {
    "liger": liger,
    "liger-sharded": liger_sharded,
    "megatron": megatron,
    "megatron-fused": megatron_fused,
}


def megatron_cross_entropy() -> Function:
    """The mean loss, with the classes split over all ranks. It overwrites fp32 logits."""
    megatron_group()
    return mean_over_tokens(megatron_module("cross_entropy", "tensor_parallel").vocab_parallel_cross_entropy)


def megatron_module(name: str, older_package: str) -> ModuleType:
    try:
        return importlib.import_module(f"megatron.core.ops.loss.{name}")
    except ImportError:
        return importlib.import_module(f"megatron.core.{older_package}.{name}")


def megatron_group() -> dist.ProcessGroup:
    """Megatron's tensor-parallel group: all ranks, or this process alone if it is not a rank."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # it lists its optional dependencies, which no loss uses
        from megatron.core import parallel_state

    if not dist.is_initialized():
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo"
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1)
    if not parallel_state.is_initialized():
        parallel_state.initialize_model_parallel(dist.get_world_size())
    return parallel_state.get_tensor_model_parallel_group()


def release_megatrons_groups() -> None:
    """Megatron keeps its groups in globals, and a gloo group that outlives the program can abort it."""
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    for name, value in list(vars(parallel_state).items()):  # that call leaves some behind
        if isinstance(value, dist.ProcessGroup):
            setattr(parallel_state, name, None)


def after_log_softmax(loss: Function) -> Function:
    return lambda student, teacher: loss(flat_log_probs(student), flat_log_probs(teacher))


def mean_over_tokens(loss: Callable[[Tensor, Tensor], Tensor]) -> Function:
    """For a loss that takes [sequence, batch, classes] and reduces nothing."""
    return lambda logits, labels: loss(logits.flatten(0, -2)[:, None], labels.view(-1, 1)).mean()


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    bench.add_arguments(parser)
    try:
        return bench.run(parser.parse_args(), LIBRARIES)
    except UsageError as error:
        parser.error(str(error))
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()
            release_megatrons_groups()


if __name__ == "__main__":
    code = main()
    gc.collect()  # after Megatron's imports, reference cycles hold frames, and so the group
    sys.exit(code)
