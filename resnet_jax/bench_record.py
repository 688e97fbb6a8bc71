"""What every benchmark's record has, and keeping it when a job's time limit may come at any moment.

A benchmark yields its whole record after each measurement.
"""

import contextlib
import dataclasses
import logging
from collections.abc import Generator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from resnet_jax import cli
from resnet_jax.config import Config, public_settings
from resnet_jax.errors import Interrupted
from resnet_jax.records import Machine, Record, Settings, now
from resnet_jax.storage import paths
from resnet_jax.text import first_few

_MOST_NAMED = 8

log = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Benchmark(Record):
    benchmark: str
    settings: Settings
    custom_parts: list[str] = field(default_factory=list)
    """The user's own code that ran, as in `Config.custom_parts`."""
    results: Sequence[Any]
    """Ours first."""
    not_measured: list[str] = field(default_factory=list)
    """What an unfinished run lacks. With any, it is not rated against a baseline."""

    @property
    def system(self) -> Machine:
        """With PyTorch's version, which only its own results know."""
        found = [str(r.details["torch"]) for r in self.results if "torch" in r.details]
        torch = {"torch": found[0]} if found else {}
        return dataclasses.replace(self.machine, versions=self.machine.versions | torch)


B = TypeVar("B", bound=Benchmark)
Progress = Generator[B, None, None]


def conditions(config: Config, machine: Machine) -> dict[str, Any]:
    """The fields of a `Benchmark` that say how it was measured."""
    settings, parts = public_settings(config), list(config.custom_parts)
    return {"date": now(), "machine": machine, "settings": settings, "custom_parts": parts}


def whole_machine() -> Machine:
    """In a subprocess, since it starts JAX."""
    import jax

    from resnet_jax.gpu.devices import data_mesh
    from resnet_jax.gpu.machine import describe_machine

    data_mesh(1, 1)  # it explains a back end that cannot start
    return describe_machine(data_mesh(jax.device_count()))


def unfinished(not_measured: Sequence[str], run: str = "This run") -> list[str]:
    """A sentence, or none."""
    between = "; " if any("," in name for name in not_measured[:_MOST_NAMED]) else ", "
    missing = first_few(not_measured, _MOST_NAMED, between)
    return [f"{run} is unfinished. Not measured: {missing}."] if not_measured else []


class RecordFile:
    """One run's record in `folder`. Each save replaces the last, whole or not at all."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.path: Path | None = None

    def save_each(self, records: Progress[B]) -> B:
        """Returns the last. After the first, Ctrl-C and `Interrupted` make that come sooner."""
        with contextlib.closing(records):
            latest = next(records)
            try:
                self.save(latest)
                for latest in records:
                    self.save(latest)
            except (KeyboardInterrupt, Interrupted):
                log.warning("Stopped. These are the measurements that were done.")
        return latest

    def save(self, record: Benchmark) -> bool:
        """A full disk does not end the measuring: the tables are still printed."""
        stem = f"{record.benchmark}-{record.date[:19].replace(':', '')}"
        try:
            # Jobs that were submitted together may have the same date.
            self.path = self.path or paths.first_free(
                self._folder, lambda n: f"{stem}-{n + 1}.json" if n else f"{stem}.json"
            )
            self._folder.mkdir(parents=True, exist_ok=True)
            paths.write_bytes(self.path, f"{cli.to_json(record)}\n".encode(), durable=True)
        except OSError as error:
            log.warning(f"Cannot save the record in {self._folder}: {error.strerror}.")
            return False
        return True
