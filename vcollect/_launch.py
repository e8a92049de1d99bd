"""Real ranks, for the command line and the pytest plugin: starting them, and joining them in a group."""

import contextlib
import importlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist

_NCCL_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", **_NCCL_LOOPBACK}
"""The variables that keep the ranks of one machine off its network."""

# With port 0, torchrun binds a free port itself, so jobs that run side by side cannot race for one.
FREE_PORT = ("--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1")


class TooFewGpus(RuntimeError):
    """A node of a larger job has more ranks than GPUs."""


def start_ranks(arguments: Sequence[str]) -> None:
    """Run ``torchrun *arguments`` in this process, until its ranks have ended. Raises what torchrun does."""
    from torch.distributed.run import main  # too slow to import for every command

    # gloo would otherwise use the address of the host's name. NCCL sends no data through sockets on one node.
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    main(list(arguments))


def launched_world_size() -> int | None:
    """The number of real ranks if this process is one of them, otherwise None."""
    # Cluster images export some of these to every process, so one alone does not mean torchrun.
    if all(name in os.environ for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")):
        return int(os.environ["WORLD_SIZE"])
    return None


@contextlib.contextmanager
def joined(device_type: str, **options: Any) -> Iterator[torch.device]:
    """Initialise the default group (NCCL for "cuda", otherwise gloo) and yield this rank's device.

    `options` go to `init_process_group`, for ranks that meet in another way than torchrun's.

    Nothing may refer to a group after the block. Gloo's threads live as long as its group does, and one that
    is still at work when Python exits aborts the process.
    """
    # Imported later, as many libraries do, this module would keep the default group in default arguments.
    importlib.import_module("torch.distributed.nn")
    if device_type == "cuda":
        device = claim_gpu()
        dist.init_process_group("nccl", device_id=device, **options)
    else:
        device = torch.device(device_type)
        dist.init_process_group("gloo", **options)
    try:
        yield device
        dist.barrier()  # gloo drops what a peer has not read yet when a rank closes its sockets
    except Exception:
        # After an error the peers may sit in a collective, and NCCL's teardown would wait for them.
        if device.type != "cuda" and dist.is_initialized():
            dist.destroy_process_group()
        raise
    dist.destroy_process_group()


def claim_gpu() -> torch.device:
    """Make this rank's GPU current. Ranks share GPUs if the node has too few."""
    share_gpus()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    torch.cuda.set_device(device)
    return device


def share_gpus() -> None:
    """Let NCCL accept this rank on the GPU of another, if the node has some GPUs but too few."""
    gpus = torch.cuda.device_count()
    local_size = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if not 0 < gpus < local_size:
        return
    if local_size != int(os.environ["WORLD_SIZE"]):
        raise TooFewGpus(
            f"this node has {local_size} ranks but {gpus} GPUs, and ranks can share a GPU only on a "
            f"single node: use --nproc-per-node {gpus}"
        )
    # NCCL refuses two ranks on one GPU of one host, so each rank poses as a host reached over loopback.
    os.environ.update(_NCCL_LOOPBACK, NCCL_HOSTID=f"vcollect-rank-{os.environ['RANK']}")
