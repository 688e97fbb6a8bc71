"""`training_log.csv` and the TensorBoard scalars: two views of a run's history."""

import dataclasses
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from resnet_jax.runtime.paths import write_text
from resnet_jax.training.history import Epoch

_TAGS = {
    "train_loss": "train/loss",
    "train_acc": "train/accuracy",
    "lr": "train/lr",
    "val_loss": "val/loss",
    "val_acc": "val/accuracy",
    "val_top5": "val/top5",
    "images_per_sec": "speed/images_per_sec",
    "data_wait_percent": "speed/data_wait_percent",
    "epoch_time_s": "speed/epoch_time_s",
}


def write_csv(workdir: Path, history: Sequence[Epoch]) -> None:
    lines = [",".join(field.name for field in dataclasses.fields(Epoch))]
    for row in history:
        values = dataclasses.astuple(row)
        lines.append(",".join(f"{v:#.9g}" if isinstance(v, float) else str(v) for v in values))
    write_text(workdir / "training_log.csv", "\n".join(lines) + "\n")


class Logs:
    # Not tensorboardX, which imports PyTorch wherever that is installed: six seconds of start-up.

    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        folder = workdir / "tensorboard"
        folder.mkdir(exist_ok=True)
        self._events = RecordWriter((folder / f"events.out.tfevents.{time.time_ns()}").open("xb"))
        self._write(file_version="brain.Event:2")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()

    def add_latest(self, history: Sequence[Epoch]) -> None:
        write_csv(self._workdir, history)
        row = history[-1]
        values = [{"tag": tag, "simple_value": getattr(row, name)} for name, tag in _TAGS.items()]
        self._write(step=row.epoch, summary={"value": values})

    def add_skipped(self, skipped: Sequence[str]) -> str | None:
        """Add to the list of unreadable images. Returns a sentence if any is new."""
        path = self._workdir / "skipped_files.txt"
        known = set(path.read_text("utf-8").splitlines()) if path.exists() else set()
        # A file's name may hold any bytes, line breaks included.
        lines = {
            " ".join(s.encode(errors="backslashreplace").decode().split("\n")) for s in skipped
        }
        if lines <= known:
            return None
        write_text(path, "".join(f"{line}\n" for line in sorted(known | lines)))
        return f"Unreadable images skipped so far: {len(known | lines):,}, listed in {path}"

    def _write(self, **fields: Any) -> None:
        self._events.write(Event(wall_time=time.time(), **fields).SerializeToString())
        self._events.flush()
