"""The terminal, or whatever stands in for it. All text for people passes through here."""

import contextlib
import io
import logging
import os
import sys
from collections.abc import Iterator
from typing import IO, Any

from rich.console import Console
from rich.text import Text

from resnet_jax.text import printable_message


class LossyStream:
    """Drops what a full disk does not take, and keeps the first such error."""

    def __init__(self, stream: IO[str] | None, *, needs_reader: bool = False) -> None:
        """`stream` is None in a process that was started with it closed."""
        self._stream, self._needs_reader = stream or io.StringIO(), needs_reader
        self.error: OSError | None = None

    def write(self, text: str) -> int:
        encoding = getattr(self._stream, "encoding", None) or "utf-8"
        self._attempt(
            self._stream.write, text.encode(encoding, "backslashreplace").decode(encoding)
        )
        return len(text)

    def flush(self) -> None:
        self._attempt(self._stream.flush)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _attempt(self, call: Any, *arguments: str) -> None:
        try:
            call(*arguments)
        except OSError as error:
            if self._needs_reader and isinstance(error, BrokenPipeError):
                raise
            self.error = self.error or error


def discard(stream: IO[str]) -> None:
    """Send the rest nowhere. Python would try again as it ends, and change the exit status."""
    with contextlib.suppress(OSError), open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class PlainConsole(Console):
    """Prints text as it is, since a file's name may look like markup, and outlives its reader."""

    def __init__(self, *, stderr: bool, quiet: bool = False) -> None:
        # While a bar is shown, `sys.stderr` is Rich's own stand-in.
        log: Any = LossyStream(getattr(sys.stderr, "rich_proxied_file", sys.stderr))
        plain: dict[str, Any] = {"markup": False, "emoji": False, "highlight": False}
        super().__init__(file=log if stderr else None, quiet=quiet, **plain)

    def render_str(self, text: str, **options: Any) -> Text:
        return super().render_str(printable_message(text), **options)

    def on_broken_pipe(self) -> None:
        """Ctrl-C also ends a `tee`. Rich would exit here, with status 1 and before the save."""
        self.quiet = True
        discard(self.file)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        text, style = record.getMessage(), None
        if record.levelno >= logging.WARNING:
            text, style = f"Warning: {text}", "bold yellow"
        PlainConsole(stderr=True).print(text, style=style, soft_wrap=True)


def show_log_messages(level: int = logging.INFO) -> None:
    """For a process of our own, and not for a program that imports us."""
    for package in ("resnet_jax", "input_pipeline"):
        logger = logging.getLogger(package)
        logger.handlers, logger.propagate = [_Handler()], False
        logger.setLevel(level)
    # A full disk, which we report in a sentence, makes Orbax print a traceback for each array.
    for library in ("absl", "asyncio"):
        logging.getLogger(library).setLevel(logging.CRITICAL)
    sys.unraisablehook = _unless_from_a_failed_save


def outlive_the_log() -> None:
    """From now on, no write to standard error fails, not even Python's last."""
    sys.stderr = LossyStream(sys.stderr)


def _unless_from_a_failed_save(report: Any) -> None:
    if str(report.exc_value) != "Event loop is closed":
        sys.__unraisablehook__(report)


def reserve() -> None:
    """From now on only `sys.stdout` leads there. What libraries print goes to standard error."""
    sys.stdout = open(os.dup(1), "w", encoding=sys.stdout.encoding, buffering=1)  # noqa: SIM115
    os.dup2(2, 1)


@contextlib.contextmanager
def reserved() -> Iterator[None]:
    """`reserve`, undone at the end."""
    before = sys.stdout
    reserve()
    with sys.stdout as kept:
        try:
            yield
        finally:
            os.dup2(kept.fileno(), 1)
            sys.stdout = before
