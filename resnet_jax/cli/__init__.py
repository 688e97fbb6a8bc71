"""The command line: arguments in, text out.

A command's module imports JAX only inside `run`, so that `--help` and a config error are instant.
"""

import os
import signal
import sys
from collections.abc import Sequence

from resnet_jax.cli import (
    bench,
    compare,
    data,
    hardware,
    output,
    profile,
    report,
    sweep,
    train,
    tune,
    weights,
)
from resnet_jax.cli.parser import Parser, version
from resnet_jax.errors import Error, InputError, Interrupted
from resnet_jax.runtime import console, gpu_check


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
        with output.delivered():
            status = _run(argv)
    except BrokenPipeError:  # as in `predict ... | head`
        console.discard(sys.stdout)
        return 128 + signal.SIGPIPE
    except Error as error:
        return output.fail(str(error), status or error.exit_status, as_json=False)
    return status


def _run(argv: Sequence[str]) -> int:
    try:
        args = build_parser().parse_args(argv)
    except InputError as error:
        return output.fail(str(error), error.exit_status, as_json="--json" in argv)
    except SystemExit:  # after --help or --version
        return 0

    # XLA's errors are shown. Its warnings are pages of internals on faults that it recovers from.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    console.show_log_messages()
    gpu_check.hide_missing_driver()
    try:
        return args.run(args)
    except Error as error:
        return output.fail(str(error), error.exit_status, as_json=args.json)
    except KeyboardInterrupt:
        message = "Stopped by Ctrl-C. Nothing is lost: run the same command again."
        return output.fail(message, Interrupted.exit_status, as_json=args.json)
