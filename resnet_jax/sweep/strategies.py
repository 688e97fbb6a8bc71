"""Which way of running several image members is the fastest here: each is timed, alone."""

import functools
import logging
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import jax

from input_pipeline.resources import usable_cpus
from resnet_jax.baselines.workload import RATE, Workload
from resnet_jax.cluster import child
from resnet_jax.cluster.preemption import PreemptionHandler
from resnet_jax.config import Config
from resnet_jax.errors import InputError, RunError
from resnet_jax.gpu import allocator
from resnet_jax.gpu.compiler import enable_compile_cache
from resnet_jax.sweep.records import Trial
from resnet_jax.timing import WARMUP_STEPS, Method, time_round
from resnet_jax.training.compile import TrainStep

TRIAL_SECONDS = 3.0
WORTHWHILE = 1.05
"""Another strategy must beat the loop by more than a trial's noise."""

_STEPS_BETWEEN_WAITS = 20
_SHARE_OF_THE_CARD = 0.75
"""For all allocators together. Each process's libraries need room beside them."""

T = TypeVar("T")

log = logging.getLogger(__name__)


def at_once(strategy: str, members: int, most: int | None) -> int:
    default = {"loop": 1, "vectorised": 8, "processes": min(4, max(2, usable_cpus()))}[strategy]
    return 1 if strategy == "loop" else min(members, most or default)


def sharing_the_card(calls: Sequence[Callable[[], T]], stop: PreemptionHandler) -> list[T]:
    """The caller must not have started JAX on a GPU, whose memory it would hold."""
    share = str(_SHARE_OF_THE_CARD / len(calls))
    env = {"XLA_CLIENT_MEM_FRACTION": None, "XLA_PYTHON_CLIENT_MEM_FRACTION": share}
    return child.call_together(calls, stop, env if len(calls) > 1 else None)


def measure(
    config: Config, classes: int, members: int, most: int | None, stop: PreemptionHandler
) -> list[Trial]:
    """The loop first. A failure of another strategy is its result."""
    trials, several_gpus = [], False
    for strategy in ("loop", "processes", "vectorised"):
        count = at_once(strategy, members, most)
        if strategy == "processes" and several_gpus:
            trials.append(Trial(strategy, count, problem="not tried on several GPUs"))
            continue
        log.info(f"Timing the strategy {strategy}, with {count} at once...")
        vectorised, processes = (count, 1) if strategy == "vectorised" else (0, count)
        try:
            with tempfile.TemporaryDirectory(prefix="resnet-jax-") as folder:
                barrier = functools.partial(_barrier, Path(folder), processes)
                call = functools.partial(_trial, config, classes, vectorised, barrier)
                replies = sharing_the_card([call] * processes, stop)
        except (InputError, RunError) as error:
            if strategy == "loop":
                raise
            trials.append(Trial(strategy, count, problem=str(error).partition("\n")[0]))
        else:
            trials.append(Trial(strategy, count, sum(rate for rate, _ in replies)))
            several_gpus = replies[0][1]
    return trials


def fastest(trials: list[Trial]) -> Trial:
    def merit(trial: Trial) -> float:
        return (trial.images_per_second or 0) * (WORTHWHILE if trial.strategy == "loop" else 1)

    return max(trials, key=merit)


def _barrier(folder: Path, processes: int) -> None:
    (folder / str(os.getpid())).touch()
    while len(os.listdir(folder)) < processes:
        time.sleep(0.02)


def _trial(
    config: Config, classes: int, vectorised: int, barrier: Callable[[], None]
) -> tuple[float, bool]:
    """Images a second over a fixed time, which all processes begin together."""
    mesh = allocator.limited_mesh(config)
    enable_compile_cache()
    step = TrainStep(config, classes, mesh, shared=True, members=vectorised)
    state, on_cpu = step.shard(*[step.initial_state()] * (vectorised or 1)), step.platform == "cpu"
    batch = step.repeated(Workload(config, classes, Method()).synthetic_batch())
    train_step, hyper = step.compile(state), step.constant_rate(RATE)

    def run() -> None:
        nonlocal state
        state = train_step(state, hyper, batch)

    def round_ms(steps: int) -> float:
        return time_round(run, lambda: jax.block_until_ready(state.step), steps)

    round_ms(1 if on_cpu else WARMUP_STEPS)
    barrier()
    steps, step_ms = 1 if on_cpu else _STEPS_BETWEEN_WAITS, list[float]()
    while steps * sum(step_ms) < 1000 * TRIAL_SECONDS:
        step_ms.append(round_ms(steps))
    rate = 1000 * config.batch_size * (vectorised or 1) / statistics.fmean(step_ms)
    return rate, mesh.size > 1 and not on_cpu
