"""Members on tables: in groups that share a program, and chunks that fit in memory."""

import contextlib
import copy
import dataclasses
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from input_pipeline.resources import usable_memory_bytes
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import allocator, devices
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.gpu.tracing import annotate
from resnet_jax.sweep import records
from resnet_jax.sweep.members import program_of
from resnet_jax.sweep.records import MemberHistory
from resnet_jax.tabular.data import Rows, find_rows, is_constant
from resnet_jax.tabular.epoch import Progress, Report, TableEpoch
from resnet_jax.tabular.states import TableStates
from resnet_jax.text import counted, first_few, format_bytes, format_duration, printable
from resnet_jax.training.history import Epoch
from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.state import stack

_LINE_SECONDS = 5.0
_TABLES_SHOWN, _NAMES_SHOWN = 20, 50
_QUEUED_ON_CPU, _QUEUED_EPOCHS = 0, 2
"""Enough to keep a GPU busy while the host reads a report."""

log = logging.getLogger(__name__)


def rows_in(workdir: Path, configs: list[Config], *, fresh: bool = False) -> list[Rows]:
    """A run that has begun with an identifier or a totals row among its data keeps them."""
    if fresh or not records.is_sweep(workdir):
        return find_rows(configs)
    begun = [(one.data, one.columns) for one in records.read_plan(workdir).members]
    for whole in (False, True):
        with contextlib.suppress(InputError):
            if data_of(runs := find_rows(configs, whole=whole)) == begun:
                return runs
    return find_rows(configs)


def data_of(runs: list[Rows]) -> list[tuple[str, tuple[str, ...]]]:
    """Each one's fingerprint and columns."""
    tables = {id(run.table): run.table for run in runs}
    found = {key: (table.fingerprint(), table.columns) for key, table in tables.items()}
    return [found[id(run.table)] for run in runs]


def train_tables(
    runs: dict[int, Rows], states: TableStates, stop: PreemptionHandler, chunk: int | None
) -> None:
    """Takes each member, by its number, from its save to its end. A stop raises `Interrupted`."""
    if any(run.table.whole for run in runs.values()):
        log.warning(
            "This run began with every column and row of its table, and keeps them. "
            "With --fresh, row identifiers and totals are left out."
        )
    _describe(runs.values())
    saved = states.saved
    left = {
        number: run
        for number, run in runs.items()
        if not (number in saved and saved[number].score.is_over(run.config.epochs))
    }
    if not left:
        log.info("This run is over; there is nothing to do. More --epochs extends it.")
    elif begun := [saved[number].score.epochs for number in runs if number in saved]:
        among = f" among {len(begun):,} members" if len(begun) > 1 else ""
        log.info(f"Continuing, with {counted(sum(begun), 'epoch')} done{among}.")
    for numbers in groups(left):
        group = {number: left[number] for number in numbers}
        try:
            _train_group(group, states, stop, chunk)
        except Exception as error:
            if not devices.is_out_of_memory(error):
                raise
            raise RunError(
                "Out of memory. Look for other programs on the card with nvidia-smi, or train "
                "fewer members at once with --chunk. What was saved before is whole."
            ) from None


def log_rows(run: Rows, first_epoch: int, *curves: Sequence[Any]) -> list[Epoch]:
    """From each epoch's training loss, validation loss and seconds.

    A regression has no accuracies, and its images are rows.
    """
    epochs = first_epoch + np.arange(len(curves[0]))
    rates = np.asarray(Schedule.of(run.config, run.steps)(run.steps * epochs - 1))
    rows, nan = run.steps * run.config.batch_size, math.nan
    return [
        Epoch(n, lr, train, nan, val, nan, seconds, rows / seconds, nan, 0.0, n * run.steps)
        for n, lr, train, val, seconds in zip(epochs.tolist(), rates.tolist(), *curves, strict=True)
    ]


def _describe(runs: Iterable[Rows]) -> None:
    """What is used of each table. Of many tables, only those that have a part left out."""
    for number, run in enumerate({id(run.table): run for run in runs}.values()):
        table, (*inputs, target) = run.table, run.table.columns
        constant = np.flatnonzero(is_constant(table.values.T))
        remarks = {
            "Left out, as a row identifier, unless data.inputs lists it": table.identifiers,
            "Left out, as a total of other rows": [f"row {row}" for row in table.totals],
            "Constant, or so but for rounding": [table.columns[n] for n in constant],
        }
        lines = [
            f"{what}: {first_few(names, _NAMES_SHOWN)}." for what, names in remarks.items() if names
        ]
        if lines or number < _TABLES_SHOWN:
            size = f"{run.config.data.path}: {len(table.values):,} rows."
            for line in (
                f"{size} Target: {target}. Inputs: {first_few(inputs, _NAMES_SHOWN)}.",
                *lines,
            ):
                log.info(printable(line))


def groups(runs: dict[int, Rows]) -> list[list[int]]:
    """A group's epoch is as long as its longest member's, so none may be under half of that."""
    alike: dict[object, list[list[int]]] = defaultdict(list)
    for number in sorted(runs, key=lambda number: -runs[number].steps):
        run = runs[number]
        found = alike[program_of(run.config), len(run.table.columns)]
        if not found or 2 * run.steps < runs[found[-1][0]].steps:
            found.append([])
        found[-1].append(number)
    return [group for found in alike.values() for group in found]


def member_mesh(config: Config, members: int) -> Mesh:
    allocator.limited_mesh(config, max_devices=1)  # starts JAX, within the memory limit
    return Mesh(np.array(jax.local_devices()[:members]), (devices.DATA_AXIS,))


def chunk_size(members: int, most: int, device_count: int) -> int:
    """Equal chunks share one program, and each must divide among the devices."""
    most = max(most // device_count, 1) * device_count
    return math.ceil(members / math.ceil(members / most) / device_count) * device_count


def _most_at_once(epoch: TableEpoch, config: Config) -> int:
    """The host holds the members too, for a save."""
    host = usable_memory_bytes() // 2
    room = (allocator.limit_bytes(config, epoch.mesh) or host) - epoch.pool.nbytes
    if room < epoch.bytes_per_run:
        needed = format_bytes(epoch.bytes_per_run + epoch.pool.nbytes)
        raise InputError(
            f"One member and the tables need {needed}, which is more than there is. "
            "Lower --batch-size, or raise memory.limit_gib."
        )
    on_host = max(host // (64 * epoch.parameter_count), 1)
    return min(room // epoch.bytes_per_run * epoch.mesh.size, on_host)


def _train_group(
    runs: dict[int, Rows], states: TableStates, stop: PreemptionHandler, chunk: int | None
) -> None:
    numbers, config = list(runs), next(iter(runs.values())).config
    mesh = member_mesh(config, min(len(runs), chunk or len(runs)))
    enable_compile_cache()
    epoch, program = TableEpoch(list(runs.values()), mesh), None
    size = chunk_size(len(runs), chunk or _most_at_once(epoch, config), mesh.size)
    log.info(
        f"{len(runs):,} x mlp of {epoch.parameter_count:,} parameters, "
        f"{min(size, len(runs)):,} at once on {devices.describe(mesh)}, "
        f"in {devices.effective_precision(config.precision, mesh)}: "
        f"{epoch.steps:,} steps an epoch at batch {config.batch_size}, "
        f"{epoch.kernels(size)} kernels."
    )
    if config.model.kernels == "hopper" and epoch.kernels(size) != "hopper":
        log.warning(
            "model.kernels=hopper is not used. For mlp it needs an H100 or H200, tf32, 2 to 4 "
            "layers of an even width from 64 to 128, up to 128 inputs and a batch of 64 to 128."
        )
    for start in range(0, len(numbers), size):
        if stop.reason():
            raise stop.error()
        one = _Chunk(epoch, {n: runs[n] for n in numbers[start : start + size]}, size, states)
        if program is None:
            began = time.perf_counter()
            program = epoch.compile(one.progress, *one.given)
            log.info(f"Compiled in {format_duration(time.perf_counter() - began)}.")
        title = f"chunk {start // size + 1}/{math.ceil(len(runs) / size)}, "
        one.train(program, stop, title if size < len(runs) else "")


class _Chunk:
    """Members that are on the devices together. Copies of the last one fill it up."""

    def __init__(
        self, epoch: TableEpoch, runs: dict[int, Rows], size: int, states: TableStates
    ) -> None:
        self._epoch, self._states = epoch, states
        self._runs: list[Rows] = []
        self._scores, progress = [], []
        for number, run in runs.items():
            score, start = MemberHistory(number), epoch.first_progress(run)
            if number in states.saved:
                score = copy.deepcopy(states.saved[number].score)
                start = epoch.packed(states.restore(number, epoch.trees(start)))
                # Weights fit only the scaling that they were trained with.
                run = dataclasses.replace(run, **states.restore(number, {"deviation": 0}))
            self._runs.append(run)
            self._scores.append(score)
            progress.append(start)
        spare = size - len(runs)
        self.progress, *self.given = epoch.load(
            self._runs + self._runs[-1:] * spare, progress + progress[-1:] * spare
        )
        self._units = np.array([run.deviation[-1] ** 2 for run in self._runs])
        self._reports: list[tuple[Report, float]] = []

    def train(self, program: jax.stages.Compiled, stop: PreemptionHandler, title: str) -> None:
        pairs = list(zip(self._runs, self._scores, strict=True))
        epochs = max(run.config.epochs - score.epochs for run, score in pairs)
        interval = self._runs[0].config.checkpoint.every_seconds or math.inf
        on_cpu = self._epoch.mesh.devices.flat[0].platform == "cpu"
        lead = _QUEUED_ON_CPU if on_cpu else _QUEUED_EPOCHS
        queued: deque[Report] = deque()
        self._clock = saved_at = shown_at = time.perf_counter()
        goes_on = True
        for done in range(1, epochs + 1):
            with annotate("epoch"):
                self.progress, report = program(self.progress, *self.given)
            for array in report:
                array.copy_to_host_async()
            queued.append(report)
            ending = done == epochs or bool(stop.reason())
            saving = ending or time.perf_counter() - saved_at >= interval
            while len(queued) > (0 if saving or not goes_on else lead):
                goes_on = self._read(queued.popleft())
            if self._reports and (self._clock - shown_at > _LINE_SECONDS or not goes_on):
                shown_at = self._clock
                log.info(title + self._line(epochs - done))
            if saving or not goes_on:
                with annotate("saving"):
                    self._save()
                self._clock = saved_at = time.perf_counter()
            if not goes_on:
                return
            if ending:
                stop.outcome = f"Saved after epoch {max(s.epochs for s in self._scores):,}."
                raise stop.error()

    def _read(self, report: Report) -> bool:
        """Waits for it. False if every member is over."""
        report = Report(*(np.asarray(array)[: len(self._runs)] for array in report))
        before, self._clock = self._clock, time.perf_counter()
        if report.epoch.any():
            self._reports.append((report, self._clock - before))
        if self._runs[0].config.on_metrics:
            self._report_metrics(report, self._clock - before)
        return bool(report.goes_on.any())

    def _report_metrics(self, report: Report, seconds: float) -> None:
        from resnet_jax.training.run import report_metrics  # it loads Grain and Orbax

        for n in np.flatnonzero(report.epoch):
            run, unit = self._runs[n], self._units[n]
            losses = [report.train_loss[n] * unit], [report.val_loss[n] * unit]
            report_metrics(run.config, *log_rows(run, report.epoch[n], *losses, [seconds]))

    def _line(self, epochs_left: int) -> str:
        report, seconds = self._reports[-1]
        losses = (report.val_loss * self._units)[report.epoch > 0]
        rate = len(losses) * self._epoch.steps * self._runs[0].config.batch_size / seconds
        text = f"epoch {report.epoch.max()}: validation loss {losses.min():.4g}"
        if len(losses) > 1:
            text += f" to {losses.max():.4g} in {len(losses):,} members"
        left = f", {format_duration(epochs_left * seconds)} left" if report.goes_on.any() else ""
        return f"{text}, {rate:,.0f} rows/s{left}"

    def _save(self) -> None:
        count = len(self._runs)
        held: Progress = jax.tree.map(lambda x: np.asarray(x)[:count], self.progress)
        if self._reports:
            self._extend_curves(stack([report for report, _ in self._reports]))
        for row, (run, score) in enumerate(zip(self._runs, self._scores, strict=True)):
            score.best_epoch = int(held.best_epoch[row])
            out_of_patience = 0 < run.config.early_stopping.patience <= held.stale_epochs[row]
            if held.diverged[row]:
                score.ended = "diverged"
            elif out_of_patience:
                score.ended = "stopped early"
        each = [jax.tree.map(lambda x, row=row: x[row, ...], held) for row in range(count)]
        self._states.save(
            self._scores,
            stack([self._epoch.trees(one) for one in each]),
            mean=np.stack([run.mean for run in self._runs]),
            deviation=np.stack([run.deviation for run in self._runs]),
        )

    def _extend_curves(self, reports: Any) -> None:
        """Losses go back into the target's units."""
        seconds = np.array([seconds for _, seconds in self._reports]).round(6)
        for row, score in enumerate(self._scores):
            new = {
                "train_loss": reports.train_loss[:, row] * self._units[row],
                "val_loss": reports.val_loss[:, row] * self._units[row],
                "epoch_time_s": seconds,
            }
            for name, values in new.items():
                score.curves.setdefault(name, []).extend(values[reports.epoch[:, row] > 0].tolist())
        self._reports = []
