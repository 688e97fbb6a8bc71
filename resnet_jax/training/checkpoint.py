"""A run's checkpoints, each a sealed Orbax checkpoint under `checkpoints/<step>/`."""

import contextlib
import dataclasses
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from resnet_jax.errors import InputError, RunError, refuse_newer
from resnet_jax.storage import checksums, paths
from resnet_jax.training import orbax_files, run_files
from resnet_jax.training.record import RunRecord
from resnet_jax.training.state import TrainState, from_stored, to_stored

FORMAT_VERSION = 3
FOLDER = "checkpoints"
KEEP_LATEST = 2

_UNVALIDATED = "-unvalidated"
"""Marks a stop between an epoch's last step and its validation, whose save has the same step."""
_NAME = re.compile(run_files.STEP)
_SCRAP = ".partial"


class DamagedError(Exception):
    """Says what is wrong with a checkpoint."""


class Checkpoints:
    """For one process alone, which holds the work folder's lock if it writes."""

    def __init__(self, workdir: Path, write: Callable[..., None] = orbax_files.write) -> None:
        self._workdir, self._folder, self._write = workdir, workdir / FOLDER, write

    def newest_first(self) -> list[Path]:
        names = filter(None, (_NAME.fullmatch(path.name) for path in self._folder.glob("*")))
        ordered = sorted(names, key=lambda name: (int(name[1]), not name[2]), reverse=True)
        return list(filter(run_files.is_checkpoint, (self._folder / name[0] for name in ordered)))

    def save(self, state: TrainState, record: RunRecord) -> bool:
        """Save NumPy trees, then drop what is no longer needed. False if there was nothing new."""
        unvalidated = state.step == (len(record.history) + 1) * record.steps_per_epoch
        final = (
            self._folder / f"{state.step + record.step_offset}{_UNVALIDATED * bool(unvalidated)}"
        )
        if final.name == "0" or final.exists():
            return False
        fields = {"format_version": FORMAT_VERSION, **dataclasses.asdict(record)}
        partial = final.with_suffix(_SCRAP)
        try:
            self._folder.mkdir(exist_ok=True)
            self._sweep()
            self._write(partial, to_stored(state), fields)
            checksums.seal_and_rename(partial, final)
        except OSError as error:
            self._sweep()  # what Orbax's other writers add after this goes with the next save
            raise RunError(
                f"Cannot save to {self._folder}: {_cause(error)}. The checkpoint before this one "
                "is whole. Make room, or check the quota, and run the same command again."
            ) from None
        self.prune(record)
        return True

    def prune(self, record: RunRecord) -> None:
        best = str(record.best.step) if record.best else None
        for folder in self.newest_first()[KEEP_LATEST:]:
            if folder.name != best and not checksums.has_additions(folder):
                folder.rename(folder.with_suffix(_SCRAP))  # half of it must not pass for a whole
        self._sweep()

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
            stored = orbax_files.read(folder)
        except Exception as error:  # Orbax has no type of its own for unreadable files
            if version == 1:
                raise DamagedError(_cause(error)) from None
            raise RunError(
                f"{folder} is whole, but Orbax cannot read it: {_cause(error)}"
            ) from None
        return from_stored(stored, like, version)

    def set_aside(self, folder: Path) -> Path:
        (damaged := self._workdir / "damaged").mkdir(exist_ok=True)
        place = paths.first_free(damaged, lambda n: f"{folder.name}.{n}" if n else folder.name)
        return folder.rename(place)

    def _read(self, folder: Path, *, verify: bool) -> tuple[int, dict[str, Any]]:
        """The format version and the record's fields."""
        sealed = (folder / checksums.SEAL).exists()
        try:
            fields = json.loads((folder / "run" / "metadata").read_bytes())
            version = fields.pop("format_version")
            refuse_newer(folder, version, FORMAT_VERSION)
            if verify and (sealed or version > 1) and (damage := checksums.damage(folder)):
                raise DamagedError(damage)
            RunRecord.from_json(fields)
        except (FileNotFoundError, NotADirectoryError):
            raise DamagedError("run/metadata is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError):
            raise DamagedError("run/metadata is garbled") from None
        except OSError as error:  # says nothing of the checkpoint, so it stays where it is
            raise InputError(f"Cannot read {error.filename or folder}: {error.strerror}.") from None
        return version, fields

    def _sweep(self) -> None:
        for path in self._folder.glob(f"*{_SCRAP}*"):
            if re.fullmatch(run_files.SCRAP, path.name) and run_files.is_scrap(path):
                shutil.rmtree(path, ignore_errors=True)


def _cause(error: Exception) -> str:
    text = getattr(error, "strerror", None) or str(error)
    known = re.search("No space left on device|Disk quota exceeded|File too large", text)
    return known[0] if known else text.partition("\n")[0][:200] or type(error).__name__
