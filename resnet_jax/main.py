"""The program's entry: signals, and the table of commands.

`python -m resnet_jax.main ARGS` is the train command. A command's module imports JAX only inside
its `run`, so that `--help` and a config error are instant.
"""

import argparse
import contextlib
import functools
import gc
import importlib
import json
import os
import signal
import sys
from collections.abc import Sequence

from resnet_jax.cluster import tasks
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.errors import Error, Interrupted
from resnet_jax.gpu.host_heap import keep_freed_memory

_COMMANDS = {
    "training.command": ("train",),
    "sweep.command": ("sweep", "report"),
    "inference.command": ("evaluate", "predict", "export"),
    "training.data_command": ("data",),
    "profiling.command": ("profile", "analyze"),
    "benchmark.command": ("bench",),
    "benchmark.compare_command": ("compare",),
    "tuning.command": ("tune",),
    "hardware.command": ("hardware",),
}
"""Each module's `add_parser` adds these, in the order of `--help`."""


def launch(argv: Sequence[str] | None = None) -> int:
    """Run a command as the process's one job."""
    argv = sys.argv[1:] if argv is None else argv
    keep_freed_memory()
    preemption = PreemptionHandler(functools.partial(_report, "--json" in argv))
    if trains := next(iter(argv), None) in ("train", "sweep"):
        preemption.watch()
    from resnet_jax import console  # only now: a signal may come while it loads

    if trains:
        console.reserve()
        gc.set_threshold(100_000)  # or collections take a sixth of the imports and the tracing
    console.outlive_the_log()
    status = main(argv)
    if trains:
        preemption.settle(status)
    return status


def main(argv: Sequence[str]) -> int:
    """Returns the exit status. It can be called in a process that goes on."""
    from resnet_jax import cli, console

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


def build_parser(command: str | None = None) -> argparse.ArgumentParser:
    """For a known `command`, only its own module is imported."""
    from resnet_jax import cli

    parser = cli.Parser(
        prog="resnet-jax",
        description="Train ResNets fast, and measure the GPU that does it.",
        epilog="Each command has its own --help. To begin: resnet-jax train --config demo",
    )
    parser.add_argument("--version", action="version", version=f"%(prog)s {cli.version()}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    for module in [name for name, adds in _COMMANDS.items() if command in adds] or _COMMANDS:
        importlib.import_module(f"resnet_jax.{module}").add_parser(commands)
    return parser


def _run(argv: Sequence[str]) -> int:
    from resnet_jax import cli, console
    from resnet_jax.gpu import wheels
    from resnet_jax.gpu.cpu_fallback import hide_missing_driver
    from resnet_jax.tabular import command as tables

    # XLA's errors are shown. Its warnings are pages of internals on faults that it recovers from.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    command, as_json = next(iter(argv), None), "--json" in argv
    try:
        try:
            args = build_parser(command).parse_args(argv)
        except SystemExit:  # after --help or --version
            return 0
        console.show_log_messages()
        hide_missing_driver()
        wheels.warn_if_mixed()
        wheels.use_their_compiler()
        return (tables.run_for(command, args) or args.run)(args)
    except Error as error:
        return cli.fail(str(error), error.exit_status, as_json=as_json)
    except KeyboardInterrupt:
        message = "Stopped by Ctrl-C. Nothing is lost: run the same command again."
        return cli.fail(message, Interrupted.exit_status, as_json=as_json)


def _report(as_json: bool, message: str, status: int) -> None:
    """As `cli.fail`, but with no import or lock that the main thread could be holding."""
    past_the_bar = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        os.write(2, f"{past_the_bar}resnet-jax: {message}\n".encode(errors="backslashreplace"))
    if as_json and tasks.is_leader():
        result = json.dumps({"error": message, "exit_status": status})
        os.write(sys.stdout.fileno(), f"{result}\n".encode())


if __name__ == "__main__":
    sys.exit(launch(["train", *sys.argv[1:]]))
