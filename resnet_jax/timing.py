"""The one way in which anything is timed, ours or a baseline's."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.records import Rate, Spread

WARMUP_STEPS = 3
MIN_ROUND_SECONDS = 0.5
LOADER_ROUND_SECONDS = 2.0

Call = Callable[[], Any]


@dataclass(frozen=True)
class Method:
    rounds: int = 5
    steps: int | None = None
    """In a round. By default 20 (2 on a CPU), or as many as fill `MIN_ROUND_SECONDS`."""


@dataclass(frozen=True)
class Timing:
    steps_per_round: int
    round_step_ms: list[float]
    """Each round's mean time for a step."""

    @property
    def median_ms(self) -> float:
        return statistics.median(self.round_step_ms)

    @property
    def spread(self) -> float:
        return (max(self.round_step_ms) - min(self.round_step_ms)) / self.median_ms


def time_round(step: Call, wait: Call = tuple, steps: int = 1) -> float:
    """Milliseconds a step, on a device that is idle at the start and at the end.

    `step` may be asynchronous: `wait` returns once all are done.
    """
    start = time.perf_counter()
    for _ in range(steps):
        step()
    wait()
    return 1000 * (time.perf_counter() - start) / steps


def time_rounds(step: Call, wait: Call, rounds: int, steps: int = 1) -> Timing:
    wait()
    return Timing(steps, [time_round(step, wait, steps) for _ in range(rounds)])


def time_steps(step: Call, wait: Call, method: Method, *, on_cpu: bool) -> Timing:
    """Of a compiled `step`, after a warm-up."""
    filling = 1000 * MIN_ROUND_SECONDS / time_rounds(step, wait, 1, WARMUP_STEPS).median_ms
    steps = method.steps or max(2 if on_cpu else 20, math.ceil(filling))
    return time_rounds(step, wait, method.rounds, steps)


def time_batches(batches: Iterator[Any], workers: int, method: Method) -> Timing:
    """Workers finish their batches in bursts, so every round takes the same number from each."""
    workers, fetch = max(workers, 1), functools.partial(next, batches)
    time_round(fetch, steps=2 * workers)  # starts the workers, and drains what they had ready
    round_ms = 1000 * LOADER_ROUND_SECONDS
    probe = workers  # so few may come straight from the queue, and make the rounds far too long
    while not method.steps and (ms := time_round(fetch, steps=probe)) * probe < round_ms / 10:
        probe *= 2
    count = method.steps or round_ms / ms
    return time_rounds(fetch, tuple, method.rounds, workers * math.ceil(count / workers))


@dataclass(frozen=True)
class Measurement:
    """One implementation's train step."""

    implementation: str
    images_per_second: Rate
    """Of the median round."""
    step_ms: float
    spread: Spread
    round_step_ms: list[float]
    steps_per_round: int
    compile_seconds: float
    """Until the first steps are done: tracing, then compiling and tuning or reading a cache."""
    peak_memory_bytes: int | None
    parameters: int
    final_loss: float
    """On the synthetic batch, to show that the steps did train."""
    details: dict[str, Any] = field(default_factory=dict)
    watts: float | None = None
    """Drawn by this process's cards together, during the rounds."""

    @classmethod
    def of(cls, implementation: str, timing: Timing, batch_size: int, **rest: Any) -> "Measurement":
        return cls(
            implementation,
            images_per_second=1000 * batch_size / timing.median_ms,
            step_ms=timing.median_ms,
            spread=timing.spread,
            round_step_ms=timing.round_step_ms,
            steps_per_round=timing.steps_per_round,
            **rest,
        )
