"""How fast a loader makes batches when nothing holds it back."""

import itertools
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from resnet_jax.config import Config
from resnet_jax.timing import Method, Timing

ROUND_SECONDS = 2.0


@dataclass(frozen=True)
class InputRate:
    implementation: str
    images_per_second: float
    """Of the median round."""
    spread: float
    workers: int
    round_batch_ms: list[float]
    details: dict[str, Any] = field(default_factory=dict)

    @classmethod
    def of(
        cls, implementation: str, timing: Timing, batch_size: int, workers: int, **details: Any
    ) -> "InputRate":
        rate = 1000 * batch_size / timing.median_ms
        return cls(implementation, rate, timing.spread, workers, timing.round_step_ms, details)


def time_batches(batches: Iterator[Any], workers: int, method: Method) -> Timing:
    """Workers finish their batches in bursts, so every round takes the same number from each."""
    workers = max(workers, 1)

    def seconds_per_batch(count: int) -> float:
        start = time.perf_counter()
        for _ in itertools.islice(batches, count):
            pass
        return (time.perf_counter() - start) / count

    seconds_per_batch(2 * workers)  # starts the workers, and drains what they had ready
    probe = workers  # so few may come straight from the queue, and make the rounds far too long
    while not method.steps and (seconds := seconds_per_batch(probe)) * probe < ROUND_SECONDS / 10:
        probe *= 2
    count = method.steps or ROUND_SECONDS / seconds
    count = workers * math.ceil(count / workers)
    return Timing(count, [1000 * seconds_per_batch(count) for _ in range(method.rounds)])


def measure_ours(config: Config, method: Method) -> InputRate:
    from resnet_jax.training.data import build_loader, find_dataset

    dataset = find_dataset(config)
    loader, details = build_loader(config, dataset), {}
    if loader.cached:
        start = time.perf_counter()
        with loader.train_windows(0, loader.steps_per_epoch) as batches:
            images = config.batch_size * sum(1 for _ in batches)
        details["first_epoch_images_per_second"] = images / (time.perf_counter() - start)
    with loader.train_windows(loader.steps_per_epoch, 2**40) as batches:
        timing = time_batches(batches, loader.workers, method)
    return InputRate.of("resnet-jax", timing, config.batch_size, loader.workers, **details)
