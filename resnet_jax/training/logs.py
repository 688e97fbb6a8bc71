"""`training_log.csv` and the TensorBoard scalars: two views of a run's history."""

import contextlib
import dataclasses
import errno
import itertools
import logging
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from resnet_jax.storage import paths
from resnet_jax.storage.outputs import Recogniser
from resnet_jax.text import printable
from resnet_jax.training import events, run_files
from resnet_jax.training.events import Scalars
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

    def __init__(
        self,
        workdir: Path,
        history: Sequence[Epoch],
        steps_done: int = 0,
        forward: Callable[[Scalars], None] = lambda row: None,
    ) -> None:
        """Write both anew: after a kill, they may be ahead of the checkpoint, or cut short.

        `forward` gets every row, old and new, each at the step at which it was logged.
        """
        self._workdir, self._steps_done, self._forward = workdir, steps_done, forward
        self._events: Path | None = None
        """The file that holds every row so far."""
        self._lock, self._warned = threading.Lock(), set[Path]()
        self._write_csv(history)
        ends = itertools.accumulate(row.epoch_time_s for row in history)
        began = time.time() - sum(row.epoch_time_s for row in history)
        self._epochs = [_scalars(began + end, row) for end, row in zip(ends, history, strict=True)]
        rows = [_at_its_step(*pair) for pair in zip(self._epochs, history, strict=True)]
        for row in sorted([*self._write_events(), *rows], key=lambda row: row.step):
            forward(row)

    def add_latest(self, history: Sequence[Epoch]) -> None:
        self._write_csv(history)
        self._epochs.append(row := _scalars(time.time(), history[-1]))
        self._forward(_at_its_step(row, history[-1]))
        if not self._append(row):
            self._write_events()

    def add_step(self, row: Scalars) -> None:
        """From any thread."""
        self._steps_done = row.step
        self._forward(row)
        self._append(row)

    def _write_csv(self, history: Sequence[Epoch]) -> None:
        with self._outliving(path := self._workdir / _CSV):
            _require_ours(path, run_files.is_training_log)
            paths.write_text(path, _csv(history))

    def _append(self, row: Scalars) -> bool:
        with self._lock, self._outliving(self._workdir / _EVENTS):
            path, self._events = self._events, None
            if path and path.exists():
                with path.open("ab") as file:
                    file.write(events.encode(row))
                self._events = path
        return bool(self._events)

    def _write_events(self) -> list[Scalars]:
        """A new file in place of our earlier ones. Returns the steps' rows that it kept."""
        steps: dict[int, tuple[Scalars, bytes]] = {}
        with self._lock, self._outliving(folder := self._workdir / _EVENTS):
            folder.mkdir(exist_ok=True)
            earlier = sorted(filter(run_files.is_events, folder.iterdir()))
            for row, record in itertools.chain(*map(events.read, earlier)):
                if run_files.STEP_LOSS in row.values and row.step <= self._steps_done:
                    steps[row.step] = row, record
            records = [events.header(time.time()), *map(events.encode, self._epochs)]
            records += [record for _, record in steps.values()]
            path = folder / f"events.out.tfevents.{time.time_ns()}"
            paths.write_bytes(path, b"".join(records))
            self._events = path
            for old in earlier:
                old.unlink()
        return [row for row, _ in steps.values()]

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


def _scalars(when: float, row: Epoch) -> Scalars:
    """TensorBoard counts these by the epoch."""
    metrics = row.metrics()
    return Scalars(when, row.epoch, {tag: metrics[k] for k, tag in _TAGS.items() if k in metrics})


def _at_its_step(scalars: Scalars, row: Epoch) -> Scalars:
    return Scalars(scalars.when, row.step, scalars.values | {"epoch": row.epoch})
