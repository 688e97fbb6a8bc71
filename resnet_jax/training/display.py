"""What a person sees of a run: a live bar on a terminal, and plain lines anywhere else."""

import contextlib
import time
from collections.abc import Callable, Iterator

from rich.progress import BarColumn, Progress, TextColumn

from resnet_jax.config import Config
from resnet_jax.console import PlainConsole
from resnet_jax.text import format_duration
from resnet_jax.training.history import Epoch

LOG_LINE_SECONDS = 30.0
_BAR_SECONDS = 0.25

_COLUMNS = {
    "epoch": "{0.epoch}",
    "     lr": "{0.lr:.1e}",
    "train loss": "{0.train_loss:.4f}",
    " top-1": "{0.train_acc:.1f}%",
    "val loss": "{0.val_loss:.4f}",
    " top-1 ": "{0.val_acc:.1f}%",
    " top-5": "{0.val_top5:.1f}%",
    "images/s": "{0.images_per_sec:,.0f}",
    "waiting": "{0.data_wait_percent:.0f}%",
    "time s": "{0.epoch_time_s:.1f}",
}


class Display:
    def __init__(self, *, quiet: bool = False) -> None:
        self._console = PlainConsole(stderr=True, quiet=quiet)
        self._has_header = False

    def say(self, text: str) -> None:
        self._console.print(text, soft_wrap=True)

    def row(self, epoch: Epoch) -> None:
        if not self._has_header:
            self.say(" ".join(name.rstrip() for name in _COLUMNS))
            self._has_header = True
        cells = (form.format(epoch).rjust(len(name.rstrip())) for name, form in _COLUMNS.items())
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
