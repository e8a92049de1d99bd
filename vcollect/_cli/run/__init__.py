"""`vcollect run`: run a program written for torchrun on virtual ranks, or on watched real ones."""

import argparse
import math
import sys
import traceback
from typing import Any

from vcollect._cli.errors import UsageError
from vcollect._cli.options import number
from vcollect._cli.program import program_of, without_launchers
from vcollect._cli.run.simulation import add_simulation_options, refuse_simulation_options, traced
from vcollect._cli.run.torchrun_options import WITHOUT_EFFECT, add_torchrun_options
from vcollect.virtual._packages import PackageRule
from vcollect.virtual._scenario import Scenario
from vcollect.virtual._script import run_script

NO_RESTART = (
    "vcollect run: the job is not restarted, despite --max-restarts: the failed ranks' state is still in "
    "this process. Run it again, or use torchrun"
)


def add_parser(subparsers: Any) -> None:
    parser = subparsers.add_parser(
        "run",
        help="run a program written for torchrun on virtual ranks, in one process",
        usage="%(prog)s [OPTION...] (SCRIPT | -m MODULE) [ARGUMENT...]",
        description="Run a program as torchrun would, but with every rank in this process, one at a time. "
        "It may ask for NCCL or gloo, and every CUDA index means the same GPU.",
        epilog=f"torchrun's {', '.join(WITHOUT_EFFECT)} are accepted and have no effect. "
        "Exit code: 0 if every rank succeeds, 1 for any failure or Ctrl-C, 2 for bad usage.",
        allow_abbrev=False,  # or the program's own options could be refused as ambiguous
    )
    parser.set_defaults(run=run)
    parser.add_argument("--real", action="store_true", help="start real processes instead, and watch them")
    parser.add_argument("--prefix", action="store_true", help="start each line of output with '[rankN]: '")
    add_simulation_options(parser)
    parser.add_argument(
        "--timeout",
        metavar="SECONDS",
        type=number("a positive number of seconds", lambda x: 0 < x < math.inf),
        help="fail if the whole run takes longer, and say where each rank is (default: no limit)",
    )
    packages: dict[str, Any] = {"metavar": "PACKAGE", "action": "append", "default": []}
    parser.add_argument("--isolate", **packages, help="import this package once for each rank too")
    parser.add_argument("--share", **packages, help="import this package only once, though it needs torch")
    add_torchrun_options(parser)
    parser.add_argument("argv", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    is_module = args.module and not args.run_path
    argv = program_of(args, is_module=is_module)
    if args.real:
        refuse_simulation_options(args)
        from vcollect._cli.run.real import run_real  # too slow to import for every command

        return run_real(args, argv, is_module=is_module)
    if len(dict(args.kill)) < len(args.kill):
        raise UsageError("--kill names a rank twice")
    try:
        rule = PackageRule(args.isolate, args.share)
        scenario = Scenario(args.nproc_per_node, schedule=args.schedule, kill=dict(args.kill), fake=args.fake)
    except ValueError as error:
        raise UsageError(f"--{error}") from None
    from vcollect._cli.run.workers import prepared_workers  # too slow to import for every command

    code = 0
    with traced(args), prepared_workers(args, argv[1:]) as workers:
        try:
            run_script(
                argv[0],
                workers,
                is_module=is_module,
                timeout=args.timeout,
                forwarded_signals=args.signals_to_handle,
                shutdown_timeout=args.shutdown_timeout,
                rule=rule,
                scenario=scenario,
            )
        except BaseException as error:
            sys.stdout.flush()  # so that the report comes last where both streams go to one file
            _print_failure(error)
            if args.schedule is not None:
                print(f"vcollect run: --schedule {args.schedule} repeats this order", file=sys.stderr)
            if args.max_restarts:
                print(NO_RESTART, file=sys.stderr)
            code = 1  # as torchrun, whatever the rank's own code
    return code


def _print_failure(error: BaseException) -> None:
    if isinstance(error, SystemExit):
        print(f"vcollect run: {error}", file=sys.stderr)
    else:
        traceback.print_exception(type(error), error, without_launchers(error))
