"""`training_log.csv` and the TensorBoard scalars: two views of a run's history."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import Self

from tensorboardX import SummaryWriter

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
    def __init__(self, workdir: Path) -> None:
        self._workdir = workdir
        folder = workdir / "tensorboard"
        # Files are named by the second, so a prompt restart would overwrite the one before.
        suffix = f".{len(list(folder.glob('events.*')))}"
        self._events = SummaryWriter(str(folder), filename_suffix=suffix, flush_secs=5)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._events.close()

    def add_latest(self, history: Sequence[Epoch]) -> None:
        write_csv(self._workdir, history)
        for column, tag in _TAGS.items():
            self._events.add_scalar(tag, getattr(history[-1], column), history[-1].epoch)
        self._events.flush()
