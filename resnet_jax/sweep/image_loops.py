"""Training image members in this process. Each has a work folder, as a run of `train` has."""

import contextlib
import dataclasses
import functools
import logging
import math
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np

from input_pipeline.index import Dataset
from resnet_jax.cluster.distributed import Cluster
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.errors import Interrupted
from resnet_jax.gpu import allocator, devices, graphs
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.storage import paths
from resnet_jax.sweep import records
from resnet_jax.sweep.image_steps import SharedStep, unstack
from resnet_jax.sweep.members import Member
from resnet_jax.training import finetune, resume
from resnet_jax.training.data import build_loader
from resnet_jax.training.display import Display
from resnet_jax.training.divergence import Diverged
from resnet_jax.training.history import best_epoch
from resnet_jax.training.loop import Loop
from resnet_jax.training.optimizer import Hyperparameters, stack
from resnet_jax.training.prefetch import Prefetcher
from resnet_jax.training.state import Metrics, TrainState
from resnet_jax.training.trained import load_pretrained
from resnet_jax.training.workfolder import WorkFolder
from resnet_jax.weights.pretrained import PretrainedModel

_CURVES = ("train_loss", "val_loss", "train_acc", "val_acc")

log = logging.getLogger(__name__)


def train_here(
    members: dict[Member, Dataset], stop: PreemptionHandler, at_once: int, neighbours: int
) -> None:
    """Members that share a step: one after another, or vectorised `at_once` at a time.

    `neighbours` is the number of members that share this host's cores and memory.
    """
    first, queue = next(iter(members)), list(members)
    mesh = allocator.limited_mesh(first.config)
    enable_compile_cache()
    step = SharedStep(first.config, len(members[first].classes), mesh)
    step = step.vectorisable() if at_once > 1 else step
    read_weights = functools.cache(load_pretrained)
    for start in range(0, len(queue), at_once):
        if stop.reason():
            raise stop.error()
        with devices.memory_advice(first.config), contextlib.ExitStack() as opened:
            cohorts = defaultdict(list)
            for member in queue[start : start + at_once]:
                loop = opened.enter_context(
                    _opened(step, member, members[member], stop, neighbours, read_weights)
                )
                if loop.goes_on:
                    cohorts[loop.place].append(loop)
            for cohort in cohorts.values():
                if len(cohort) > 1:
                    _Cohort(step, cohort, stop).run()
                else:
                    cohort[0].run_alone()


class _MemberLoop(Loop):
    """The trainer's loop on a shared step. In a cohort it only validates, logs and saves."""

    def __init__(
        self,
        step: SharedStep,
        loader: Any,
        folder: WorkFolder,
        start: resume.Start,
        stop: PreemptionHandler,
    ) -> None:
        alone = Cluster(stop, step.config.cluster.timeout_seconds)
        super().__init__(step, loader, Display(quiet=True), folder, alone, stop)
        self.loader, self.folder, self.config = loader, folder, step.config
        self.first_state, self._record = start.state, start.record
        self.numbers = Hyperparameters.of(step.config, loader.steps_per_epoch)
        self._device_schedule = devices.put(self.numbers, step.replicated)
        self._evaluate = step.evaluator
        self._diverged = self._in_cohort = False

    @property
    def goes_on(self) -> bool:
        return not (self._diverged or self._record.is_over(self.config))

    @property
    def place(self) -> tuple[int, int, int]:
        """Steps in an epoch, steps done and epochs validated: a cohort agrees in all three."""
        return self.loader.steps_per_epoch, int(self.first_state.step), len(self._record.history)

    def run_alone(self) -> None:
        with self.unless_diverged():
            self.run(self.first_state, self._record)

    def arrive(self, state: TrainState, seconds: float, starved: float, *, at_end: bool) -> None:
        """Take this member's state from its cohort, within an epoch or at its end."""
        self._state, self._position, self._in_cohort = state, int(state.step), True
        self._record = dataclasses.replace(
            self._record,
            train_seconds=self._record.train_seconds + seconds,
            starved_seconds=self._record.starved_seconds + starved,
        )
        with self.unless_diverged():
            if at_end:
                self._finish_epoch()
            elif self._record.validated:
                self.folder.save(self._step.trees(state), self._record)
            if self._step.platform == "cpu":  # where Orbax shares this process: one save at a time
                self.folder.wait()

    @contextlib.contextmanager
    def unless_diverged(self) -> Iterator[None]:
        try:
            yield
        except Diverged:
            self._diverged = True

    def score(self, number: int) -> records.Score:
        history, score = self._record.history, records.Score(number)
        score.curves = {name: [getattr(row, name) for row in history] for name in _CURVES}
        if history and math.isfinite((best := best_epoch(history)).val_loss):
            score.best_epoch = best.epoch
        if self._diverged:
            score.ended = "diverged"
        elif not self.goes_on and len(history) < self.config.epochs:
            score.ended = "stopped early"
        return score

    def _poll(self) -> bool:
        """A cohort stops as one, so that it can go on as one."""
        return not self._in_cohort and super()._poll()

    def _stop_if_alone(self) -> None:
        if not self._in_cohort:
            super()._stop_if_alone()


@contextlib.contextmanager
def _opened(
    shared: SharedStep,
    member: Member,
    dataset: Dataset,
    stop: PreemptionHandler,
    neighbours: int,
    read_weights: Callable[[str], PretrainedModel],
) -> Iterator[_MemberLoop]:
    config, step = member.config, shared.for_member(member.config)
    with (
        build_loader(config, dataset, None, neighbours) as loader,
        WorkFolder(workdir := Path(str(config.workdir)), config, stop) as folder,
    ):
        wanted = resume.new_record(step, dataset, 1)
        start = resume.find_start(workdir, step, wanted, accept_changes=False)
        if config.model.weights and not start.state.step:
            trained = read_weights(config.model.weights)
            start = start._replace(state=finetune.start_from(trained, start.state, dataset.classes))
        folder.begin(start.record)
        log.info(" ".join([f"Member {member.number}:", *(start.messages or ["starting."])]))
        loop = _MemberLoop(step, loader, folder, start, stop)
        try:
            yield loop
        except (Interrupted, KeyboardInterrupt):
            _write_score(loop, member.number)
            raise
        score = _write_score(loop, member.number)
        best = score.curves["val_acc"][score.best_epoch - 1] if score.best_epoch else None
        log.info(
            f"Member {member.number}: {score.ended or 'done'} after epoch {score.epochs}."
            + (f" Best top-1: {best:.2f}%." if best is not None else "")
        )


def _write_score(loop: _MemberLoop, number: int) -> records.Score:
    with loop.unless_diverged():
        loop.folder.wait()  # a score must have its checkpoint behind it
    score = loop.score(number)
    paths.write_text(loop.folder.path / records.SCORES, records.encode(records.Scores([score])))
    return score


class _Cohort:
    """Members that take each step together. One that is over computes along, unheeded."""

    def __init__(self, step: SharedStep, loops: list[_MemberLoop], stop: PreemptionHandler) -> None:
        self._step, self._loops, self._stop = step, loops, stop
        self._steps, self._position, self._epochs = loops[0].place
        self._state = step.stack_states([step.load(loop.first_state) for loop in loops])
        self._numbers = devices.put(stack([loop.numbers for loop in loops]), step.replicated)
        self._no_totals = devices.put(stack([Metrics()] * len(loops)), step.replicated)
        self._compiled = step.compile_vectorised(self._state)
        step.evaluator.compile()

    def run(self) -> None:
        step, last = self._step, self._steps * max(loop.config.epochs for loop in self._loops)
        with contextlib.ExitStack() as opened:
            self._feeds = []
            for loop in self._loops:
                windows = loop.loader.train_windows(self._position, last, step.plan.window)
                feed = Prefetcher(opened.enter_context(windows), step.window_sharding)
                self._feeds.append(opened.enter_context(feed))
            self._first, self._clock = self._position, time.perf_counter()
            while any(loop.goes_on for loop in self._loops):
                self._train_epoch()
                self._hand_over(at_end=True)

    def _train_epoch(self) -> None:
        if self._position == self._epochs * self._steps:
            totals = graphs.overwrite(self._state.totals, self._no_totals)
            self._state = self._state._replace(totals=totals)
        self._epochs += 1
        queued: deque[Any] = deque()
        while self._position < self._epochs * self._steps:
            if self._position % self._step.plan.window == 0 or self._position == self._first:
                queued.append(latest := graphs.copy(self._state.latest.loss))
                if len(queued) > self._step.plan.lead:
                    queued.popleft().block_until_ready()
                self._save_or_stop()
                windows: list[Any] = [feed.next(latest) for feed in self._feeds]
                self._compiled.show(*self._step.stack_windows(windows))
            self._state = self._compiled(self._state, self._numbers)
            self._position += 1

    def _save_or_stop(self) -> None:
        due, asked = False, self._stop.reason()
        for loop in self._loops:
            with loop.unless_diverged():
                due |= loop.goes_on and loop.folder.save_is_due()
        if due or asked:
            self._hand_over(at_end=False)
        if asked:
            self._stop.outcome = f"Saved at step {self._position:,}."
            raise self._stop.error()

    def _hand_over(self, *, at_end: bool) -> None:
        jax.block_until_ready(self._state.step)
        seconds, starved = time.perf_counter() - self._clock, 0.0
        for feed in self._feeds:
            starved, feed.starved_seconds = starved + feed.starved_seconds, 0.0
        for row, loop in enumerate(self._loops):
            if loop.goes_on:
                loop.arrive(unstack(self._state, np.int32(row)), seconds, starved, at_end=at_end)
        self._clock = time.perf_counter()
