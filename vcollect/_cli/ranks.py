"""Join the real ranks that torchrun started."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from vcollect._cli.errors import Failure, UsageError

# How gloo says that another rank has gone. It has no exception of its own for that.
_LOST_PEER = ("closed by peer", "reset by peer", "Broken pipe")


def launched_world_size() -> int | None:
    """The number of real ranks if this process is one of them, otherwise None."""
    # Cluster images export some of these to every process, so one alone does not mean torchrun.
    if all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return None


@contextlib.contextmanager
def real_ranks(device_type: str, **options: Any) -> Iterator[torch.device]:
    """Initialise the default group (NCCL for "cuda", otherwise gloo) and yield this rank's device.

    `options` go to `init_process_group`, for ranks that meet in another way than torchrun's.

    Nothing may refer to a group after the block. Gloo's threads live as long as its group does, and one that
    is still at work when Python exits aborts the process.
    """
    # Imported later, as many libraries do, this module would keep the default group in default arguments.
    importlib.import_module("torch.distributed.nn")
    if device_type == "cuda":
        device = _claim_gpu()
        dist.init_process_group("nccl", device_id=device, **options)
    else:
        device = torch.device(device_type)
        dist.init_process_group("gloo", **options)
    try:
        yield device
        dist.barrier()  # gloo drops what a peer has not read yet when a rank closes its sockets
    except Exception as error:
        # After an error the peers may sit in a collective, and NCCL's teardown would wait for them.
        if device.type != "cuda" and dist.is_initialized():
            dist.destroy_process_group()
        if isinstance(error, RuntimeError) and any(words in str(error) for words in _LOST_PEER):
            raise Failure("another rank has ended early: its own output says why") from None
        raise
    dist.destroy_process_group()


def _claim_gpu() -> torch.device:
    """Make this rank's GPU current. Ranks share GPUs if the node has too few."""
    gpus = torch.cuda.device_count()
    world_size = int(os.environ["WORLD_SIZE"])
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if local_size > gpus:
        if local_size != world_size:
            raise UsageError(
                f"this node has {local_size} ranks but {gpus} GPUs, and ranks can share a GPU only on a "
                f"single node: use --nproc-per-node {gpus}"
            )
        # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host reached over loopback.
        os.environ["NCCL_HOSTID"] = f"vcollect-rank-{os.environ['RANK']}"
        os.environ["NCCL_SOCKET_IFNAME"] = "lo"
        os.environ["NCCL_IB_DISABLE"] = "1"
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % gpus)
    torch.cuda.set_device(device)
    return device
