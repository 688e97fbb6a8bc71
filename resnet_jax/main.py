"""The program's entry. `python -m resnet_jax.main ARGS` is the train command."""

import contextlib
import functools
import json
import os
import sys
from collections.abc import Sequence

from resnet_jax.cluster import tasks
from resnet_jax.cluster.preemption import PreemptionHandler


def launch(argv: Sequence[str] | None = None) -> int:
    """Run a command as the process's one job."""
    argv = sys.argv[1:] if argv is None else argv
    if not {"train", "sweep"} & set(argv[:1]):
        return main(argv)
    stop = PreemptionHandler(functools.partial(_report, "--json" in argv))
    stop.watch()
    from resnet_jax import console

    console.reserve()
    status = main(argv)
    stop.settle(status)
    return status


def main(argv: Sequence[str] | None = None) -> int:
    from resnet_jax import commands, console  # only now: a signal may come while they load

    console.outlive_the_log()
    return commands.main(argv)


def _report(as_json: bool, message: str, status: int) -> None:
    """As `cli.output.fail`, but with no import or lock that the main thread could be holding."""
    past_the_bar = "\r\x1b[K\x1b[?25h" if os.isatty(2) else ""
    with contextlib.suppress(OSError):  # the log may be on the disk that is full
        os.write(2, f"{past_the_bar}resnet-jax: {message}\n".encode(errors="backslashreplace"))
    if as_json and tasks.is_leader():
        result = json.dumps({"error": message, "exit_status": status})
        os.write(sys.stdout.fileno(), f"{result}\n".encode())


if __name__ == "__main__":
    sys.exit(launch(["train", *sys.argv[1:]]))
