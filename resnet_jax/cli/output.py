"""Messages go to standard error; standard output holds a command's result and nothing else."""

import contextlib
import dataclasses
import json
import math
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from resnet_jax.errors import RunError
from resnet_jax.runtime.console import LossyStream, PlainConsole, discard
from resnet_jax.runtime.text import printable


def console(*, stderr: bool = False) -> Console:
    return PlainConsole(stderr=stderr)


def print_lines(lines: Iterable[str]) -> None:
    for line in lines:
        print(printable(line))


@contextlib.contextmanager
def delivered() -> Iterator[None]:
    """Around a command. If standard output is full, the command's files are still written."""
    stream: Any = LossyStream(sys.stdout, needs_reader=True)
    try:
        with contextlib.redirect_stdout(stream):
            yield
    finally:
        stream.flush()
        if stream.error:
            discard(stream)
    if stream.error:
        raise RunError(
            f"Cannot write the result to standard output: {stream.error.strerror}. Make room, or "
            "send it elsewhere, and run the same command again."
        )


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
    console(stderr=True).print(f"resnet-jax: {message}", style="bold red", soft_wrap=True)
    if as_json:
        print(to_json({"error": message, "exit_status": status}))
    return status
