"""How the benchmarks keep their results when a job is ended."""

import contextlib
import logging
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from resnet_jax import cli
from resnet_jax.errors import Interrupted
from resnet_jax.storage import paths

log = logging.getLogger(__name__)


class RecordFile:
    """One run's record in `folder`. Each save replaces the last, whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._path: Path | None = None

    def save(self, record: Any) -> None:
        self._write(record)

    def publish(self, record: Any, *, as_json: bool) -> None:
        """The last save, which also makes up for one that a signal cut short."""
        if self._write(record):
            log.info(f"Saved as {self._path}")
        if as_json:
            print(cli.to_json(record))

    def _write(self, record: Any) -> bool:
        """A full disk does not end the measuring: the tables are still printed."""
        text = cli.to_json(record) + "\n"
        try:
            self._path = self._path or self._unused_path(record)
            self._folder.mkdir(parents=True, exist_ok=True)
            paths.write_bytes(self._path, text.encode(), durable=True)
        except OSError as error:
            log.warning(f"Cannot save the record in {self._folder}: {error.strerror}.")
            return False
        return True

    def _unused_path(self, record: Any) -> Path:
        """Jobs that were submitted together may have the same date."""
        stem = f"{record.benchmark}-{record.date[:19].replace(':', '')}"
        return paths.first_free(
            self._folder, lambda n: f"{stem}-{n + 1}.json" if n else f"{stem}.json"
        )


@contextlib.contextmanager
def signals_interrupt(outcome: str) -> Iterator[None]:
    """As Ctrl-C does. The measuring process that is running is ended with it."""

    def stop(number: int, _: object) -> None:
        raise Interrupted(f"Stopped by {signal.Signals(number).name}. {outcome}")

    before = {number: signal.signal(number, stop) for number in (signal.SIGTERM, signal.SIGUSR1)}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
