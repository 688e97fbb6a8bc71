"""The loss, the learning rate and the throughput every few steps, with no wait in the loop."""

import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from resnet_jax.config import Config
from resnet_jax.training.events import Scalars
from resnet_jax.training.optimizer import Schedule
from resnet_jax.training.run_files import STEP_LOSS
from resnet_jax.training.state import TrainState


class StepLog:
    """The loop queues a copy of two numbers behind its step. A thread waits for it and `write`s."""

    def __init__(self, config: Config, write: Callable[[Scalars], None]) -> None:
        self._every, self._batch_size, self._write = (
            config.log.every_steps,
            config.batch_size,
            write,
        )
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step-log")
        self._latest = 0, 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._thread.shutdown(wait=not kind)  # after a fault, the device may never answer

    def restart_clock(self, done: int) -> None:
        """The time before now is not that of the steps after `done`."""
        self._thread.submit(setattr, self, "_latest", (done, time.perf_counter()))

    def after_step(self, done: int, state: TrainState, schedule: Schedule, member: int) -> None:
        """`member` is the run's row, if the step is vectorised."""
        if self._every and done % self._every == 0:
            # From one device, since the other processes take no part.
            given = (state.latest.loss, state.step, schedule)
            reading = _reading(*jax.tree.map(lambda x: x.addressable_data(0), given))
            self._thread.submit(self._read, done, reading, member)

    def wait(self) -> None:
        self._thread.submit(int).result()

    def _read(self, done: int, reading: Array, member: int) -> None:
        loss, rate = np.asarray(reading).reshape(2, -1)[:, member].tolist()
        (before, then), now = self._latest, time.perf_counter()
        self._latest, speed = (done, now), (done - before) * self._batch_size / (now - then)
        values = {STEP_LOSS: loss, "step/lr": rate, "step/images_per_sec": speed}
        self._write(Scalars(time.time(), done, values))


@jax.jit
def _reading(loss: Array, steps: Array, schedule: Schedule) -> Array:
    return jnp.stack([loss, schedule(steps - 1)])
