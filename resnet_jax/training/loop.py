"""The training loop: fetch, step, evaluate, save, log, and stop when asked."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

import jax
import numpy as np

from input_pipeline.errors import DataError
from input_pipeline.loader import Loader
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.gpu import graphs
from resnet_jax.gpu.devices import put
from resnet_jax.gpu.tracing import annotate
from resnet_jax.training.compile import TrainStep
from resnet_jax.training.display import Display
from resnet_jax.training.divergence import StepWatch, diverged, require_finite, validates
from resnet_jax.training.evaluate import Evaluator
from resnet_jax.training.history import Epoch
from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.preemption_sync import PreemptionSync
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.record import RunRecord
from resnet_jax.training.resizing import size_in_epoch
from resnet_jax.training.state import Metrics, TrainState
from resnet_jax.training.workfolder import Keeper


class _AskedToStop(Exception):
    """Leaves an epoch between two steps, or between two batches of its validation."""


class Loop:
    """Takes a run from any step to its last epoch, or an early stop. Every process runs it."""

    def __init__(
        self,
        step: TrainStep,
        loader: Loader,
        display: Display,
        keeper: Keeper,
        cluster: Cluster,
        stop: PreemptionHandler,
    ) -> None:
        self._step, self._loader, self._display = step, loader, display
        self._keeper, self._cluster, self._stop = keeper, cluster, stop
        self._schedule = Schedule.of(step.config, loader.steps_per_epoch)
        self._device_schedule = put(self._schedule, step.replicated)
        self._no_totals = put(Metrics(), step.replicated)
        self._evaluate = Evaluator(step)
        self._watch = StepWatch(step.plan.lead)
        self._ballot = PreemptionSync(step.mesh, step.plan.lead)

    def run(self, state: TrainState, record: RunRecord) -> RunRecord:
        """If asked to stop, saves and raises `PreemptionHandler.error`."""
        config = self._step.config
        with (
            self.begun(state, record, config.epochs * self._loader.steps_per_epoch),
            self._keeper.watching(lambda: self._position + record.step_offset),
        ):
            self._announce_memory_plan()
            self._compile()
            with self._stop.guarded():
                try:
                    while not self._record.is_over(config):
                        with annotate("epoch"):
                            self._train_epoch()
                            self._finish_epoch()
                    self._keeper.wait()
                except _AskedToStop:
                    self._save_and_wait()
                    self._cluster.barrier()
                    self._stop.outcome = f"Saved at step {self._position + record.step_offset:,}."
                    raise self._stop.error() from None
                except DataError:
                    if self._cluster.size == 1:
                        self._save_and_wait()
                    raise
        return self._record

    @contextlib.contextmanager
    def begun(self, state: TrainState, record: RunRecord, last: int) -> Iterator[None]:
        """Ready for `advance`, up to step `last`. The profiler drives the loop from here."""
        step = self._step
        self._state, self._record = step.load(state), record
        self._first = self._position = int(state.step)
        with (
            self._loader.train_windows(self._first, last, step.plan.window) as windows,
            Prefetcher(windows, step.window_sharding, self._stop_if_alone) as self._feed,
        ):
            self._compile_start = time.perf_counter()
            self._compiled = step.compile(self._state)
            yield

    def advance(self) -> None:
        """Dispatch one step."""
        number = self._position
        self._keeper.before_step(number + self._record.step_offset, self.drain)
        if number % self._step.plan.window == 0 or number == self._first:
            self._next_window()
        with annotate("step", step=number):
            self._state = self._compiled(self._state, self._device_schedule)
        self._position += 1

    def drain(self) -> None:
        self._state.step.block_until_ready()

    @property
    def starved_seconds(self) -> float:
        return self._feed.starved_seconds

    def without_graphs(self) -> str:
        """Go on with a step whose kernels are launched one by one. Returns its HLO."""
        self._compiled.program = self._step.compile(self._state, graphs=False).program
        return self._compiled.program.as_text() or ""

    def _announce_memory_plan(self) -> None:
        """The banner's last line, which had to wait for the compiler."""
        fit, before = self._compiled.fit, self._record
        self._display.banner({"Memory": str(fit)})
        self._record = before.with_memory_plan(str(fit.plan), self._position + before.step_offset)
        for note in self._record.notes[len(before.notes) :]:
            self._display.say(note)
        self._keeper.describe(self._record)

    def _compile(self) -> None:
        """The other programs too, so that no compiler stands between a signal and the save."""
        config, done = self._step.config, len(self._record.history)
        self._by_size = {config.train_size: self._compiled}
        for size in (size_in_epoch(config, epoch) for epoch in range(done, config.epochs)):
            if size not in self._by_size:
                self._by_size[size] = self._step.at_size(size).compile(self._state)
        self._evaluate.compile()
        jax.block_until_ready(self._step.trees(self._state))
        self._display.say(f"Compiled in {time.perf_counter() - self._compile_start:.1f} s.")

    def _train_epoch(self) -> None:
        """Dispatch what is left of the epoch's steps, and only then wait for the device."""
        config, steps, watch = self._step.config, self._loader.steps_per_epoch, self._watch
        epoch = len(self._record.history) + 1
        first = (epoch - 1) * steps
        if (compiled := self._by_size[size_in_epoch(config, epoch - 1)]) is not self._compiled:
            compiled.take_over(self._compiled)
            self._compiled = compiled
        if self._position == first:
            totals = graphs.overwrite(self._state.totals, self._no_totals)
            self._state = self._state._replace(totals=totals)
        title, later_steps = f"epoch {epoch}/{config.epochs}", (config.epochs - epoch) * steps
        progress = self._display.progress(
            title, steps, later_steps, config.batch_size, self._position - first
        )
        self._clock = time.perf_counter()
        try:
            with progress as show:
                while self._position < first + steps:
                    self.advance()
                    show(watch.steps_done - first, watch.loss)
                while watch.read_next():
                    show(watch.steps_done - first, watch.loss)
        finally:
            self.drain()
            self._read_clock()

    def _next_window(self) -> None:
        report = graphs.copy(self._state.latest)
        self._watch.observe(self._position, report)
        if self._poll() and self._record.validated:
            self._read_clock()
            with annotate("saving"):
                self._keeper.save(self._step.trees(self._state), self._record)
        with annotate("input"):
            self._compiled.show(*self._feed.next(report.loss))

    def _finish_epoch(self) -> None:
        """Validate, log and save."""
        config, record, start = self._step.config, self._record, time.perf_counter()
        trees = self._step.trees(self._state)
        totals = jax.device_get(trees.totals)
        if not totals.steps:
            raise diverged(self._position, int(trees.latest.nonfinite_steps))
        with annotate("evaluation"):
            scores = self._evaluate(
                trees.params, trees.batch_stats, self._loader, self._poll, self._stop_if_alone
            )
        if not np.isfinite(scores.loss):
            require_finite(jax.device_get(trees))

        row = Epoch(
            epoch=len(record.history) + 1,
            lr=float(self._schedule.rate(self._position - 1, np)),
            train_loss=float(totals.loss / totals.steps),
            train_acc=float(100 * totals.accuracy / totals.steps),
            val_loss=scores.loss,
            val_acc=100 * scores.top1,
            epoch_time_s=record.train_seconds + time.perf_counter() - start,
            images_per_sec=record.steps_per_epoch * config.batch_size / record.train_seconds,
            val_top5=100 * scores.top5,
            data_wait_percent=100 * record.starved_seconds / record.train_seconds,
            step=self._position + record.step_offset,
        )
        self._record = record = dataclasses.replace(
            record, history=(*record.history, row), train_seconds=0.0, starved_seconds=0.0
        )
        sound = validates(record.history, config.epochs)
        skipped = [line for lines in self._cluster.collect(self._loader.skipped) for line in lines]
        news = self._keeper.log_epoch(record, skipped)
        if sound:
            with annotate("saving"):
                self._keeper.save(trees, record)
        self._display.row(row)
        if news:
            self._display.say(news)

    def _poll(self) -> bool:
        """Leave the epoch if any process was asked to stop. Returns whether to save."""
        stop, save = self._ballot.vote(bool(self._stop.reason()), self._keeper.save_is_due())
        if stop:
            raise _AskedToStop
        return save

    def _stop_if_alone(self) -> None:
        """With no peer to keep in step with, a stalled file system need not hold up the save."""
        if self._cluster.size == 1 and self._stop.reason():
            raise _AskedToStop

    def _read_clock(self) -> None:
        now, record = time.perf_counter(), self._record
        self._record = dataclasses.replace(
            record,
            train_seconds=record.train_seconds + now - self._clock,
            starved_seconds=record.starved_seconds + self._feed.starved_seconds,
        )
        self._clock, self._feed.starved_seconds = now, 0.0

    def _save_and_wait(self) -> None:
        self._keeper.save(self._step.trees(self._state), self._record)
        self._keeper.wait()
