"""What torchrun would give each of its workers: arguments, environment variables and log files."""

import argparse
import contextlib
import os
import tempfile
import uuid
from collections.abc import Iterator, Mapping, Sequence
from string import Template

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs, Std
from torch.distributed.elastic.rendezvous.utils import parse_rendezvous_endpoint
from torch.distributed.elastic.utils import macros

from vcollect._cli.errors import UsageError
from vcollect.virtual._output import Route
from vcollect.virtual._script import Worker

DEFAULT_PORT = 29500


@contextlib.contextmanager
def prepared_workers(args: argparse.Namespace, argv: Sequence[str]) -> Iterator[list[Worker]]:
    """A `Worker` for each rank. The folder of their logs stays only if an option has asked for logs."""
    shared = _job_environment(args)
    environments = {rank: shared | {"ROLE_RANK": str(rank)} for rank in range(args.nproc_per_node)}
    with tempfile.TemporaryDirectory(prefix="vcollect_") as scratch:
        try:
            # This makes torchrun's folders, and adds TORCHELASTIC_ERROR_FILE to the environments.
            logs = DefaultLogsSpecs(
                log_dir=args.log_dir or (None if args.redirects or args.tee else scratch),
                redirects=args.redirects or Std.NONE,
                tee=args.tee or Std.NONE,
                local_ranks_filter=args.local_ranks_filter,
            ).reify(environments)
        except OSError as error:
            raise UsageError(f"cannot make the folder for the logs (--log-dir): {error}") from None
        yield [
            Worker(
                arguments=macros.substitute(list(argv), str(rank)),  # fills in ${local_rank}
                environment=environment,
                stdout=_route(args, rank, logs.stdouts, logs.tee_stdouts),
                stderr=_route(args, rank, logs.stderrs, logs.tee_stderrs),
            )
            for rank, environment in environments.items()
        ]


def _job_environment(args: argparse.Namespace) -> dict[str, str]:
    """What torchrun sets for all workers of one node, besides the variables that every virtual rank has."""
    host, port = _master(args)
    variables = {
        "GROUP_RANK": 0,
        "GROUP_WORLD_SIZE": 1,
        "ROLE_NAME": args.role,
        "ROLE_WORLD_SIZE": args.nproc_per_node,
        "MASTER_ADDR": host,
        "MASTER_PORT": port,
        "TORCHELASTIC_MAX_RESTARTS": args.max_restarts,
        "TORCHELASTIC_RESTART_COUNT": 0,
        "TORCHELASTIC_RUN_ID": args.rdzv_id if args.rdzv_id and not args.standalone else uuid.uuid4(),
        "TORCHELASTIC_SIGNALS_TO_HANDLE": ",".join(number.name for number in args.signals_to_handle),
        # torchrun says True, and serves a store at MASTER_PORT. Here a program would wait for it in vain.
        "TORCHELASTIC_USE_AGENT_STORE": False,
        "TORCH_NCCL_ASYNC_ERROR_HANDLING": os.environ.get("TORCH_NCCL_ASYNC_ERROR_HANDLING", "1"),
    }
    if args.nproc_per_node > 1:
        variables["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS", "1")
    return {name: str(value) for name, value in variables.items()}


def _master(args: argparse.Namespace) -> tuple[str, int]:
    """MASTER_ADDR and MASTER_PORT. Only torchrun's static rendezvous takes them from the command line."""
    port = DEFAULT_PORT if args.master_port is None else args.master_port
    if args.standalone or args.rdzv_backend != "static":
        return args.local_addr or "127.0.0.1", port
    try:
        return parse_rendezvous_endpoint(args.rdzv_endpoint or f"{args.master_addr}:{port}", port)
    except ValueError as error:
        raise UsageError(f"bad --master-addr, --master-port or --rdzv-endpoint: {error}") from None


def _route(args: argparse.Namespace, rank: int, files: Mapping[int, str], teed: Mapping[int, str]) -> Route:
    """The route of one stream, from torch's tables of the ranks' log files and of those that it shows."""
    if not files[rank]:
        return Route(prefix=f"[rank{rank}]: " if args.prefix else "")
    template = Template(os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE") or "[$role_name$rank]:")
    tee_prefix = template.safe_substitute(role_name=args.role, rank=rank, local_rank=rank)
    return Route(rank in teed, f"[rank{rank}]: " if args.prefix else tee_prefix, files[rank])
