"""The one way in which anything is timed, ours or a peer's."""

import datetime
import math
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

WARMUP_STEPS = 3
MIN_ROUND_SECONDS = 0.5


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


def time_steps(
    step: Callable[[], Any], wait: Callable[[], Any], method: Method, *, on_cpu: bool
) -> Timing:
    """Time a compiled `step`, which may be asynchronous: `wait` returns once all are done."""

    def seconds_per_step(steps: int) -> float:
        wait()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        wait()
        return (time.perf_counter() - start) / steps

    estimate = seconds_per_step(WARMUP_STEPS)
    steps = method.steps or max(2 if on_cpu else 20, math.ceil(MIN_ROUND_SECONDS / estimate))
    return Timing(steps, [1000 * seconds_per_step(steps) for _ in range(method.rounds)])


def time_calls(step: Callable[[], Any], wait: Callable[[], Any], calls: int) -> list[float]:
    """Each one's milliseconds from an idle device until `wait` returns."""
    wait()
    times = []
    for _ in range(calls):
        start = time.perf_counter()
        step()
        wait()
        times.append(1000 * (time.perf_counter() - start))
    return times


@dataclass(frozen=True)
class Measurement:
    """One implementation's train step."""

    implementation: str
    images_per_second: float
    """Of the median round."""
    step_ms: float
    spread: float
    """The slowest round less the fastest, as a fraction of the median."""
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


def now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
