"""A run's checkpoints, in `checkpoints/<step>/`: its state, and the record of how it got there."""

import contextlib
import dataclasses
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resnet_jax.errors import InputError, RunError, refuse_newer
from resnet_jax.storage import store
from resnet_jax.training import checkpoint_manager
from resnet_jax.training.record import RunRecord
from resnet_jax.training.state import TrainState, from_stored, to_stored

FORMAT_VERSION = 3
FOLDER = "checkpoints"


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


class Checkpoints:
    """For one process alone, which holds the work folder's lock if it writes."""

    def __init__(
        self, workdir: Path, write: Callable[..., None] = checkpoint_manager.write
    ) -> None:
        self._workdir, self._folder, self._write = workdir, workdir.absolute() / FOLDER, write

    def newest_first(self) -> list[Path]:
        return list(checkpoint_manager.checkpoints_in(self._folder).values())[::-1]

    def save(self, state: TrainState, record: RunRecord) -> bool:
        """Save NumPy trees, then drop what is no longer needed. False if there was nothing new."""
        name = str(state.step + record.step_offset)
        if state.step == (len(record.history) + 1) * record.steps_per_epoch:
            name += checkpoint_manager.UNVALIDATED
        if name == "0" or (self._folder / name).exists():
            return False
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
        self._write(
            self._folder / name, to_stored(state, FORMAT_VERSION), fields, _best_step(record)
        )
        return True

    def prune(self, record: RunRecord) -> None:
        checkpoint_manager.prune(self._folder, _best_step(record))

    def read_record(self, folder: Path) -> RunRecord:
        """Raises `DamagedError` if any file of the checkpoint is not as it was written."""
        return RunRecord.from_json(self._read(folder, verify=True)[1])

    def newest_record(self) -> RunRecord | None:
        """Of the newest checkpoint that is whole."""
        for folder in self.newest_first():
            with contextlib.suppress(DamagedError):
                return self.read_record(folder)
        return None

    def restore(self, folder: Path, like: TrainState) -> TrainState:
        """The state, as NumPy trees of the structure and shapes of `like`."""
        version, _ = self._read(folder, verify=False)
        try:
            stored = checkpoint_manager.read(folder.absolute())
        except Exception as error:  # Orbax has no type of its own for unreadable files
            if version == 1:
                raise DamagedError(store.cause(error)) from None
            raise RunError(
                f"{folder} is whole, but Orbax cannot read it: {store.cause(error)}"
            ) from None
        return from_stored(stored, like, version)

    def set_aside(self, folder: Path) -> Path:
        return store.set_aside(folder, self._workdir)

    def _read(self, folder: Path, *, verify: bool) -> tuple[int, dict[str, Any]]:
        """The format version and the record's fields."""
        has_manifest = (folder / store.MANIFEST).exists()
        try:
            fields = json.loads((folder / "run" / "metadata").read_bytes())
            version = fields.pop("format_version")
            refuse_newer(folder, version, FORMAT_VERSION)
            if verify and (has_manifest or version > 1) and (damage := store.damage(folder)):
                raise DamagedError(damage)
            RunRecord.from_json(fields)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError("run/metadata is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError("run/metadata is garbled") from None
        except OSError as error:  # says nothing of the checkpoint, so it stays where it is
            raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
        return version, fields


def _best_step(record: RunRecord) -> int | None:
    return record.best.step if record.best else None
