"""The training loop: fetch, step, evaluate, save, log."""

import dataclasses
import time
from pathlib import Path

import jax
import numpy as np
from jax.profiler import StepTraceAnnotation, TraceAnnotation

from input_pipeline.loader import Loader
from resnet_jax.runtime import graphs
from resnet_jax.training.checkpoint import Checkpoints, RunRecord
from resnet_jax.training.display import Display
from resnet_jax.training.divergence import StepWatch, diverged, validates
from resnet_jax.training.evaluation import Evaluator
from resnet_jax.training.feed import Feed
from resnet_jax.training.history import Epoch, should_stop_early
from resnet_jax.training.logs import Logs
from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.state import Totals, TrainState
from resnet_jax.training.step import TrainStep


class Loop:
    """Takes a run from the end of `record.history` to its last epoch, or an early stop."""

    def __init__(self, step: TrainStep, loader: Loader, display: Display) -> None:
        self._step, self._loader, self._display = step, loader, display
        self._schedule = Schedule.of(step.config, loader.steps_per_epoch)
        self._device_schedule = jax.device_put(self._schedule, step.replicated)
        self._no_totals = jax.device_put(Totals(), step.replicated)
        self._evaluate = Evaluator(step)
        self._watch = StepWatch()

    def run(
        self, state: TrainState, record: RunRecord, checkpoints: Checkpoints, workdir: Path
    ) -> RunRecord:
        step, config, per_epoch = self._step, self._step.config, self._loader.steps_per_epoch
        self._first_step, last_step = int(state.step), config.epochs * per_epoch
        state = step.load(state)
        with (
            self._loader.train_windows(self._first_step, last_step, step.plan.window) as windows,
            Feed(windows, step.window_sharding) as feed,
            Logs(workdir) as logs,
        ):
            start = time.perf_counter()
            self._compiled = step.compile(state)
            self._display.say(f"Compiled the step in {time.perf_counter() - start:.1f} s.")

            for epoch in range(len(record.history) + 1, config.epochs + 1):
                state, on_host, row = self._epoch(state, epoch, feed)
                record = dataclasses.replace(record, history=(*record.history, row))
                sound = validates(record.history, config.epochs)
                if sound:
                    with TraceAnnotation("saving"):
                        checkpoints.save(on_host, record)
                logs.add_latest(record.history)
                self._display.row(row)
                if news := logs.add_skipped(self._loader.skipped):
                    self._display.say(news)
                if sound and should_stop_early(record.history, config.early_stopping):
                    break
        return record

    def _epoch(
        self, state: TrainState, epoch: int, feed: Feed
    ) -> tuple[TrainState, TrainState, Epoch]:
        """Train and validate. Returns the loaded state, a copy on the host, and the log's row."""
        step, config, per_epoch = self._step, self._step.config, self._loader.steps_per_epoch
        start, feed.starved_seconds = time.perf_counter(), 0.0
        state = self._train_epoch(state, epoch, feed)
        totals = jax.device_get(state.totals)
        train_seconds = time.perf_counter() - start

        trees = step.trees(state)
        on_host = jax.device_get(trees)
        if not (totals.steps and all(np.isfinite(x).all() for x in jax.tree.leaves(on_host))):
            raise diverged(epoch * per_epoch, int(on_host.latest.nonfinite_steps))
        with TraceAnnotation("evaluation"):
            scores = self._evaluate(trees.params, trees.batch_stats, self._loader)

        row = Epoch(
            epoch=epoch,
            lr=float(self._schedule.rate(epoch * per_epoch - 1, np)),
            train_loss=float(totals.loss / totals.steps),
            train_acc=float(100 * totals.accuracy / totals.steps),
            val_loss=scores.loss,
            val_acc=100 * scores.top1,
            epoch_time_s=time.perf_counter() - start,
            images_per_sec=per_epoch * config.batch_size / train_seconds,
            val_top5=100 * scores.top5,
            data_wait_percent=100 * feed.starved_seconds / train_seconds,
            step=epoch * per_epoch,
        )
        return state, on_host, row

    def _train_epoch(self, state: TrainState, epoch: int, feed: Feed) -> TrainState:
        """Dispatch the epoch's steps, and only then wait for the device."""
        config, steps = self._step.config, self._loader.steps_per_epoch
        first, watch = (epoch - 1) * steps, self._watch
        state = state._replace(totals=graphs.overwrite(state.totals, self._no_totals))
        title, later_steps = f"epoch {epoch}/{config.epochs}", (config.epochs - epoch) * steps
        with self._display.progress(title, steps, later_steps, config.batch_size) as show:
            for number in range(first, first + steps):
                if number % self._step.plan.window == 0 or number == self._first_step:
                    report = graphs.copy(state.latest)
                    watch.observe(number, report)
                    with TraceAnnotation("input"):
                        self._compiled.show(*feed.next(report.loss))
                with StepTraceAnnotation("step", step_num=number):
                    state = self._compiled(state, self._device_schedule)
                show(watch.steps_done - first, watch.loss)
            while watch.read_next():
                show(watch.steps_done - first, watch.loss)
        return state
