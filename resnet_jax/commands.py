"""The command line: arguments in, text out.

A command's module imports JAX only inside `run`, so that `--help` and a config error are instant.
"""

import os
import signal
import sys
from collections.abc import Sequence

from resnet_jax import cli, console
from resnet_jax.benchmark import command as bench
from resnet_jax.benchmark import compare_command as compare
from resnet_jax.errors import Error, InputError, Interrupted
from resnet_jax.gpu import check as gpu_check
from resnet_jax.hardware import command as hardware
from resnet_jax.inference import command as weights
from resnet_jax.parser import Parser, version
from resnet_jax.profiling import command as profile
from resnet_jax.sweep import command as sweep
from resnet_jax.sweep import report_command as report
from resnet_jax.training import command as train
from resnet_jax.training import data_command as data
from resnet_jax.tuning import command as tune


def build_parser() -> Parser:
    parser = Parser(
        prog="resnet-jax",
        description="Train ResNets fast, and measure the GPU that does it.",
        epilog="Each command has its own --help. To begin: resnet-jax train --config demo",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {version()}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    train.add_parser(commands)
    sweep.add_parser(commands)
    weights.add_parser(commands)
    data.add_parser(commands)
    profile.add_parser(commands)
    report.add_parser(commands)
    bench.add_parser(commands)
    compare.add_parser(commands)
    tune.add_parser(commands)
    hardware.add_parser(commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    status = 0
    try:
        with cli.delivered():
            status = _run(argv)
    except BrokenPipeError:  # as in `predict ... | head`
        console.discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except Error as error:
        return cli.fail(str(error), status or error.exit_status, as_json=False)
    return status


def _run(argv: Sequence[str]) -> int:
    try:
        args = build_parser().parse_args(argv)
    except InputError as error:
        return cli.fail(str(error), error.exit_status, as_json="--json" in argv)
    except SystemExit:  # after --help or --version
        return 0

    # XLA's errors are shown. Its warnings are pages of internals on faults that it recovers from.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    console.show_log_messages()
    gpu_check.hide_missing_driver()
    try:
        return args.run(args)
    except Error as error:
        return cli.fail(str(error), error.exit_status, as_json=args.json)
    except KeyboardInterrupt:
        message = "Stopped by Ctrl-C. Nothing is lost: run the same command again."
        return cli.fail(message, Interrupted.exit_status, as_json=args.json)
