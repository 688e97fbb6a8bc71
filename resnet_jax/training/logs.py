"""`training_log.csv` and the TensorBoard scalars: two views of a run's history."""

import contextlib
import dataclasses
import errno
import io
import logging
import math
import os
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from resnet_jax.storage import paths
from resnet_jax.storage.outputs import Recogniser
from resnet_jax.text import printable
from resnet_jax.training import run_files
from resnet_jax.training.history import Epoch

_CSV, _EVENTS, _SKIPPED = "training_log.csv", "tensorboard", "skipped_files.txt"

_TAGS = {
    "train_loss": "train/loss",
    "train_acc": "train/accuracy",
    "lr": "train/lr",
    "val_loss": "val/loss",
    "val_acc": "val/accuracy",
    **{f"val_{name}": f"val/{name}" for name in ("top5", "balanced_accuracy", "macro_f1", "auc")},
    **{f"val_{name}": f"val/{name}" for name in ("mae", "rmse", "r2")},
    "images_per_sec": "speed/images_per_sec",
    "data_wait_percent": "speed/data_wait_percent",
    "epoch_time_s": "speed/epoch_time_s",
}

log = logging.getLogger(__name__)


def has_epochs(workdir: Path) -> bool:
    return (workdir / _CSV).is_file() and (workdir / _CSV).read_bytes().strip().count(b"\n") > 0


class Logs:
    """A log that cannot be written costs a warning, and catches up once it can be."""

    # Not tensorboardX, which imports PyTorch wherever that is installed: six seconds of start-up.

    def __init__(self, workdir: Path, history: Sequence[Epoch]) -> None:
        """Write both anew: after a kill, they may be ahead of the checkpoint, or cut short."""
        self._workdir = workdir
        self._events: Path | None = None
        """The file that holds every epoch so far."""
        self._warned: set[Path] = set()
        self.add_latest(history)

    def add_latest(self, history: Sequence[Epoch]) -> None:
        with self._outliving(path := self._workdir / _CSV):
            _require_ours(path, run_files.is_training_log)
            paths.write_text(path, _csv(history))
        with self._outliving(folder := self._workdir / _EVENTS):
            events, self._events = self._events, None
            if events and events.exists():
                with events.open("ab") as file:
                    file.write(_row(time.time(), history[-1]))
            else:
                events = _write_events(folder, history)
            self._events = events

    def add_skipped(self, skipped: Sequence[str]) -> str | None:
        """Add to the list of unreadable images. Returns a sentence if any is new."""
        if not (lines := set(map(printable, skipped))):
            return None
        with self._outliving(path := self._workdir / _SKIPPED):
            _require_ours(path, run_files.is_skipped_list)
            known = set(path.read_text("utf-8", "replace").splitlines() if path.exists() else ())
            if not lines <= known:
                paths.write_text(path, "".join(f"{line}\n" for line in sorted(known | lines)))
                return f"Unreadable images skipped so far: {len(known | lines):,}, listed in {path}"
        return None

    @contextlib.contextmanager
    def _outliving(self, path: Path) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if path not in self._warned:
                log.warning(f"Cannot write to {path}: {error.strerror}. The run goes on.")
            self._warned.add(path)


def _require_ours(path: Path, recognise: Recogniser) -> None:
    if os.path.lexists(path) and not run_files.is_ours(path, recognise):
        raise OSError(errno.EEXIST, "Something else has that name")


def _csv(history: Sequence[Epoch]) -> str:
    """Every log has the columns up to `step`, and then those of its task."""
    known = {name for row in history for name in row.metrics()}
    names = [f.name for f in dataclasses.fields(Epoch) if f.default is not None or f.name in known]
    lines = [",".join(names)]
    for row in history:
        values = (math.nan if (value := getattr(row, name)) is None else value for name in names)
        lines.append(",".join(f"{v:#.9g}" if isinstance(v, float) else str(v) for v in values))
    return "\n".join(lines) + "\n"


def _write_events(folder: Path, history: Sequence[Epoch]) -> Path:
    """A new file in place of our earlier ones."""
    folder.mkdir(exist_ok=True)
    earlier = list(filter(run_files.is_events, folder.iterdir()))
    when = time.time() - sum(row.epoch_time_s for row in history)
    records = [_event(when, file_version="brain.Event:2")]
    records += [_row(when := when + row.epoch_time_s, row) for row in history]
    paths.write_bytes(path := folder / f"events.out.tfevents.{time.time_ns()}", b"".join(records))
    for old in earlier:
        old.unlink()
    return path


def _row(when: float, row: Epoch) -> bytes:
    metrics = row.metrics()
    values = [{"tag": tag, "simple_value": metrics[k]} for k, tag in _TAGS.items() if k in metrics]
    return _event(when, step=row.epoch, summary={"value": values})


def _event(when: float, **fields: Any) -> bytes:
    record = io.BytesIO()
    RecordWriter(record).write(Event(wall_time=when, **fields).SerializeToString())
    return record.getvalue()
