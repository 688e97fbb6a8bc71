"""What a person sees of a run: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TextColumn

from resnet_jax.config import Config
from resnet_jax.console import PlainConsole
from resnet_jax.text import format_duration
from resnet_jax.training.history import CRITERIA, Epoch

LOG_LINE_SECONDS = 30.0
_BAR_SECONDS = 0.25

_COLUMNS = {
    "epoch": ("epoch", "{:.0f}"),
    "lr": ("     lr", "{:.1e}"),
    "train_loss": ("train loss", "{:.4f}"),
    "train_acc": (" top-1", "{:.1f}%"),
    "val_loss": ("val loss", "{:.4f}"),
    "val_acc": (" top-1", "{:.1f}%"),
    "val_top5": (" top-5", "{:.1f}%"),
    "val_balanced_accuracy": ("bal acc", "{:.1f}%"),
    "val_macro_f1": ("    F1", "{:.1f}%"),
    "val_auc": ("   AUC", "{:.1f}%"),
    "val_mae": ("      MAE", "{:.4g}"),
    "val_r2": ("     R2", "{:.3f}"),
    "images_per_sec": ("images/s", "{:,.0f}"),
    "data_wait_percent": ("waiting", "{:.0f}%"),
    "epoch_time_s": ("time s", "{:.1f}"),
}


def _columns(row: Epoch, task: str, best_by: str) -> list[str]:
    """As many as 80 characters hold, with the one that picks the best epoch. The log has all."""
    usual = {
        "classes": ["val_acc", "val_top5" if row.val_top5 is not None else "val_balanced_accuracy"],
        "multilabel": ["val_macro_f1", "val_auc"],
        "regression": ["val_mae", "val_r2"],
    }[task]
    if (decides := CRITERIA[best_by].column) not in (*usual, "val_loss"):
        usual = [usual[0], decides] if task == "classes" else [*usual, decides]
    train = ["train_loss", "train_acc"] if task == "classes" else ["train_loss"]
    speed = ["images_per_sec", "data_wait_percent", "epoch_time_s"]
    return ["epoch", "lr", *train, "val_loss", *usual, *speed]


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = PlainConsole(stderr=True, quiet=quiet)
        self._columns: list[str] = []

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def row(self, epoch: Epoch, task: str, best_by: str) -> None:
        if not self._columns:
            self._columns = _columns(epoch, task, best_by)
            self.say(" ".join(_COLUMNS[name][0] for name in self._columns))
        metrics, cells = epoch.metrics(), []
        for name in self._columns:
            heading, form = _COLUMNS[name]
            cells.append(
                (form.format(metrics[name]) if name in metrics else "-").rjust(len(heading))
            )
        self.say(" ".join(cells))

    @contextlib.contextmanager
    def progress(
        self, config: Config, epoch: int, steps: int, first: int
    ) -> Iterator[Callable[[int, float | None], None]]:
        """Show an epoch from step `first`. Call the result with the steps done and the loss."""
        title, before = f"epoch {epoch + 1}/{config.epochs}", epoch * steps
        live = self._console.is_terminal
        bar = Progress(
            TextColumn(title),
            BarColumn(None),
            TextColumn("{task.description}"),
            console=self._console,
            auto_refresh=False,  # its thread would compete with the step for the interpreter
            transient=True,
            redirect_stdout=False,
        )
        task = bar.add_task("", total=steps)
        start = shown = time.perf_counter()
        latest = first

        def update(done: int, loss: float | None) -> None:
            nonlocal shown, latest
            now = time.perf_counter()
            if done <= latest or now - shown < (_BAR_SECONDS if live else LOG_LINE_SECONDS):
                return
            shown, latest, rate = now, done, (done - first) / (now - start)
            left = format_duration((config.epochs * steps - done) / rate)
            speed = f"{rate * config.batch_size:,.0f} images/s"
            parts = [f"{done - before}/{steps}", speed, f"{left} left"]
            text = "  ".join(parts + ([] if loss is None else [f"loss {loss:.3f}"]))
            if live:
                bar.update(task, completed=done - before, description=text, refresh=True)
            else:
                self.say(f"{title}  {text}")

        with bar if live else contextlib.nullcontext():
            yield update
