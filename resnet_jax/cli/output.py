"""Messages go to standard error; standard output holds a command's result and nothing else."""

import contextlib
import dataclasses
import json
import logging
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from resnet_jax.report.document import printable
from resnet_jax.runtime import gpu_check
from resnet_jax.runtime.console import PlainConsole


def console(*, stderr: bool = False) -> Console:
    return PlainConsole(stderr=stderr)


def _lines(text: str) -> str:
    return "\n".join(map(printable, text.split("\n")))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        warning = record.levelno >= logging.WARNING
        text = "Warning: " * warning + record.getMessage()
        console(stderr=True).print(
            _lines(text), style="bold yellow" if warning else None, soft_wrap=True
        )


def show_log_messages() -> None:
    for package in ("resnet_jax", "input_pipeline"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(logging.INFO)
    # A full disk, which we report in a sentence, makes Orbax print a traceback for each array.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    gpu_check.hide_missing_driver()
    sys.unraisablehook = _unless_from_a_failed_save


def _unless_from_a_failed_save(report: Any) -> None:
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(line.encode(errors="backslashreplace").decode())  # a file's name may be any bytes


@contextlib.contextmanager
def progress(title: str, total: int) -> Iterator[Callable[[], None]]:
    """A bar on a terminal, or else ten lines for a long job. Call the result for each item."""
    errors = console(stderr=True)
    columns = (TextColumn(title), BarColumn(None), MofNCompleteColumn(), TimeRemainingColumn())
    bar = Progress(*columns, console=errors, transient=True, refresh_per_second=4)
    task, done = bar.add_task("", total=total), 0

    def advance() -> None:
        nonlocal done
        done += 1
        if done % 64 == 0:
            bar.update(task, completed=done)
        if not errors.is_terminal and total >= 10_000 and done % (total // 10) == 0:
            errors.print(f"{title} {done:,}/{total:,}")

    with bar if errors.is_terminal else contextlib.nullcontext():
        yield advance


def to_json(record: Any) -> str:
    """Strict JSON: a number that is not finite becomes null."""

    def clean(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: clean(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [clean(item) for item in value]
        return None if isinstance(value, float) and not math.isfinite(value) else value

    fields = record if isinstance(record, dict) else dataclasses.asdict(record)
    return json.dumps(clean(fields), indent=2)


def fail(message: str, status: int, *, as_json: bool) -> int:
    console(stderr=True).print(_lines(f"resnet-jax: {message}"), style="bold red", soft_wrap=True)
    if as_json:
        print(to_json({"error": message, "exit_status": status}))
    return status
