"""torchrun's options, each of which `vcollect run` honours, accepts as harmless, or refuses with a reason."""

import argparse
import math
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

from vcollect._cli.options import number, positive_int

# These tune how nodes find each other, or how torchrun starts, places and watches its processes.
WITHOUT_EFFECT = ("--rdzv-conf", "--monitor-interval", "--start-method", "--numa-binding")


def add_torchrun_options(parser: argparse.ArgumentParser) -> None:
    _add_job_options(parser.add_argument_group("torchrun's options for the job"))
    _add_variable_options(parser.add_argument_group("torchrun's options that only set the ranks' variables"))
    _add_log_options(parser.add_argument_group("torchrun's options for sys.stdout and sys.stderr"))
    for flag in WITHOUT_EFFECT:
        _add(parser, flag, help=argparse.SUPPRESS)
    _add_refused_options(parser)


def _add(group: argparse._ActionsContainer, *flags: str, **settings: Any) -> None:
    """Add an option in both of torchrun's spellings, such as --master-port and --master_port."""
    with_underscores = "--" + flags[-1].removeprefix("--").replace("-", "_")
    group.add_argument(*dict.fromkeys([*flags, with_underscores]), **settings)


def _add_job_options(group: argparse._ActionsContainer) -> None:
    _add(
        group,
        "-n",
        "--nproc-per-node",
        metavar="N",
        type=_rank_count,
        default=1,
        help="the number of ranks, or gpu, cpu or auto for as many as torchrun would start (default: 1)",
    )
    _add(group, "-m", "--module", action="store_true", help="run a module, as 'python -m' does")
    _add(group, "--run-path", action="store_true", help="run a script, even with -m")
    one_node = "virtual ranks are all on one node. For more ranks, raise --nproc-per-node"
    _add(group, "--nnodes", metavar="1", type=_only(["1", "1:1"], one_node), help="there is one node")
    _add(group, "--node-rank", metavar="0", type=_only(["0"], one_node), help="and this is it")
    _add(
        group,
        "--signals-to-handle",
        metavar="NAMES",
        type=_signals,
        default="SIGTERM,SIGINT,SIGHUP,SIGQUIT",
        help="the signals that reach the ranks and end the job (default: %(default)s)",
    )
    _add(
        group,
        "--shutdown-timeout",
        metavar="SECONDS",
        type=number("a number of seconds", lambda x: 0 <= x < math.inf),
        default=os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT", "30"),
        help="the time that ranks get to finish after they have handled a signal (default: 30)",
    )


def _add_variable_options(group: argparse._ActionsContainer) -> None:
    _add(group, "--master-addr", metavar="HOST", default="127.0.0.1", help="MASTER_ADDR")
    _add(group, "--master-port", metavar="PORT", type=_count, help="MASTER_PORT, on which nothing listens")
    _add(group, "--rdzv-backend", metavar="NAME", default="static", help="decides what MASTER_ADDR is")
    _add(group, "--rdzv-endpoint", metavar="HOST:PORT", help="both variables, with the static backend")
    _add(group, "--local-addr", metavar="HOST", help="MASTER_ADDR, with another backend")
    _add(group, "--rdzv-id", metavar="ID", help="TORCHELASTIC_RUN_ID")
    _add(group, "--standalone", action="store_true", help="overrides the --rdzv options")
    _add(group, "--role", metavar="NAME", default="default", help="ROLE_NAME")
    _add(
        group,
        "--max-restarts",
        metavar="N",
        type=_count,
        default=0,
        help="TORCHELASTIC_MAX_RESTARTS. A job that fails is not restarted, and says so",
    )


def _add_log_options(group: argparse._ActionsContainer) -> None:
    streams = {"metavar": "STREAMS", "type": _streams, "default": None}
    _add(group, "--log-dir", metavar="FOLDER", help="where the log files go (default: a temporary folder)")
    _add(group, "-r", "--redirects", **streams, help="to files: 1 stdout, 2 stderr, 3 both, or as in 0:1,1:3")
    _add(group, "-t", "--tee", **streams, help="to files, and with a prefix to the console")
    _add(group, "--local-ranks-filter", metavar="RANKS", type=_ranks, help="show only these, as in 0,2")


def _add_refused_options(parser: argparse.ArgumentParser) -> None:
    no_filters = "filtered copies of the logs are not written. Search the files of --tee instead"
    for flag, harmless_values, reason in [
        ("--event-log-handler", ["null"], "it records the events of torchrun's agent, and there is none"),
        ("--logs-specs", ["default"], "torchrun's plugins for logs are not loaded"),
        ("--duplicate-stdout-filters", [], no_filters),
        ("--duplicate-stderr-filters", [], no_filters),
    ]:
        _add(parser, flag, type=_only(harmless_values, reason), help=argparse.SUPPRESS)
    for flag, reason in [
        ("--no-python", "virtual ranks are threads of this Python process, so the program has to be Python"),
        ("--virtual-local-rank", "ranks in one process cannot see different GPUs. Leave it out"),
    ]:
        _add(parser, flag, action=_Refuse, nargs=0, const=reason, help=argparse.SUPPRESS)


class _Refuse(argparse.Action):
    """Refuses an option that takes no value. Its `const` is the reason."""

    def __call__(self, *_: object, **__: object) -> NoReturn:
        raise argparse.ArgumentError(self, f"not supported: {self.const}")


def _only(values: Sequence[str], reason: str) -> Callable[[str], str]:
    """The type of an option whose other values are refused."""

    def parse(text: str) -> str:
        if text not in values:
            raise argparse.ArgumentTypeError(f"{text!r} is not supported: {reason}")
        return text

    return parse


def _rank_count(text: str) -> int:
    if not text.isalpha():
        return positive_int(text)
    from torch.distributed.run import determine_local_world_size  # too slow to import for every command

    try:
        return int(determine_local_world_size(text))
    except ValueError as error:
        cause = str(error).rstrip(".")
        raise argparse.ArgumentTypeError(f"{cause}. Give a whole number of 1 or more") from None


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number of 0 or more, got {text!r}")
    return int(text)


def _ranks(text: str) -> set[int]:
    return {_count(word.strip()) for word in text.split(",")} if text else set()


def _streams(text: str) -> object:
    from torch.distributed.elastic.multiprocessing import Std  # too slow to import for every command

    try:
        return Std.from_str(text)
    except ValueError:
        raise argparse.ArgumentTypeError(f"expected 0 to 3, or a list as in 0:1,1:3, got {text!r}") from None


def _signals(text: str) -> list[signal.Signals]:
    names = [name.strip() for name in text.split(",") if name.strip()]
    for name in names:
        if name not in signal.Signals.__members__ or name in ("SIGKILL", "SIGSTOP"):
            raise argparse.ArgumentTypeError(f"{name!r} is not a signal that can be handled, such as SIGUSR1")
    return [signal.Signals[name] for name in dict.fromkeys(names)]
