"""`vcollect run --real`: torchrun on this machine, with `vcollect watch` as each rank."""

import argparse
import os
import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

from torch.distributed.elastic.multiprocessing import SignalException
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.run import get_args_parser

from vcollect._cli.errors import Failure
from vcollect._launch import FREE_PORT, start_ranks

_ADDRESS_OPTIONS = ("master_port", "rdzv_endpoint", "standalone")


def run_real(args: argparse.Namespace, argv: list[str], *, is_module: bool) -> int:
    options = _torchrun_options(args)
    if args.prefix:
        os.environ["TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE"] = "[rank${rank}]: "
        options += [] if args.tee else ["--tee=3"]
    rank = ["-m", "vcollect", "watch", "--share-gpus", *["-m"] * is_module, "--", *argv]
    timed_out = threading.Event()

    def on_alarm(*_: object) -> None:
        timed_out.set()
        raise SignalException("the time is up", sigval=signal.SIGTERM)  # on which torchrun ends its ranks

    if args.timeout:
        signal.signal(signal.SIGALRM, on_alarm)
        signal.setitimer(signal.ITIMER_REAL, args.timeout)
    try:
        start_ranks([*options, *rank])
    except ChildFailedError as error:
        index, failure = error.get_first_failure()
        how = f"code {failure.exitcode}" if failure.exitcode >= 0 else failure.signal_name()
        sys.stdout.flush()
        raise Failure(f"rank {index} exited with {how}") from None
    except SignalException as stop:
        if timed_out.is_set():
            raise Failure(f"the run took more than {args.timeout} s") from None
        raise Failure(f"stopped by {stop.sigval.name}") from None
    finally:
        if args.timeout:
            signal.setitimer(signal.ITIMER_REAL, 0)
    return 0


def _torchrun_options(args: argparse.Namespace) -> list[str]:
    """The options that this torch's torchrun has, spelled out again. With no address, the port is free."""
    options = []
    for action in get_args_parser()._actions:
        value = getattr(args, action.dest, None)
        if action.dest in ("module", "run_path") or value is None or value is False:
            continue
        flag = next(flag for flag in action.option_strings if flag.startswith("--"))
        options.append(flag if value is True else f"{flag}={_spell(value)}")
    if args.rdzv_backend == "static" and not any(getattr(args, name) for name in _ADDRESS_OPTIONS):
        options += FREE_PORT
    return options


def _spell(value: Any) -> str:
    if isinstance(value, signal.Signals):
        return value.name
    if isinstance(value, Mapping):
        return ",".join(f"{rank}:{_spell(streams)}" for rank, streams in value.items())
    if isinstance(value, (list, set)):
        return ",".join(map(_spell, value))
    return str(int(value)) if isinstance(value, (int, float)) else str(value)
